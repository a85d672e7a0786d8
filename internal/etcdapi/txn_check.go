package etcdapi

import (
	"bytes"
	"cmp"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// checkTxn returns the stored key of a transaction, or refuses it. Both branches
// are checked, so that whether it is served does not depend on the data.
func (k keyspace) checkTxn(request *pb.TxnRequest) (string, error) {
	var keys [][]byte
	var err error
	note := func(key, end []byte, problem error) {
		if len(end) > 0 {
			problem = unimplemented("a transaction on a range of keys")
		}
		keys, err = append(keys, key), cmp.Or(err, problem)
	}
	for _, c := range request.Compare {
		note(c.Key, c.RangeEnd, checkCompare(c))
	}
	for _, op := range slices.Concat(request.Success, request.Failure) {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			note(op.RequestRange.Key, op.RequestRange.RangeEnd, checkGet(op.RequestRange))
		case *pb.RequestOp_RequestPut:
			note(op.RequestPut.Key, nil, checkPut(op.RequestPut))
		case *pb.RequestOp_RequestDeleteRange:
			note(op.RequestDeleteRange.Key, op.RequestDeleteRange.RangeEnd, nil)
		default:
			return "", unimplemented("a nested transaction, or an empty operation")
		}
	}
	switch {
	case err != nil:
		return "", err
	case len(keys) == 0:
		return "", unimplemented("a transaction on no key")
	case len(slices.CompactFunc(keys, bytes.Equal)) > 1:
		return "", unimplemented("a transaction on several keys")
	case repeatsAKind(request.Success) || repeatsAKind(request.Failure):
		return "", unimplemented("a transaction with several operations in a branch, other than a read and a write")
	}
	return k.storedKey(keys[0])
}

func repeatsAKind(branch []*pb.RequestOp) bool {
	return len(branch) > 2 || len(branch) == 2 && isWrite(branch[0]) == isWrite(branch[1])
}

func checkCompare(c *pb.Compare) error {
	if _, known := pb.Compare_CompareResult_name[int32(c.Result)]; !known {
		return unimplemented("this comparison operator")
	}
	switch c.Target {
	case pb.Compare_MOD, pb.Compare_VALUE:
	case pb.Compare_VERSION:
		if c.GetVersion() > 0 && string(c.Key) != compactRevKey {
			return unimplemented("a comparison of a version, other than with zero")
		}
	case pb.Compare_CREATE:
		if c.GetCreateRevision() > 0 {
			return unimplemented("a comparison of a creation revision, other than with zero")
		}
	default:
		return unimplemented("a comparison of a lease")
	}
	return nil
}

func checkGet(get *pb.RangeRequest) error {
	if get.Revision > 0 {
		return unimplemented("a read of a past revision in a transaction")
	}
	return checkRange(get)
}

func checkPut(put *pb.PutRequest) error {
	switch {
	case string(put.Key) == compactRevKey && len(put.Value) > smallMessage:
		// No quota counts this key.
		return errTooLarge
	case put.IgnoreValue || put.IgnoreLease:
		return unimplemented("a put that keeps the old value or lease")
	case !isOwnLease(put.Lease):
		return refusal{rpctypes.ErrGRPCLeaseNotFound}
	}
	return nil
}
