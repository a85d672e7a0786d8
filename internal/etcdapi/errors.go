package etcdapi

import (
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// These reach the log. The client gets etcd's own error for each.
var (
	errNoMemory         = errors.New("the tenant's share of memory, or the replica's, is used up; see --tenant-memory and --memory-budget")
	errTooMany          = errors.New("too many are open; see --max-requests, --max-streams and --max-watches")
	errTooLarge         = errors.New("the request is too large; see --max-request-bytes")
	errNotAdministrator = errors.New("only a certificate that --admin-name names may use the Auth API")
)

// badNameError refuses a certificate whose name cannot be a tenant's.
type badNameError struct{ error }

// refusal is an answer that this package chose. Spanner's errors have gRPC codes
// too, but theirs must not reach a client, which might conclude that it is safe to write again.
type refusal struct{ error }

func refuse(code codes.Code, message string) error { return refusal{status.Error(code, message)} }

func unimplemented(what string) error {
	return refuse(codes.Unimplemented, "spannerstore's etcd endpoint does not serve "+what)
}

// toStatus gives a handler's error the form in which etcd's client recognises it.
func (c *call) toStatus(err error) error {
	if answer := c.turnAway(err); answer != nil {
		return answer
	}
	var refused refusal
	switch {
	case errors.As(err, &refused):
		return refused.error
	case c.ctx.Err() != nil:
		return status.FromContextError(c.ctx.Err()).Err()
	case errors.As(err, new(*revision.FutureError)):
		return rpctypes.ErrGRPCFutureRev
	case errors.Is(err, table.ErrHistoryGone):
		return rpctypes.ErrGRPCCompacted
	case isUnservedMethod(err):
		return err
	default:
		return status.Error(codes.Unknown, c.explain(err))
	}
}

// turnAway returns the answer to an error that an operator should hear of too, and otherwise nil.
func (c *call) turnAway(err error) error {
	why, answer := c.classify(err)
	if answer != nil {
		c.server.refusals.note(c.connection, why, err)
	}
	return answer
}

func (c *call) classify(err error) (reason, error) {
	switch {
	case errors.Is(err, engine.ErrOutside):
		return reasonPermission, c.outside()
	case errors.Is(err, errNotAdministrator), errors.As(err, &badNameError{}), errors.Is(err, engine.ErrGrant):
		return reasonPermission, rpctypes.ErrGRPCPermissionDenied
	case errors.Is(err, engine.ErrAccess), errors.As(err, new(*engine.ClosedError)), errors.Is(err, engine.ErrKeysMoved), errors.Is(err, engine.ErrOverlap):
		return reasonState, status.Error(codes.FailedPrecondition, err.Error())
	case errors.Is(err, usage.ErrNoSpace):
		return reasonSpace, rpctypes.ErrGRPCNoSpace
	case errors.Is(err, usage.ErrTooFast):
		return reasonRate, rpctypes.ErrGRPCRequestTooManyRequests
	case errors.Is(err, errNoMemory):
		return reasonMemory, rpctypes.ErrGRPCRequestTooManyRequests
	case errors.Is(err, errTooMany), errors.Is(err, table.ErrOverloaded):
		return reasonLimit, rpctypes.ErrGRPCRequestTooManyRequests
	case errors.Is(err, errTooLarge), errors.Is(err, table.ErrKeyTooLong), errors.Is(err, table.ErrValueTooLarge):
		return reasonLimit, rpctypes.ErrGRPCRequestTooLarge
	default:
		return "", nil
	}
}

// outside tells a tenant which keys are its own.
func (c *call) outside() error {
	if c.probesHealth {
		// etcdctl takes exactly this error for a healthy endpoint.
		return rpctypes.ErrGRPCPermissionDenied
	}
	prefix := table.TenantPrefix(c.tenant.name)
	return status.Error(codes.PermissionDenied, fmt.Sprintf("%s: the tenant %s reaches only the keys under %s, so its apiservers need --etcd-prefix=%s",
		rpctypes.ErrPermissionDenied, c.tenant.name, prefix, strings.TrimSuffix(prefix, "/")))
}

// isUnservedMethod recognises the answer of a service's embedded stub, which names the method.
func isUnservedMethod(err error) bool {
	direct, ok := err.(interface{ GRPCStatus() *status.Status })
	return ok && errors.Unwrap(err) == nil && direct.GRPCStatus().Code() == codes.Unimplemented
}

// explain keeps a failure's cause from a confined tenant. Commits and the feed are
// shared, so it could name another's key.
func (c *call) explain(err error) string {
	if !c.server.confined(c.tenant) {
		return err.Error()
	}
	c.server.engine.Log().Failure(fmt.Errorf("for the tenant %s: %w", c.tenant.name, err), "A tenant's call failed")
	if errors.Is(err, table.ErrUnknownOutcome) {
		return table.ErrUnknownOutcome.Error()
	}
	return "the storage failed; the cause is in the endpoint's log"
}
