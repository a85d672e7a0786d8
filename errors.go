package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

var (
	// ErrClosed is wrapped by the error of a call that Backend.Close came before, or cut short.
	ErrClosed = table.ErrClosed
	// ErrUnknownOutcome is wrapped by the error of a write whose commit got no clear
	// answer. It was applied once or not at all, and is never sent again.
	ErrUnknownOutcome = table.ErrUnknownOutcome
	// ErrUnusableSchema is wrapped by the error of Open if the database's schema is
	// missing, partial, altered or too new, or its dialect is not GoogleSQL. The
	// message has the fix.
	ErrUnusableSchema = schema.ErrUnusable
)

// Clients and upstream's tests match the start of these messages.
const (
	listTooOld     = "The resourceVersion for the provided list is too old."
	watchTooOld    = "The resourceVersion for the provided watch is too old."
	continueTooOld = "The provided continue parameter is too old to display a consistent list result. " +
		"Start the list again, or go on with the token in this response, which reads the remaining items as they are now."
)

// translate turns an error of the layers below into the one that the API server expects.
func translate(ctx context.Context, err error) error {
	if future, ok := errors.AsType[*revision.FutureError](err); ok {
		return storage.NewTooLargeResourceVersionError(uint64(future.Requested), uint64(future.Current), 1)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, table.ErrHistoryGone):
		return apierrors.NewResourceExpired(listTooOld)
	case errors.Is(err, table.ErrValueTooLarge):
		return tooLarge(err)
	case errors.Is(err, table.ErrKeyTooLong):
		return apierrors.NewBadRequest(err.Error())
	case errors.Is(err, table.ErrOverloaded):
		return apierrors.NewTooManyRequests(err.Error(), 1)
	case ctx.Err() != nil:
		return ctx.Err()
	default:
		// This has no Retry-After: a client that sent an unknown write again by
		// itself would be told that the object already exists.
		return storage.NewInternalError(err)
	}
}

// translate also names a closed backend, of which Spanner's client has its own errors.
func (s *store) translate(ctx context.Context, err error) error {
	if err != nil && s.backend.running.Err() != nil && !errors.Is(err, ErrClosed) {
		err = fmt.Errorf("%w: %w", ErrClosed, err)
	}
	return translate(ctx, err)
}

// tooLargeError is a 413 that upstream's handlers take for etcd's refusal, which
// makes them try again without managedFields. They do not unwrap it.
type tooLargeError struct{ *apierrors.StatusError }

func tooLarge(cause error) error {
	return tooLargeError{apierrors.NewRequestEntityTooLargeError(cause.Error())}
}

func (e tooLargeError) Unwrap() error { return e.StatusError }

// GRPCStatus has the code and the words that the handlers look for.
func (e tooLargeError) GRPCStatus() *grpcstatus.Status {
	return grpcstatus.New(codes.ResourceExhausted, "trying to send message larger than max: "+e.Error())
}

// expiredContinue is the 410 of a list whose snapshot is gone, with a token for the rest.
func expiredContinue(from, prefix string) error {
	const latest = -1
	token, err := storage.EncodeContinue(from, prefix, latest)
	if err != nil {
		return storage.NewInternalError(err)
	}
	expired := apierrors.NewResourceExpired(continueTooOld)
	expired.ErrStatus.Continue = token
	return expired
}

// watchStatus is the object of the ERROR event that ends a watch.
func watchStatus(ctx context.Context, err error) *metav1.Status {
	if errors.Is(err, table.ErrHistoryGone) {
		err = apierrors.NewResourceExpired(watchTooOld)
	} else if _, future := errors.AsType[*revision.FutureError](err); future {
		err = translate(ctx, err)
	}
	var status apierrors.APIStatus
	if !errors.As(err, &status) {
		status = apierrors.NewInternalError(err)
	}
	return new(status.Status())
}

// parseRevision gives zero for "" and "0".
func parseRevision(resourceVersion string) (revision.Revision, error) {
	parsed, err := versioner.ParseResourceVersion(resourceVersion)
	return toRevision(parsed), err
}

// toRevision keeps a number too large for int64 in the future, where it belongs.
func toRevision(resourceVersion uint64) revision.Revision {
	return revision.Revision(min(resourceVersion, math.MaxInt64))
}

func storeReadError(message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusInternalServerError, Reason: metav1.StatusReasonStoreReadError, Message: message,
	}}
}
