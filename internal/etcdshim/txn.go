package etcdshim

import (
	"bytes"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// Txn serves the one shape of transaction that upstream sends: if a key has a
// given revision, put or delete it, and otherwise perhaps get it.
func (s *server) Txn(ctx context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	write, ok := conditionalWrite(request)
	if !ok {
		return nil, unimplemented("transactions other than a put or delete of one key, conditional on its revision")
	}
	if err := checkKey([]byte(write.Key)); err != nil {
		return nil, err
	}
	result, err := s.store.Write(ctx, write)
	if err != nil {
		return nil, toStatus(ctx, err)
	}

	header := s.header()
	if result.Applied {
		header.Revision = int64(result.Revision)
	}
	// Deleting a key that is missing, as expected, changes nothing but succeeds.
	succeeded := result.Applied || write.Expect == kv.Absent && result.Current == nil
	response := &pb.TxnResponse{Header: header, Succeeded: succeeded}
	switch {
	case succeeded && write.Delete:
		deleted := &pb.DeleteRangeResponse{Header: header}
		if result.Applied {
			deleted.Deleted = 1
		}
		response.Responses = []*pb.ResponseOp{{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleted}}}
	case succeeded:
		response.Responses = []*pb.ResponseOp{{Response: &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{Header: header}}}}
	case len(request.Failure) > 0:
		current := &pb.RangeResponse{Header: header}
		if result.Current != nil {
			header.Revision = max(header.Revision, int64(result.Current.Revision))
			current.Kvs, current.Count = []*mvccpb.KeyValue{keyValue(result.Current)}, 1
		}
		response.Responses = []*pb.ResponseOp{{Response: &pb.ResponseOp_ResponseRange{ResponseRange: current}}}
	}
	return response, nil
}

func conditionalWrite(request *pb.TxnRequest) (write kv.Write, ok bool) {
	if len(request.Compare) != 1 || len(request.Success) != 1 || len(request.Failure) > 1 {
		return write, false
	}
	compare := request.Compare[0]
	if compare.Target != pb.Compare_MOD || compare.Result != pb.Compare_EQUAL || len(compare.RangeEnd) > 0 || compare.GetModRevision() < 0 {
		return write, false
	}
	isComparedKey := func(key, rangeEnd []byte) bool { return bytes.Equal(key, compare.Key) && len(rangeEnd) == 0 }
	for _, op := range request.Failure {
		if get := op.GetRequestRange(); get == nil || !isComparedKey(get.Key, get.RangeEnd) || get.Revision != 0 || get.KeysOnly || get.CountOnly {
			return write, false
		}
	}

	write = kv.Write{Key: string(compare.Key), Expect: revision.Revision(compare.GetModRevision())}
	if put := request.Success[0].GetRequestPut(); put != nil {
		write.Value, write.TTL = put.Value, kv.Seconds(uint64(max(put.Lease, 0)))
		return write, isComparedKey(put.Key, nil) && !put.PrevKv && !put.IgnoreValue && !put.IgnoreLease
	}
	if del := request.Success[0].GetRequestDeleteRange(); del != nil {
		write.Delete = true
		return write, isComparedKey(del.Key, del.RangeEnd) && !del.PrevKv
	}
	return write, false
}
