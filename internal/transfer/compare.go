package transfer

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Contents sums up the objects under a prefix. It leaves out revisions and TTLs,
// so it is the same in etcd, in Spanner and in a file.
type Contents struct {
	Objects int64 `json:"objects"`
	// Bytes counts keys and values.
	Bytes int64 `json:"bytes"`
	// Checksum is the SHA-256 of each key and value after its length, in key order.
	Checksum string `json:"checksum"`
}

type tally struct {
	objects, bytes int64
	hash           hash.Hash
}

func newTally() *tally { return &tally{hash: sha256.New()} }

func (t *tally) add(key string, value []byte) {
	t.objects++
	for _, part := range [][]byte{[]byte(key), value} {
		t.bytes += int64(len(part))
		t.hash.Write(binary.BigEndian.AppendUint64(nil, uint64(len(part))))
		t.hash.Write(part)
	}
}

func (t *tally) contents() Contents {
	return Contents{Objects: t.objects, Bytes: t.bytes, Checksum: hex.EncodeToString(t.hash.Sum(nil))}
}

// differenceError names the first key at which the database is not the source.
type differenceError struct{ key, how string }

func (e *differenceError) Error() string { return fmt.Sprintf("%q %s", e.key, e.how) }

// compare adds the contents of stored, or returns a *differenceError. A key on one side
// only is none if it is excused. An excused entry counts as present, as any
// apiserver on the database deletes expired rows, whoever wrote them.
func (t *tally) compare(source, stored entries, reporter progress.Reporter, excused func(entry, row *table.Row) bool) error {
	for pair, err := range table.Join(source, stored) {
		if err != nil {
			return err
		}
		entry, row := pair.Left, pair.Right
		oneSided := entry == nil || row == nil
		if alike := isCopy(entry, row) || oneSided && excused(entry, row); !alike {
			return differenceOf(pair)
		}
		if entry != nil {
			t.add(entry.Key, entry.Value)
			reporter.Advance(1)
		}
	}
	return nil
}

// differenceOf takes a key's entry and row, which are not alike.
func differenceOf(pair table.Pair[table.Row, table.Row]) *differenceError {
	switch {
	case pair.Left == nil:
		return &differenceError{pair.Key, "is in the database but not in the source"}
	case pair.Right == nil:
		return &differenceError{pair.Key, "is in the source but not in the database"}
	default:
		return &differenceError{pair.Key, "differs between the source and the database"}
	}
}

// isCopy is false if either is nil.
func isCopy(entry, row *table.Row) bool {
	return entry != nil && row != nil && bytes.Equal(entry.Value, row.Value) && (entry.TTL > 0) == (row.TTL > 0)
}
