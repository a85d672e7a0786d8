package kv

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// pulseInterval is well within the shortest version retention, one hour.
const pulseInterval = 10 * time.Minute

// Start makes the commit that must precede serving, so that the current revision
// is one that Spanner can still read. If the last one no longer is, or the rows
// came from another database, it resets: clients may hold revisions that never
// led to this data.
func (s *Store) Start(ctx context.Context) error {
	state, err := s.Heads(ctx)
	if err != nil {
		return err
	}
	if state.Origin != 0 {
		if err := s.resetIfDiscontinued(ctx, state); err != nil {
			return err
		}
	}
	first := Write{Key: table.PulseKey, Expect: AnyRevision}
	if state.OriginDatabase != s.database {
		first = Write{Key: table.OriginKey, Expect: state.Origin, Value: []byte(s.database)}
	}
	// A conflict means that another server has just made the same commit.
	_, err = s.Write(ctx, first)
	return err
}

func (s *Store) resetIfDiscontinued(ctx context.Context, state *State) error {
	reason := "the data was restored from " + state.OriginDatabase
	if state.OriginDatabase == s.database {
		if _, err := s.HeadsAt(ctx, state.Lanes.Revision().Timestamp()); !errors.Is(err, table.ErrCompacted) {
			return err
		}
		reason = "the last revision is older than the versions that Spanner keeps"
	}
	_, err := s.Reset(ctx, reason)
	return err
}

// Reset raises the floor to a fresh commit, whose revision it returns. Every
// watch on every server ends with 410, so that clients list again.
func (s *Store) Reset(ctx context.Context, reason string) (revision.Revision, error) {
	klog.InfoS("Making every client list again", "database", s.database, "reason", reason)
	result, err := s.Write(ctx, Write{Key: table.ResetKey, Expect: AnyRevision, Value: []byte(reason)})
	return result.Revision, err
}

// Compact raises the floor to rev. It never lowers it, and deletes nothing.
func (s *Store) Compact(ctx context.Context, rev revision.Revision) error {
	for {
		state, err := s.Heads(ctx)
		if err != nil || state.Floor >= rev {
			return err
		}
		// The compaction's own commit makes the next number a past one.
		if rev > state.Revision+1 {
			return &FutureRevisionError{Requested: rev, Current: state.Revision}
		}
		if err := s.writeFloor(ctx, state, rev); err != nil {
			return err
		}
	}
}

func (s *Store) writeFloor(ctx context.Context, seen *State, floor revision.Revision) error {
	_, err := s.Write(ctx, Write{Key: table.FloorKey, Expect: seen.Compacted, Value: table.EncodeNumber(int64(floor))})
	return err
}

// Maintain makes the commit that is due by the last read of the heads, if any. A
// compaction raises the floor to the previous compaction's own revision, so one
// to two intervals of history stay, however many servers call this. An interval
// of zero turns compaction off.
func (s *Store) Maintain(ctx context.Context, compactionInterval time.Duration) error {
	state := s.LastHeads()
	var err error
	switch {
	case compactionInterval > 0 && state.ReadAt.Sub(max(state.Compacted, state.Origin).Timestamp()) >= compactionInterval:
		err = s.writeFloor(ctx, state, max(state.Floor, state.Compacted, state.Origin))
	case state.ReadAt.Sub(state.Lanes.Revision().Timestamp()) >= pulseInterval:
		_, err = s.Write(ctx, Write{Key: table.PulseKey, Expect: AnyRevision})
	}
	return err
}
