package kv

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ReadDirectly visits the commits of a run, from its last to its first, without the
// change stream. Two versioned reads rebuild a commit: its rows at its timestamp,
// and one microsecond earlier the same rows with the lane, which then names the
// commit before. Rows that contradict the run give table.ErrBadLane.
func (s *Store) ReadDirectly(ctx context.Context, run table.Run, visit func(*table.Commit)) error {
	lane, err := s.laneAtEndOf(ctx, run)
	if err != nil {
		return err
	}
	if sequenceOf(lane) != run.Last {
		return fmt.Errorf("%w: its sequence number is out of order", table.ErrBadLane)
	}
	for sequenceOf(lane) >= run.First {
		var commit *table.Commit
		if commit, lane, err = s.rebuildCommit(ctx, run.Lane, lane); err != nil {
			return err
		}
		visit(commit)
	}
	return nil
}

// laneAtEndOf returns the lane's row with its manifest. The last read of the heads often has it.
func (s *Store) laneAtEndOf(ctx context.Context, run table.Run) (*table.Row, error) {
	key := table.LaneKey(run.Lane)
	if heads := s.LastHeads(); heads != nil {
		head, manifest := heads.Lanes[run.Lane], heads.manifests[run.Lane]
		if len(manifest) > 0 && head.Revision.Timestamp() <= run.At && run.At <= heads.ReadAt {
			return &table.Row{Key: key, Value: table.EncodeNumber(head.Sequence), Revision: head.Revision, Manifest: manifest}, nil
		}
	}
	found, err := s.readHedged(ctx, &s.paces.rows, table.Read{At: run.At, Keys: []string{key}, Manifests: true, Tag: table.DirectReadTag})
	return byKey(found.rows)[key], err
}

// rebuildCommit returns the commit that wrote a lane's row, and the row before it.
func (s *Store) rebuildCommit(ctx context.Context, lane int, head *table.Row) (*table.Commit, *table.Row, error) {
	commit := &table.Commit{Lane: lane, Sequence: sequenceOf(head), At: head.Revision.Timestamp()}
	keys, err := table.DecodeManifest(head.Manifest)
	if err != nil {
		return nil, nil, err
	}
	var earlier, later rowsRead
	reads, ctx := errgroup.WithContext(ctx)
	reads.Go(func() (err error) {
		earlier, err = s.readHedged(ctx, &s.paces.rows, table.Read{At: commit.At - 1, Keys: append([]string{head.Key}, keys...), Manifests: true, Tag: table.DirectReadTag})
		return err
	})
	reads.Go(func() (err error) {
		later.rows, err = s.RowsAt(ctx, commit.At, keys, table.DirectReadTag)
		return err
	})
	if err := reads.Wait(); err != nil {
		return nil, nil, err
	}
	before, after := byKey(earlier.rows), byKey(later.rows)
	if sequenceOf(before[head.Key]) != commit.Sequence-1 || head.Revision != revision.New(commit.At, lane, len(keys)-1) {
		return nil, nil, fmt.Errorf("%w: it does not follow from the commit before", table.ErrBadLane)
	}
	for slot, key := range keys {
		rev, was, is := revision.New(commit.At, lane, slot), before[key], after[key]
		if is == nil && was == nil || is != nil && is.Revision != rev {
			return nil, nil, fmt.Errorf("%w: its manifest names a key that did not change", table.ErrBadLane)
		}
		commit.Changes = append(commit.Changes, changeBetween(key, rev, was, is))
	}
	return commit, before[head.Key], nil
}

// sequenceOf gives zero for a lane that has no row yet.
func sequenceOf(lane *table.Row) int64 {
	if lane == nil {
		return 0
	}
	return table.DecodeNumber(lane.Value)
}

// changeBetween takes two versions of a key, of which one may be nil.
func changeBetween(key string, rev revision.Revision, was, is *table.Row) table.Change {
	switch {
	case was == nil:
		return table.Change{Key: key, Kind: table.Created, Revision: rev, Value: is.Value}
	case is == nil:
		return table.Change{Key: key, Kind: table.Deleted, Revision: rev, Previous: was.Value, PreviousExpiry: was.Expiry()}
	default:
		return table.Change{Key: key, Kind: table.Updated, Revision: rev, Value: is.Value, Previous: was.Value, PreviousExpiry: was.Expiry()}
	}
}
