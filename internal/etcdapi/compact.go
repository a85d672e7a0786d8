package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Compact raises the database's floor, or for a confined tenant only its own.
func (s *service) Compact(ctx context.Context, request *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	t, rev := tenantOf(ctx), revision.Revision(request.Revision)
	heads, err := s.store.Heads(ctx)
	switch {
	case err != nil:
	case rev > heads.Revision:
		err = &kv.FutureRevisionError{Requested: rev, Current: heads.Revision}
	case rev <= heads.Floor:
		err = table.ErrBelowFloor
	case t.confined():
		err = t.raiseOwnFloor(ctx, rev)
	default:
		err = maintain.Compact(ctx, s.store, rev)
	}
	if err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: s.lastHeader()}, nil
}

func (t *tenant) raiseOwnFloor(ctx context.Context, rev revision.Revision) error {
	for {
		floor, written, err := t.ownFloor(ctx)
		if err != nil {
			return err
		}
		if rev <= floor {
			return table.ErrBelowFloor
		}
		result, err := t.write(ctx, kv.Write{Key: table.TenantFloorPrefix + t.name, Expect: written, Value: table.EncodeNumber(int64(rev))})
		if err != nil || result.Applied {
			return err
		}
	}
}

// ownFloor returns the floor that a confined tenant has set, and the revision of its row.
func (t *tenant) ownFloor(ctx context.Context) (floor, written revision.Revision, err error) {
	if !t.confined() {
		return 0, 0, nil
	}
	row, err := t.store.Get(ctx, table.TenantFloorPrefix+t.name)
	if err != nil || row == nil {
		return 0, kv.Absent, err
	}
	return revision.Revision(table.DecodeNumber(row.Value)), row.Revision, nil
}

// firstWatchable returns the lowest revision whose event the database still gives.
// As on etcd that is the floor itself. A reset ends a watch from its own revision too.
func firstWatchable(heads *kv.Heads) revision.Revision { return max(heads.Floor, heads.Reset+1) }
