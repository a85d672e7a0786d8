package kv

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Rebuild visits a lane's commits from the last one at or before a timestamp
// back to, but without, sequence number after. It uses only versioned reads: a
// lane just before one commit shows the previous one, whose manifest names the
// rows. Calls of visit are concurrent, and in no order.
func (s *Store) Rebuild(ctx context.Context, lane int, at revision.Timestamp, after int64, visit func(*table.Commit) error) error {
	group, ctx := errgroup.WithContext(ctx)
	// The walk takes one read a commit, and so outruns the lane's writer.
	group.SetLimit(1 + 4)
	group.Go(func() error {
		for {
			var head table.Row
			read := table.Read{At: at, Keys: []string{table.LaneKey(lane)}, Manifests: true, Tag: "repair"}
			if _, err := s.client.Read(ctx, read, func(row table.Row) error { head = row; return nil }); err != nil {
				return err
			}
			commit := &table.Commit{Lane: lane, Sequence: table.DecodeNumber(head.Value), At: head.Revision.Timestamp()}
			if commit.Sequence <= after {
				return nil
			}
			group.Go(func() error {
				if err := s.readChanges(ctx, commit, head.Manifest); err != nil {
					return err
				}
				return visit(commit)
			})
			if commit.Sequence == after+1 {
				return nil
			}
			at = commit.At - 1
		}
	})
	return group.Wait()
}

func (s *Store) readChanges(ctx context.Context, commit *table.Commit, manifest []byte) error {
	keys, err := table.DecodeManifest(manifest)
	if err != nil {
		return err
	}
	changes := make(map[string]table.Change, len(keys))
	before, err := s.RowsAt(ctx, commit.At-1, keys, "repair")
	if err != nil {
		return err
	}
	for _, row := range before {
		changes[row.Key] = table.Change{Kind: table.Deleted, Previous: row.Value}
	}
	after, err := s.RowsAt(ctx, commit.At, keys, "repair")
	if err != nil {
		return err
	}
	for _, row := range after {
		change, existed := changes[row.Key]
		change.Kind, change.Value = table.Created, row.Value
		if existed {
			change.Kind = table.Updated
		}
		changes[row.Key] = change
	}
	for slot, key := range keys {
		change, ok := changes[key]
		if !ok {
			return fmt.Errorf("%w: it names a key that did not change", table.ErrBadManifest)
		}
		change.Key, change.Revision = key, revision.New(commit.At, commit.Lane, slot)
		commit.Changes = append(commit.Changes, change)
	}
	return nil
}
