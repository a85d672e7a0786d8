package history

import (
	"context"
	"iter"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Row is a key as it was. One that comes from the change stream has no revision and no TTL.
type Row struct {
	table.Row
	// Unknown means that the key's next change was external. So nothing tells its value, or whether it existed.
	Unknown bool
	// Expires is about when the row would have expired, or zero if it had no TTL.
	Expires revision.Timestamp
}

// Table is rows as they were at one moment, in the database or in a file.
type Table interface {
	Rows(ctx context.Context, keys table.Range) iter.Seq2[table.Row, error]
}

// State is some keys at one revision. It is not safe for concurrent use.
type State struct {
	base   Table
	wanted func(key string) bool
	// later is nil unless base is the present. It then has each key's first change above the revision.
	later *spool.Map
}

// StateOf returns the wanted keys of a table.
func StateOf(rows Table, wanted func(key string) bool) *State {
	return &State{base: rows, wanted: wanted}
}

// Current returns the wanted keys as they are where the history ends.
func (p *Past) Current(wanted func(key string) bool) *State { return StateOf(p.Present, wanted) }

// StateAt returns the wanted keys as they were at a revision. The caller closes it.
func (p *Past) StateAt(ctx context.Context, rev revision.Revision, wanted func(key string) bool) (*State, error) {
	if err := p.check(ctx, rev, p.versionsOrStream); err != nil {
		return nil, err
	}
	// Versions that are about to expire might do so midway, when it is too late to turn to the stream.
	err := p.versions(ctx, max(rev.Timestamp().Add(-expiryMargin), p.earliest.Timestamp()))
	if isGone(err) && !isGone(p.stream(ctx, rev.Timestamp())) {
		return p.rewind(ctx, rev, wanted)
	}
	then, err := p.store.VersionsAt(ctx, rev)
	if isGone(err) {
		return nil, p.outOfReach(ctx, rev, p.versionsOrStream)
	}
	return &State{base: then.Within(p.keys), wanted: wanted}, err
}

func (p *Past) rewind(ctx context.Context, rev revision.Revision, wanted func(string) bool) (*State, error) {
	later, err := spool.New()
	if err != nil {
		return nil, err
	}
	err = p.Gather(ctx, rev, wanted, func(change Change) error {
		if entry, found := later.Get(change.Key); found && DecodeChange(change.Key, entry).Revision <= change.Revision {
			return nil
		}
		change.Value = nil
		return later.Put(change.Key, change.Encode())
	})
	if err != nil {
		later.Close()
		return nil, err
	}
	return &State{base: p.Present, wanted: wanted, later: later}, nil
}

// Rows yields the state's rows within keys, in order.
func (s *State) Rows(ctx context.Context, keys table.Range) iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		for pair, err := range table.Join(s.base.Rows(ctx, keys), s.undone(keys)) {
			if err != nil {
				yield(Row{}, err)
				return
			}
			if pair.Right == nil {
				pair.Right = &undoneRow{Row: Row{Row: *pair.Left, Expires: pair.Left.Expiry()}}
			}
			if !pair.Right.absent && s.wanted(pair.Key) && !yield(pair.Right.Row, nil) {
				return
			}
		}
	}
}

// undoneRow is a key before a change.
type undoneRow struct {
	Row
	absent bool
}

func (s *State) undone(keys table.Range) iter.Seq2[undoneRow, error] {
	return func(yield func(undoneRow, error) bool) {
		for from := keys.Start; s.later != nil; {
			key, entry, found := s.later.Next(from)
			if !found || !keys.Contains(key) {
				return
			}
			change := DecodeChange(key, entry)
			row := Row{Row: table.Row{Key: key, Value: change.Previous}, Unknown: change.External, Expires: change.PreviousExpiry}
			if !yield(undoneRow{row, change.Kind == table.Created}, nil) {
				return
			}
			from = key + "\x00"
		}
	}
}

// Get returns key's row, or nil.
func (s *State) Get(ctx context.Context, key string) (*Row, error) {
	for row, err := range s.Rows(ctx, table.Single(key)) {
		return &row, err
	}
	return nil, nil
}

// Close frees the state's temporary file.
func (s *State) Close() {
	if s.later != nil {
		s.later.Close()
	}
}
