package etcdapi

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Put is a transaction with no condition.
func (s *service) Put(ctx context.Context, request *pb.PutRequest) (*pb.PutResponse, error) {
	return putAsTxn(ctx, request, s.Txn)
}

func putAsTxn(ctx context.Context, request *pb.PutRequest, txn ownMethod[*pb.TxnRequest, *pb.TxnResponse]) (*pb.PutResponse, error) {
	response, err := txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: request}}}})
	if err != nil {
		return nil, err
	}
	put := response.Responses[0].GetResponsePut()
	put.Header = response.Header
	return put, nil
}

// Txn serves transactions on one key, with at most a read and a write in each branch.
//
// A branch that writes is one conditional write, whose comparisons the committer judges.
// So it needs no read of its own, and other writers of the key cannot starve it.
func (s *service) Txn(ctx context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	t := txn{call: callOf(ctx), request: request}
	var err error
	if t.key, err = t.keys.checkTxn(request); err != nil {
		return nil, err
	}
	if writeIn(request.Success) != nil && !isVersioned(t.key) {
		response, met, err := t.write(true, nil)
		if response != nil || err != nil {
			return response, err
		}
		// Nothing is kept while the call waits for room.
		if met != nil && t.isRetriedByApiserver() && t.answer.TryResize(roomFor(request.Failure)) {
			return t.respond(false, met.Revision, met, met), nil
		}
	}
	for {
		// This claims the room for the write's answer too, so that the row is never in memory while the call waits for room.
		row, current, err := t.get(t.key, max(roomFor(request.Success), roomFor(request.Failure), rowBytes))
		if err != nil {
			return nil, err
		}
		succeeds := t.succeeds(row)
		branch := t.branch(succeeds)
		if !succeeds && len(branch) == 0 {
			// From Kubernetes 1.38, an apiserver follows a conflict by waiting for the resource's cache to reach this revision.
			for _, directory := range resourceDirectories(t.key) {
				s.backend.Broadcaster.HurryCaches(directory, current)
			}
		}
		if op := writeIn(branch); op == nil || op.GetRequestDeleteRange() != nil && row == nil {
			return t.respond(succeeds, current, row, row), nil
		}
		if response, _, err := t.write(succeeds, row); response != nil || err != nil {
			return response, err
		}
	}
}

type txn struct {
	*call
	request *pb.TxnRequest
	key     string
}

func (t txn) succeeds(row *table.Row) bool {
	shown := t.keys.show(row)
	return !slices.ContainsFunc(t.request.Compare, func(c *pb.Compare) bool { return !isTrue(c, shown) })
}

func (t txn) branch(succeeds bool) []*pb.RequestOp {
	if succeeds {
		return t.request.Success
	}
	return t.request.Failure
}

// writeIn returns a branch's put or delete, or nil.
func writeIn(branch []*pb.RequestOp) *pb.RequestOp {
	if i := slices.IndexFunc(branch, isWrite); i >= 0 {
		return branch[i]
	}
	return nil
}

func isWrite(op *pb.RequestOp) bool { return op.GetRequestRange() == nil }

// roomFor returns the most that the values in a branch's answer can take.
func roomFor(branch []*pb.RequestOp) (bytes int64) {
	for _, op := range branch {
		if !isWrite(op) || op.GetRequestPut().GetPrevKv() || op.GetRequestDeleteRange().GetPrevKv() {
			bytes += rowBytes
		}
	}
	return bytes
}

// write returns no response if the comparisons chose the other branch, or if there was nothing
// to delete. met is then the row that it found. seen is the row as it was last read, which only compact_rev_key needs.
func (t txn) write(succeeds bool, seen *table.Row) (_ *pb.TxnResponse, met *table.Row, _ error) {
	branch := t.branch(succeeds)
	put, room := writeIn(branch).GetRequestPut(), roomFor(branch)
	write := table.Write{
		Key: t.key, Expect: table.AnyRevision, Delete: put == nil, Value: put.GetValue(), TTL: table.Seconds(uint64(leaseSeconds(put.GetLease()))),
		When: func(row *table.Row) bool { return t.succeeds(row) == succeeds }, KeepPrevious: room > 0,
	}
	if put != nil && isVersioned(t.key) {
		before := t.keys.show(seen)
		write.Expect, write.Value = revision.Revision(before.GetModRevision()), table.VersionedValue(before.GetVersion()+1, put.Value)
	}
	if err := t.answer.Await(t.ctx, room); err != nil {
		return nil, nil, err
	}
	result, err := t.keys.Write(t.ctx, write)
	if err != nil || !result.Applied {
		return nil, result.Current, err
	}
	var after *table.Row
	if put != nil {
		t.delayAnswer(result.Revision)
		after = &table.Row{Key: t.key, Value: write.Value, Revision: result.Revision, TTL: write.TTL}
	}
	response := t.respond(succeeds, result.Revision, result.Previous, after)
	for _, op := range response.Responses {
		if deleted := op.GetResponseDeleteRange(); deleted != nil {
			deleted.Deleted = 1
		}
	}
	return response, nil, nil
}

// delayAnswer delays the answer to a put until its event, if the put is an apiserver's update.
func (t txn) delayAnswer(written revision.Revision) {
	if t.expectsRevision() {
		t.server.engine.DelayAnswer(t.ctx, t.key, written, t.isCachedHere())
	}
}

// isRetriedByApiserver reports whether the client is an apiserver that asks for the object if its write meets
// a conflict. It goes by that object's revision alone, so the answer need not wait for a read of the current one.
func (t txn) isRetriedByApiserver() bool {
	failure := t.request.Failure
	return t.expectsRevision() && len(failure) == 1 && !isWrite(failure[0]) && t.isCachedHere()
}

// expectsRevision reports whether the condition is that of an apiserver's update or delete.
func (t txn) expectsRevision() bool {
	return len(t.request.Compare) == 1 && t.request.Compare[0].GetModRevision() != 0
}

// isCachedHere reports whether the call's connection also has a watch cache of the key's resource.
func (t txn) isCachedHere() bool {
	return slices.ContainsFunc(resourceDirectories(t.key), func(directory string) bool {
		return t.server.backend.Broadcaster.HasCache(directory, t.connection)
	})
}

// resourceDirectories returns the two directories that could be that of an
// object's resource. Its key ends either in its name, or in its namespace and its name.
func resourceDirectories(key string) []string {
	parent := key[:strings.LastIndexByte(key, '/')+1]
	return []string{parent, parent[:strings.LastIndexByte(strings.TrimSuffix(parent, "/"), '/')+1]}
}

// isTrue evaluates a comparison that checkTxn has passed. found is nil for a missing key.
func isTrue(c *pb.Compare, found *mvccpb.KeyValue) bool {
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

// respond answers each operation of a branch, given the row before and after its write.
func (t txn) respond(succeeds bool, rev revision.Revision, before, after *table.Row) *pb.TxnResponse {
	header, shown := t.server.header(rev), t.keys.show(before)
	response := &pb.TxnResponse{Header: header, Succeeded: succeeds}
	for _, op := range t.branch(succeeds) {
		response.Responses = append(response.Responses, answerOp(header, op, shown))
		if isWrite(op) {
			shown = t.keys.show(after)
		}
	}
	return response
}

func answerOp(header *pb.ResponseHeader, op *pb.RequestOp, found *mvccpb.KeyValue) *pb.ResponseOp {
	if get := op.GetRequestRange(); get != nil {
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: answerGet(header, get, found)}}
	}
	if request := op.GetRequestPut(); request != nil {
		put := &pb.PutResponse{Header: header}
		if request.PrevKv {
			put.PrevKv = found
		}
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponsePut{ResponsePut: put}}
	}
	deleted := &pb.DeleteRangeResponse{Header: header}
	if found != nil && op.GetRequestDeleteRange().GetPrevKv() {
		deleted.PrevKvs = []*mvccpb.KeyValue{found}
	}
	return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleted}}
}
