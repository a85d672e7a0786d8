package spannerstore

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

type keyedObject struct {
	runtime.Object
	key string
}

func onlyNamed(name string) storage.ListOptions {
	opts := everything("")
	opts.Predicate.Field, opts.Predicate.GetAttrs = fields.OneTermEqualSelector("metadata.name", name), podAttributes
	return opts
}

func TestWatchHookWrapsWhatThePredicateLetsThrough(t *testing.T) {
	s := newStore(t, openBackend(t, Config{}, tuning{}), storagebackend.Config{Prefix: "/cluster"}, "/pods/", Hooks{
		WrapWatchObject: func(object runtime.Object, key string) runtime.Object { return keyedObject{object, key} },
	})
	create(t, s, "hidden", "")
	initial := create(t, s, "shown", "")
	opts := onlyNamed("shown")
	opts.SendInitialEvents, opts.Predicate.AllowWatchBookmarks = new(true), true
	w := watchPods(t, s, opts)
	wrapped := func(kind watch.EventType, object *example.Pod) watch.Event {
		return watch.Event{Type: kind, Object: keyedObject{object, "/cluster/pods/ns/shown"}}
	}

	require.Equal(t, wrapped(watch.Added, initial), nextEvent(t, w))
	bookmark := nextEvent(t, w)
	require.Equal(t, watch.Bookmark, bookmark.Type)
	require.IsType(t, &example.Pod{}, bookmark.Object, "a bookmark has no key")
	update(t, s, "hidden", "changed")
	requireEvents(t, w, []watch.Event{wrapped(watch.Modified, update(t, s, "shown", "changed")), wrapped(watch.Deleted, remove(t, s, "shown"))})
}

func TestListHookHearsOfEveryDecodedItem(t *testing.T) {
	type listID struct{}
	type item struct {
		object   runtime.Object
		key      string
		revision int64
	}
	var heard []item
	s := newStore(t, openBackend(t, Config{}, tuning{}), storagebackend.Config{Prefix: "/cluster"}, "/pods/", Hooks{
		ListItemDecoded: func(ctx context.Context, object runtime.Object, key string, revision int64) {
			require.Equal(t, "this list", ctx.Value(listID{}))
			heard = append(heard, item{object, key, revision})
		},
	})
	a, b := create(t, s, "a", ""), create(t, s, "b", "")

	list := &example.PodList{}
	require.NoError(t, s.GetList(context.WithValue(t.Context(), listID{}, "this list"), "/pods/", onlyNamed("b"), list))
	require.Equal(t, []example.Pod{*b}, list.Items)
	require.Equal(t, []item{{a, "/cluster/pods/ns/a", int64(revisionOf(a))}, {b, "/cluster/pods/ns/b", int64(revisionOf(b))}}, heard)
}
