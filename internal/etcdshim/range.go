package etcdshim

import (
	"bytes"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Range reads one key or a range of them, at the current revision or a past one.
func (s *server) Range(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	keys, err := rangeOf(request)
	if err != nil {
		return nil, err
	}
	response, err := s.read(ctx, request, keys)
	if err != nil {
		return nil, toStatus(ctx, err)
	}
	return response, nil
}

func rangeOf(request *pb.RangeRequest) (table.Range, error) {
	if err := checkKey(request.Key); err != nil {
		return table.Range{}, err
	}
	if request.SortTarget != pb.RangeRequest_KEY || request.SortOrder == pb.RangeRequest_DESCEND {
		return table.Range{}, unimplemented("sorting")
	}
	if request.MinModRevision|request.MaxModRevision|request.MinCreateRevision|request.MaxCreateRevision != 0 {
		return table.Range{}, unimplemented("revision filters")
	}
	switch start, end := string(request.Key), string(request.RangeEnd); end {
	case "":
		return table.Single(start), nil
	case "\x00":
		return table.Range{Start: start}, nil
	default:
		return table.Range{Start: start, End: end}, nil
	}
}

// checkKey keeps clients away from the system rows. Upstream's keys are paths.
func checkKey(key []byte) error {
	if !bytes.HasPrefix(key, []byte("/")) {
		return unimplemented("keys that do not start with a slash")
	}
	return nil
}

func (s *server) read(ctx context.Context, request *pb.RangeRequest, keys table.Range) (*pb.RangeResponse, error) {
	snapshot, err := s.snapshot(ctx, revision.Revision(request.Revision))
	if err != nil {
		return nil, err
	}
	response := &pb.RangeResponse{Header: s.header()}
	if request.Revision <= 0 {
		// The client takes this for the revision of what it read.
		response.Header.Revision = int64(snapshot.Revision)
	}
	if !request.CountOnly {
		response.More, err = snapshot.Scan(ctx, keys, int(max(request.Limit, 0)), func(row table.Row) error {
			if request.KeysOnly {
				row.Value = nil
			}
			response.Kvs = append(response.Kvs, keyValue(&row))
			return nil
		})
		if err != nil {
			return nil, err
		}
		response.Count = int64(len(response.Kvs))
	}
	if request.CountOnly || response.More {
		response.Count, err = snapshot.Count(ctx, keys)
	}
	return response, err
}

func (s *server) snapshot(ctx context.Context, at revision.Revision) (*kv.Snapshot, error) {
	if at <= 0 {
		return s.store.Latest(ctx)
	}
	return s.store.At(ctx, at)
}

// keyValue leaves out the creation revision and the version, which are not
// stored, and which upstream does not read.
func keyValue(row *table.Row) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key:         []byte(row.Key),
		Value:       row.Value,
		ModRevision: int64(row.Revision),
		Lease:       int64(row.TTL.Seconds()),
	}
}
