package pods

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

// Watch lasts until the test ends.
func Watch(t testing.TB, s storage.Interface, opts storage.ListOptions) watch.Interface {
	t.Helper()
	w, err := s.Watch(context.WithoutCancel(t.Context()), "/pods/", opts)
	require.NoError(t, err)
	t.Cleanup(w.Stop)
	return w
}

// NextEvent waits for an event.
func NextEvent(t testing.TB, w watch.Interface) watch.Event {
	t.Helper()
	select {
	case event, open := <-w.ResultChan():
		require.True(t, open, "the watch ended without an event")
		return event
	case <-time.After(testkit.Patience):
		require.FailNow(t, "no watch event came")
		return watch.Event{}
	}
}

// RequireEvent wants this event next.
func RequireEvent(t testing.TB, w watch.Interface, kind watch.EventType, object *example.Pod) {
	t.Helper()
	require.Equal(t, watch.Event{Type: kind, Object: object}, NextEvent(t, w))
}

// RequireEvents wants these events next.
func RequireEvents(t *testing.T, w watch.Interface, events []watch.Event) {
	t.Helper()
	for _, event := range events {
		require.Equal(t, event, NextEvent(t, w))
	}
}

// RequireEnd wants an ERROR event with a status code, and nothing after it.
func RequireEnd(t testing.TB, w watch.Interface, code int32) {
	t.Helper()
	RequireLast(t, w, NextEvent(t, w), code)
}

// RequireLast is RequireEnd for an event that has been received.
func RequireLast(t testing.TB, w watch.Interface, event watch.Event, code int32) {
	t.Helper()
	require.Equal(t, watch.Error, event.Type, "got %v", event.Object)
	require.Equal(t, code, event.Object.(*metav1.Status).Code, "got %v", event.Object)
	_, open := <-w.ResultChan()
	require.False(t, open, "an event followed the error")
}

// LifeOf makes three commits, and returns their events.
func LifeOf(t *testing.T, s storage.Interface, name string) []watch.Event {
	return []watch.Event{
		{Type: watch.Added, Object: Create(t, s, name, "first")},
		{Type: watch.Modified, Object: Update(t, s, name, "second")},
		{Type: watch.Deleted, Object: Remove(t, s, name)},
	}
}
