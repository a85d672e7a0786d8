package etcdapi

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// refusal is an answer that this package chose. Spanner's errors have gRPC codes
// too, but theirs must not reach a client, which could take one as leave to write again.
type refusal struct{ error }

func refuse(code codes.Code, message string) error { return refusal{status.Error(code, message)} }

func unimplemented(what string) error {
	return refuse(codes.Unimplemented, "spannerstore's etcd endpoint does not serve "+what)
}

// toStatus gives a handler's error the form in which etcd's client recognises it.
func (t *tenant) toStatus(ctx context.Context, err error) error {
	var refused refusal
	var future *kv.FutureRevisionError
	switch {
	case errors.As(err, &refused):
		return refused.error
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Err()
	case errors.As(err, &future):
		return rpctypes.ErrGRPCFutureRev
	case errors.Is(err, table.ErrHistoryGone):
		return rpctypes.ErrGRPCCompacted
	case errors.Is(err, kv.ErrKeyTooLong), errors.Is(err, kv.ErrValueTooLarge):
		return rpctypes.ErrGRPCRequestTooLarge
	case errors.Is(err, kv.ErrOverloaded):
		return rpctypes.ErrGRPCRequestTooManyRequests
	case isUnservedMethod(err):
		return err
	default:
		return status.Error(codes.Unknown, t.explain(err))
	}
}

// isUnservedMethod recognises the answer of a service's embedded stub, which names the method.
func isUnservedMethod(err error) bool {
	direct, ok := err.(interface{ GRPCStatus() *status.Status })
	return ok && errors.Unwrap(err) == nil && direct.GRPCStatus().Code() == codes.Unimplemented
}

// explain keeps a failure's cause from a confined tenant. Commits and the feed are
// shared, so it could name another's key.
func (t *tenant) explain(err error) string {
	if !t.confined() {
		return err.Error()
	}
	klog.ErrorS(err, "A tenant's call failed", "tenant", t.name)
	if errors.Is(err, kv.ErrUnknownOutcome) {
		return kv.ErrUnknownOutcome.Error()
	}
	return "the storage failed; the cause is in the endpoint's log"
}
