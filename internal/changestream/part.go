package changestream

import (
	"bytes"
	"fmt"
	"unsafe"

	"github.com/segmentio/encoding/json"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// detail is how much of a record is decoded. Its keys always are.
type detail int

const (
	noValues detail = iota
	// systemValues are enough to tell a commit from an external write.
	systemValues
	allValues
)

// part is a data record with its rows decoded.
type part struct {
	detail   detail
	id       transactionID
	sequence string
	records  int
	rows     []rowChange
}

type transactionID struct {
	at     revision.Timestamp
	server string
}

type rowChange struct {
	table.Change
	manifest []byte
}

// cells are the columns that a change needs. Timestamps are left out: the
// record's own is right, and the emulator's cells are not.
type cells struct {
	Key        []byte  `json:"key"`
	Value      []byte  `json:"value"`
	Manifest   []byte  `json:"manifest"`
	ExpiryHint integer `json:"expiry_hint"`
}

// integer is an INT64, which Spanner's documentation shows both with quotes and without. NULL is zero.
type integer int64

func (n *integer) UnmarshalJSON(text []byte) error {
	return json.Unmarshal(bytes.Trim(text, `"`), (*int64)(n))
}

// cellParser is reused, since what json fills lives on the heap.
type cellParser struct{ parsed cells }

func (p *cellParser) parse(text string) (cells, error) {
	p.parsed = cells{}
	// This parser, unlike encoding/json, keeps up with the stream on one core. It
	// neither changes nor keeps its input, so a copy of the text would be wasted.
	rest, err := json.Parse(unsafe.Slice(unsafe.StringData(text), len(text)), &p.parsed, json.DontMatchCaseInsensitiveStructFields)
	if err != nil || len(rest) > 0 {
		// Its error would quote the object.
		return cells{}, fmt.Errorf("%w: a mod is not the expected JSON", table.ErrBadRecord)
	}
	return p.parsed, nil
}

func decode(at revision.Timestamp, data *table.DataRecord, wanted detail) (part, error) {
	decoded := part{
		detail: wanted, id: transactionID{at, data.TransactionID}, sequence: data.Sequence, records: data.Records,
		rows: make([]rowChange, len(data.Mods)),
	}
	var parser cellParser
	for i, mod := range data.Mods {
		keys, err := parser.parse(mod.Keys)
		if err != nil {
			return part{}, err
		}
		if keys.Key == nil {
			return part{}, fmt.Errorf("%w: a mod has no key", table.ErrBadRecord)
		}
		row := &decoded.rows[i]
		row.Key, row.Kind = string(keys.Key), data.Kind
		if wanted == allValues || wanted == systemValues && table.System.Contains(row.Key) {
			if err := row.decodeValues(mod, &parser); err != nil {
				return part{}, err
			}
		}
	}
	return decoded, nil
}

func (r *rowChange) decodeValues(mod table.Mod, parser *cellParser) error {
	if r.Kind != table.Deleted {
		after, err := parser.parse(mod.NewValues)
		if err != nil {
			return err
		}
		if after.Value == nil {
			return fmt.Errorf("%w: a mod has no new value", table.ErrBadRecord)
		}
		r.Value, r.manifest = after.Value, after.Manifest
	}
	if r.Kind != table.Created {
		before, err := parser.parse(mod.OldValues)
		if err != nil {
			return err
		}
		// Spanner sends old values only for the columns that changed.
		r.Previous, r.PreviousExpiry = before.Value, revision.Timestamp(before.ExpiryHint)
		if r.Previous == nil {
			r.Previous = r.Value
		}
		if r.Previous == nil {
			return fmt.Errorf("%w: a delete has no old value", table.ErrBadRecord)
		}
	}
	return nil
}
