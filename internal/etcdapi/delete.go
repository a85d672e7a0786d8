package etcdapi

import (
	"context"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// parallelDeletes fills the transactions that bulk writes may have.
const parallelDeletes = 3 * revision.Slots

// DeleteRange deletes the keys that a range holds when the call starts. A commit
// has room for few, so each goes at a revision of its own, and a failure leaves the rest.
func (s *service) DeleteRange(ctx context.Context, request *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	if len(request.RangeEnd) == 0 {
		op := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: request}}
		response, err := s.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{op}})
		if err != nil {
			return nil, err
		}
		return response.Responses[0].GetResponseDeleteRange(), nil
	}
	t := tenantOf(ctx)
	keys, err := t.storedRange(request.Key, request.RangeEnd)
	if err != nil {
		return nil, err
	}
	snapshot, header, err := s.snapshot(ctx, t, keys, 0)
	if err != nil {
		return nil, err
	}
	response := &pb.DeleteRangeResponse{Header: header}
	pages := pager{snapshot: snapshot, rest: keys, rows: firstPageRows}
	for more := true; more; {
		var page []*mvccpb.KeyValue
		if page, more, err = pages.next(ctx, math.MaxInt64); err != nil {
			return nil, err
		}
		deleted, last, err := t.deleteAll(ctx, page)
		if err != nil {
			return nil, err
		}
		response.Deleted += int64(len(deleted))
		if header.Revision = max(header.Revision, int64(last)); request.PrevKv {
			response.PrevKvs = append(response.PrevKvs, deleted...)
		}
	}
	return response, nil
}

// deleteAll returns the keys that it deleted, as they last were, and the revision of the last deletion.
func (t *tenant) deleteAll(ctx context.Context, page []*mvccpb.KeyValue) (deleted []*mvccpb.KeyValue, last revision.Revision, err error) {
	revisions := make([]revision.Revision, len(page)+1)
	deletes, ctx := errgroup.WithContext(ctx)
	deletes.SetLimit(parallelDeletes)
	for i := range page {
		deletes.Go(func() error {
			for page[i] != nil {
				result, err := t.write(ctx, kv.Write{
					Key: string(page[i].Key), Expect: revision.Revision(page[i].ModRevision),
					Delete: true, Replaces: len(page[i].Value), Bulk: true,
				})
				if revisions[i] = result.Revision; err != nil || result.Applied {
					return err
				}
				page[i] = keyValue(result.Current)
			}
			return nil
		})
	}
	err = deletes.Wait()
	return slices.DeleteFunc(page, func(gone *mvccpb.KeyValue) bool { return gone == nil }), slices.Max(revisions), err
}
