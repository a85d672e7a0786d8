package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/value"
)

// maxCorruptItems is how many unreadable objects a list names before it gives up.
const maxCorruptItems = 100

// corruptError marks stored bytes that cannot be read. Upstream's type for this is private.
type corruptError struct {
	step  string
	cause error
}

func (e *corruptError) Error() string {
	return fmt.Sprintf("the stored object cannot be %s: %v", e.step, e.cause)
}

func (e *corruptError) Unwrap() error { return e.cause }

func isCorrupt(err error) bool {
	_, corrupt := errors.AsType[*corruptError](err)
	return corrupt
}

// isDamage takes any failure to read a value for damage, unless the failure itself says otherwise.
func isDamage(err error) bool {
	var judged interface{ DataCorruption() bool }
	return !errors.As(err, &judged) || judged.DataCorruption()
}

type corruptionMarker struct{ value.Transformer }

func (m corruptionMarker) TransformFromStorage(ctx context.Context, stored []byte, authenticated value.Context) ([]byte, bool, error) {
	plain, stale, err := m.Transformer.TransformFromStorage(ctx, stored, authenticated)
	if err != nil && isDamage(err) {
		err = &corruptError{step: "transformed", cause: err}
	}
	return plain, stale, err
}

// unreadableItems gathers a list's failures, so that an operator learns of many
// corrupt objects at once.
type unreadableItems struct {
	tolerant bool
	corrupt  []metav1.StatusCause
	// fatal is a failure of another kind, which ends the list.
	fatal error
}

// add reports whether the list can go on.
func (u *unreadableItems) add(key string, err error) bool {
	corrupt, ok := errors.AsType[*corruptError](err)
	if !ok || !u.tolerant {
		u.fatal = err
		return false
	}
	u.corrupt = append(u.corrupt, metav1.StatusCause{
		Type: metav1.CauseTypeUnexpectedServerResponse, Field: key, Message: storage.NewCorruptObjError(key, corrupt).Error(),
	})
	return !u.stopped()
}

func (u *unreadableItems) stopped() bool { return u.fatal != nil || len(u.corrupt) == maxCorruptItems }

func (u *unreadableItems) err(resource schema.GroupResource) error {
	if len(u.corrupt) == 0 {
		return u.fatal
	}
	causes := u.corrupt
	if u.fatal != nil {
		causes = append(causes, metav1.StatusCause{Type: metav1.CauseTypeUnexpectedServerResponse, Message: u.fatal.Error()})
	} else if u.stopped() {
		// Clients match this text.
		causes = append(causes, metav1.StatusCause{Type: metav1.CauseTypeTooMany, Message: "too many errors, the list is truncated"})
	}
	err := storeReadError(fmt.Sprintf("%d stored %s cannot be read, starting with: %s", len(u.corrupt), resource, causes[0].Message))
	err.ErrStatus.Details = &metav1.StatusDetails{Group: resource.Group, Kind: resource.Resource, Name: "list", Causes: causes}
	return err
}

func storeReadError(message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusInternalServerError, Reason: metav1.StatusReasonStoreReadError, Message: message,
	}}
}
