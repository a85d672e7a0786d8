package etcdapi

import (
	"bytes"
	"cmp"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// Put is a transaction with no condition.
func (s *service) Put(ctx context.Context, request *pb.PutRequest) (*pb.PutResponse, error) {
	response, err := s.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: request}}}})
	if err != nil {
		return nil, err
	}
	return response.Responses[0].GetResponsePut(), nil
}

// Txn serves transactions on one key, with at most one operation in each branch.
//
// It reads the key, chooses the branch, and writes on condition that the key is
// unchanged, or else starts again. Kubernetes' own transactions state that condition
// themselves, and so need no read unless they fail.
func (s *service) Txn(ctx context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	t := tenantOf(ctx)
	key, err := t.checkTxn(request)
	if err != nil {
		return nil, err
	}
	if expect, ok := statedCondition(request); ok && !isVersioned(key) {
		write := writeOf(request.Success[0], key, expect, nil)
		result, err := t.write(ctx, write)
		if err != nil {
			return nil, err
		}
		if result.Applied {
			holdFinalizer(ctx, write)
			return answerTxn(s.header(result.Revision), true, request.Success, nil, true), nil
		}
	}
	for {
		row, current, err := s.store.GetWithRevision(ctx, key)
		if err != nil {
			return nil, err
		}
		before, branch := keyValue(row), request.Success
		fails := slices.ContainsFunc(request.Compare, func(c *pb.Compare) bool { return !holds(c, before) })
		if fails {
			branch = request.Failure
		}
		if len(branch) == 0 || branch[0].GetRequestRange() != nil || branch[0].GetRequestDeleteRange() != nil && row == nil {
			return answerTxn(s.header(current), !fails, branch, before, false), nil
		}
		result, err := t.write(ctx, writeOf(branch[0], key, revision.Revision(before.GetModRevision()), before))
		if err != nil {
			return nil, err
		}
		if result.Applied {
			return answerTxn(s.header(result.Revision), !fails, branch, before, true), nil
		}
	}
}

// statedCondition returns the revision that a transaction expects, if that is all that it needs to know to write.
func statedCondition(request *pb.TxnRequest) (expect revision.Revision, ok bool) {
	if len(request.Success) == 0 || len(request.Compare) > 1 {
		return 0, false
	}
	if op := request.Success[0]; op.GetRequestRange() != nil || op.GetRequestPut().GetPrevKv() || op.GetRequestDeleteRange().GetPrevKv() {
		return 0, false
	}
	if len(request.Compare) == 0 {
		return kv.AnyRevision, true
	}
	c := request.Compare[0]
	return revision.Revision(c.GetModRevision()), c.Target == pb.Compare_MOD && c.Result == pb.Compare_EQUAL && c.GetModRevision() >= 0
}

// holds evaluates a comparison that checkTxn has passed. found is nil for a missing key.
func holds(c *pb.Compare, found *mvccpb.KeyValue) bool {
	// Any positive number compares with zero as the true one would.
	atLeastOne := min(found.GetModRevision(), 1)
	var order int
	switch c.Target {
	case pb.Compare_VALUE:
		if found == nil {
			return false
		}
		order = bytes.Compare(found.Value, c.GetValue())
	case pb.Compare_VERSION:
		order = cmp.Compare(max(found.GetVersion(), atLeastOne), c.GetVersion())
	case pb.Compare_CREATE:
		order = cmp.Compare(atLeastOne, c.GetCreateRevision())
	default:
		order = cmp.Compare(found.GetModRevision(), c.GetModRevision())
	}
	switch c.Result {
	case pb.Compare_GREATER:
		return order > 0
	case pb.Compare_LESS:
		return order < 0
	case pb.Compare_NOT_EQUAL:
		return order != 0
	default:
		return order == 0
	}
}

func writeOf(op *pb.RequestOp, key string, expect revision.Revision, before *mvccpb.KeyValue) kv.Write {
	put := op.GetRequestPut()
	write := kv.Write{
		Key: key, Expect: expect, Delete: put == nil, Value: put.GetValue(),
		TTL: kv.Seconds(uint64(put.GetLease())), Replaces: len(before.GetValue()),
	}
	if put != nil && isVersioned(key) {
		write.Value = versionedValue(before.GetVersion()+1, put.Value)
	}
	return write
}

func answerTxn(header *pb.ResponseHeader, succeeded bool, branch []*pb.RequestOp, before *mvccpb.KeyValue, wrote bool) *pb.TxnResponse {
	response := &pb.TxnResponse{Header: header, Succeeded: succeeded}
	if len(branch) == 0 {
		return response
	}
	answer := &pb.ResponseOp{}
	switch op := branch[0].Request.(type) {
	case *pb.RequestOp_RequestRange:
		answer.Response = &pb.ResponseOp_ResponseRange{ResponseRange: answerGet(header, op.RequestRange, before)}
	case *pb.RequestOp_RequestPut:
		put := &pb.PutResponse{Header: header}
		if op.RequestPut.PrevKv {
			put.PrevKv = before
		}
		answer.Response = &pb.ResponseOp_ResponsePut{ResponsePut: put}
	case *pb.RequestOp_RequestDeleteRange:
		deleted := &pb.DeleteRangeResponse{Header: header}
		if wrote {
			deleted.Deleted = 1
		}
		if wrote && op.RequestDeleteRange.PrevKv {
			deleted.PrevKvs = []*mvccpb.KeyValue{before}
		}
		answer.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleted}
	}
	response.Responses = []*pb.ResponseOp{answer}
	return response
}
