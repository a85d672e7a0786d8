package etcdapi

import (
	"context"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// A range is read a page at a time, so that no read waits for the client.
	firstPageRows = 500
	pageBytes     = 4 << 20
)

// Range reads one key or a range of them, at the current revision or a past one.
func (s *service) Range(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	var earlier []*mvccpb.KeyValue
	gathering, held := tenantOf(ctx).gatheredBytes, int64(0)
	defer func() { gathering.Release(held) }()
	response, err := s.read(ctx, request, func(page []*mvccpb.KeyValue) error {
		bytes := int64(0)
		for _, shown := range page {
			bytes += int64(len(shown.Key) + len(shown.Value))
		}
		if !gathering.TryAcquire(bytes) {
			return refusal{rpctypes.ErrGRPCRequestTooManyRequests}
		}
		earlier, held = append(earlier, page...), held+bytes
		return nil
	})
	if err == nil && earlier != nil {
		response.Kvs = append(earlier, response.Kvs...)
	}
	return response, err
}

// RangeStream is Range in memory that does not follow the size of the answer.
func (s *service) RangeStream(request *pb.RangeRequest, stream pb.KV_RangeStreamServer) error {
	last, err := s.read(stream.Context(), request, func(page []*mvccpb.KeyValue) error {
		return stream.Send(&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Kvs: page}})
	})
	if err != nil {
		return err
	}
	return stream.Send(&pb.RangeStreamResponse{RangeResponse: last})
}

// read passes every page but the last to emit, and returns the last with the header and the count.
func (s *Server) read(ctx context.Context, request *pb.RangeRequest, emit func([]*mvccpb.KeyValue) error) (*pb.RangeResponse, error) {
	t := tenantOf(ctx)
	keys, err := t.storedRange(request.Key, request.RangeEnd)
	if err != nil {
		return nil, err
	}
	if err := checkRange(request); err != nil {
		return nil, err
	}
	if len(request.RangeEnd) == 0 && request.Revision <= 0 && !keys.Empty() {
		row, current, err := s.store.GetWithRevision(ctx, keys.Start)
		if err != nil {
			return nil, err
		}
		s.hurryCaches(t, keys.Start, current)
		return answerGet(s.header(current), request, keyValue(row)), nil
	}

	snapshot, header, err := s.snapshot(ctx, t, keys, revision.Revision(request.Revision))
	if err != nil {
		return nil, err
	}
	response := &pb.RangeResponse{Header: header}
	if request.CountOnly {
		response.Count, err = snapshot.Count(ctx, keys)
		return response, err
	}
	pages := pager{snapshot: snapshot, rest: keys, keysOnly: request.KeysOnly, rows: firstPageRows}
	left := int64(math.MaxInt64)
	if request.Limit > 0 {
		left = request.Limit
	}
	for {
		if response.Kvs, response.More, err = pages.next(ctx, left); err != nil {
			return nil, err
		}
		response.Count += int64(len(response.Kvs))
		if left -= int64(len(response.Kvs)); !response.More || left == 0 {
			break
		}
		if err := emit(response.Kvs); err != nil {
			return nil, err
		}
	}
	if response.More {
		remaining, err := snapshot.Count(ctx, pages.rest)
		if err != nil {
			return nil, err
		}
		snapshot.RememberCount(pages.rest, remaining)
		response.Count += remaining
	}
	return response, nil
}

func checkRange(request *pb.RangeRequest) error {
	switch {
	case request.SortTarget != pb.RangeRequest_KEY || request.SortOrder != pb.RangeRequest_NONE && request.SortOrder != pb.RangeRequest_ASCEND:
		return unimplemented("sorting, other than by ascending key")
	case request.MinModRevision|request.MaxModRevision|request.MinCreateRevision|request.MaxCreateRevision != 0:
		return unimplemented("revision filters")
	}
	return nil
}

// answerGet answers a read of one key, which is nil if it is missing.
func answerGet(header *pb.ResponseHeader, request *pb.RangeRequest, found *mvccpb.KeyValue) *pb.RangeResponse {
	response := &pb.RangeResponse{Header: header}
	if found == nil {
		return response
	}
	if request.KeysOnly {
		found.Value = nil
	}
	if response.Count = 1; !request.CountOnly {
		response.Kvs = []*mvccpb.KeyValue{found}
	}
	return response
}

// snapshot returns the keys at a revision, or with zero now, and a header with the current revision.
func (s *Server) snapshot(ctx context.Context, t *tenant, keys table.Range, at revision.Revision) (*kv.Snapshot, *pb.ResponseHeader, error) {
	if at <= 0 {
		latest, err := s.store.Latest(ctx)
		if err != nil {
			return nil, nil, err
		}
		return latest, s.header(latest.Revision), nil
	}
	floor, _, err := t.ownFloor(ctx)
	if err != nil {
		return nil, nil, err
	}
	if at < floor {
		return nil, nil, table.ErrBelowFloor
	}
	past, err := s.store.At(ctx, at)
	if err == nil && !s.store.LastHeads().Serves(at, keys) {
		err = table.ErrBelowFloor
	}
	return past, s.lastHeader(), err
}

// pager reads a range in pages of about pageBytes.
type pager struct {
	snapshot *kv.Snapshot
	rest     table.Range
	keysOnly bool
	// rows is how many should fill the next page.
	rows int64
}

func (p *pager) next(ctx context.Context, most int64) (page []*mvccpb.KeyValue, more bool, err error) {
	bytes, last := int64(0), ""
	more, err = p.snapshot.Scan(ctx, p.rest, int(min(p.rows, most)), func(row table.Row) error {
		if bytes >= pageBytes {
			return kv.ErrStop
		}
		bytes, last = bytes+int64(len(row.Key)+len(row.Value)), row.Key
		shown := keyValue(&row)
		if p.keysOnly {
			shown.Value = nil
		}
		page = append(page, shown)
		return nil
	})
	if len(page) > 0 {
		// Aiming a little under a page spares reads that are thrown away.
		p.rest, p.rows = p.rest.After(last), min(1+pageBytes*7/8*int64(len(page))/bytes, kv.PageRows)
	}
	return page, more, err
}
