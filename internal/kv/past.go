package kv

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// AtPastRevision is AtTime for a revision, which can lie inside a microsecond.
func (s *Store) AtPastRevision(ctx context.Context, rev revision.Revision) (*Snapshot, error) {
	snapshot, err := s.AtTime(ctx, rev.Timestamp())
	if err != nil || snapshot.Revision <= rev {
		return snapshot, err
	}
	snapshot.Revision = rev
	snapshot.later, err = s.changedAbove(ctx, rev)
	return snapshot, err
}
