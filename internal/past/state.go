package past

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Row is a key as it was. One that comes from the change stream has no revision and no TTL.
type Row struct {
	table.Row
	// Unknown means that the key's next change was external. So nothing tells its value, or whether it existed.
	Unknown bool
}

// The first byte of an entry in State.earlier.
const (
	wasAbsent byte = iota
	wasPresent
	wasUnknown
)

// State is some keys at one revision. It is not safe for concurrent use.
type State struct {
	base   *kv.Snapshot
	wanted func(key string) bool
	// earlier has the keys that differ from base, if base is the present.
	earlier *spool.Map
}

// Current returns the wanted keys as they are where the history ends.
func (h *History) Current(wanted func(key string) bool) *State {
	return &State{base: h.Present, wanted: wanted}
}

// StateAt returns the wanted keys as they were at a revision. The caller closes it.
func (h *History) StateAt(ctx context.Context, rev revision.Revision, wanted func(key string) bool) (*State, error) {
	if err := h.check(ctx, rev, h.versions, h.stream); err != nil {
		return nil, err
	}
	// Versions that are about to expire might do so midway, when it is too late to turn to the stream.
	err := h.versions(ctx, max(rev.Timestamp().Add(-expiryMargin), h.Heads.Origin.Timestamp()))
	if isGone(err) && isGone(h.stream(ctx, rev.Timestamp())) {
		err = h.versions(ctx, rev.Timestamp())
	}
	if isGone(err) {
		return h.rewind(ctx, rev, wanted)
	}
	if err != nil {
		return nil, err
	}
	then, err := h.store.AtPastRevision(ctx, rev)
	return &State{base: then, wanted: wanted}, err
}

func (h *History) rewind(ctx context.Context, rev revision.Revision, wanted func(string) bool) (*State, error) {
	earlier, err := spool.New()
	if err != nil {
		return nil, err
	}
	err = h.changes(ctx, rev, wanted, func(change Change) error {
		switch {
		case earlier.Has(change.Key):
			return nil
		case change.External:
			return earlier.Put(change.Key, []byte{wasUnknown})
		case change.Kind == table.Created:
			return earlier.Put(change.Key, []byte{wasAbsent})
		default:
			return earlier.Put(change.Key, append([]byte{wasPresent}, change.Previous...))
		}
	}, h.versions, h.stream)
	if err != nil {
		earlier.Close()
		return nil, err
	}
	return &State{base: h.Present, wanted: wanted, earlier: earlier}, nil
}

// Each visits the state's rows within keys, in order.
func (s *State) Each(ctx context.Context, keys table.Range, visit func(Row) error) error {
	from := keys.Start
	visitEarlier := func(within table.Range) error {
		for s.earlier != nil {
			key, entry, found := s.earlier.Next(from)
			if !found || !within.Contains(key) {
				break
			}
			if from = key + "\x00"; entry[0] == wasAbsent {
				continue
			}
			if err := visit(Row{Row: table.Row{Key: key, Value: entry[1:]}, Unknown: entry[0] == wasUnknown}); err != nil {
				return err
			}
		}
		return nil
	}
	err := s.base.Each(ctx, keys, func(row table.Row) error {
		if !s.wanted(row.Key) || s.earlier != nil && s.earlier.Has(row.Key) {
			return nil
		}
		if err := visitEarlier(table.Range{End: row.Key}); err != nil {
			return err
		}
		return visit(Row{Row: row})
	})
	if err != nil {
		return err
	}
	return visitEarlier(keys)
}

// Get returns key's row, or nil.
func (s *State) Get(ctx context.Context, key string) (found *Row, err error) {
	err = s.Each(ctx, table.Single(key), func(row Row) error {
		found = &row
		return nil
	})
	return found, err
}

// Close frees the state's temporary file.
func (s *State) Close() {
	if s.earlier != nil {
		s.earlier.Close()
	}
}
