package test

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// The commands of a scenario that act as a client. Scripts write a pod as name=payload.

func described(text string) *example.Pod {
	name, payload, _ := strings.Cut(text, "=")
	return pods.Pod(name, payload)
}

// write runs a write for each word left, all at once. It may itself run in parallel.
func (s *scenario) write(l *line, do func(context.Context, simulatedServer, *example.Pod) error) {
	server, unknown, within := s.server(l), l.Bool("unknown", false, ""), l.Duration("within", time.Second, "")
	l.flags()
	ctx, cancel := context.WithTimeout(s.t.Context(), *within)
	defer cancel()
	words, outcomes := l.rest(), make(chan error)
	for _, word := range words {
		go func() { outcomes <- do(ctx, server, described(word)) }()
	}
	for range words {
		if err := <-outcomes; *unknown {
			assert.ErrorContains(s.t, err, table.ErrUnknownOutcome.Error())
			assert.True(s.t, storage.IsInternalError(err), "got %v", err)
		} else {
			assert.NoError(s.t, err)
		}
	}
}

func (s *scenario) put(l *line) {
	ttl, raw := l.Uint64("ttl", 0, ""), l.Bool("rewrite", false, "")
	s.write(l, func(ctx context.Context, server simulatedServer, object *example.Pod) error {
		if !*raw {
			return server.GuaranteedUpdate(ctx, pods.Key(object.Name), &example.Pod{}, true, nil, pods.ReplaceWith(object, *ttl), nil)
		}
		_, err := server.kv.Write(ctx, table.Write{Key: prefix + pods.Key(object.Name), Expect: table.AnyRevision, Value: pods.Encode(s.t, object.Name, object.Spec.Hostname), TTL: table.Seconds(*ttl)})
		return err
	})
}

func (s *scenario) delete(l *line) {
	s.write(l, func(ctx context.Context, server simulatedServer, object *example.Pod) error {
		return server.Delete(ctx, pods.Key(object.Name), &example.Pod{}, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{})
	})
}

func (s *scenario) edit(l *line) {
	text := l.word()
	value, err := runtime.Encode(pods.Codec, described(text))
	require.NoError(s.t, err)
	s.spanner.WriteExternally(table.Mutation{Key: prefix + pods.Key(described(text).Name), Value: value, Delete: !strings.Contains(text, "=")})
}

func (s *scenario) mark(l *line) {
	name := l.word()
	current, err := s.server(l).GetCurrentResourceVersion(s.t.Context())
	require.NoError(s.t, err)
	s.marks[name] = revision.Revision(current)
}

func (s *scenario) compact(l *line) {
	require.NoError(s.t, s.server(l).backend.Compact(s.t.Context(), int64(s.revision(l.word()))))
}

func (s *scenario) listAt(server simulatedServer, at revision.Revision, opts storage.ListOptions) ([]string, error) {
	if at != 0 {
		opts.ResourceVersion, opts.ResourceVersionMatch = pods.VersionOf(at), metav1.ResourceVersionMatchExact
	}
	list, items := &example.PodList{}, []string{}
	err := server.GetList(s.t.Context(), "/pods/", opts, list)
	for i := range list.Items {
		items = append(items, pods.Describe(&list.Items[i]))
	}
	if s.token = list.Continue; apierrors.IsResourceExpired(err) {
		s.token = err.(apierrors.APIStatus).Status().Continue
	}
	return items, err
}

func (s *scenario) list(l *line) {
	server, opts := s.server(l), pods.Everything("")
	mark, continues, gone := l.String("at", "", ""), l.Bool("continue", false, ""), l.Bool("gone", false, "")
	l.Int64Var(&opts.Predicate.Limit, "limit", 0, "")
	l.flags()
	var at revision.Revision
	if *mark != "" {
		at = s.revision(*mark)
	}
	if *continues {
		require.NotEmpty(s.t, s.token, "the last response had no token")
		opts.Predicate.Continue = s.token
	}
	items, err := s.listAt(server, at, opts)
	if *gone {
		require.True(s.t, apierrors.IsResourceExpired(err), "got %v and %v", items, err)
		return
	}
	require.NoError(s.t, err)
	require.Equal(s.t, l.rest(), items)
}

type scenarioWatch struct {
	watch.Interface
	start  revision.Revision
	events []watch.Event
}

func (s *scenario) watch(l *line) {
	name, server, mark := l.word(), s.server(l), l.String("from", "", "")
	l.flags()
	w := &scenarioWatch{}
	if *mark != "" {
		w.start = s.revision(*mark)
	} else {
		current, err := server.GetCurrentResourceVersion(s.t.Context())
		require.NoError(s.t, err)
		w.start = revision.Revision(current)
	}
	w.Interface = pods.Watch(s.t, server, pods.Everything(pods.VersionOf(w.start)))
	s.watches[name] = w
}

func (s *scenario) watchNamed(l *line) *scenarioWatch {
	name := l.word()
	require.Contains(s.t, s.watches, name)
	return s.watches[name]
}

func (s *scenario) events(l *line) {
	w, unordered, within := s.watchNamed(l), l.Bool("unordered", false, ""), l.Duration("within", 200*time.Millisecond, "")
	l.flags()
	signs := map[watch.EventType]string{watch.Added: "+", watch.Modified: "~", watch.Deleted: "!"}
	want, got, started := l.rest(), []string{}, time.Now()
	for range want {
		event, last := pods.NextEvent(s.t, w), w.start
		require.Contains(s.t, signs, event.Type, "got %v", event.Object)
		if len(w.events) > 0 {
			last = pods.RevisionOf(w.events[len(w.events)-1].Object)
		}
		require.Greater(s.t, pods.RevisionOf(event.Object), last)
		w.events, got = append(w.events, event), append(got, signs[event.Type]+pods.Describe(event.Object))
	}
	if *unordered {
		slices.Sort(want)
		slices.Sort(got)
	}
	require.Equal(s.t, want, got)
	require.LessOrEqual(s.t, time.Since(started), *within, "in virtual time")
}

func (s *scenario) silent(l *line) {
	w := s.watchNamed(l)
	select {
	case event := <-w.ResultChan():
		require.FailNow(s.t, "the watch was not silent", "got %v", event)
	case <-time.After(l.duration()):
	}
}

// gone allows for the rewrites with which an external write is mended. The reset
// that follows them ends a watch at once, whether or not it has taken them.
func (s *scenario) gone(l *line) {
	w := s.watchNamed(l)
	event := pods.NextEvent(s.t, w)
	for _, rewritten := range l.rest() {
		if event.Type == watch.Modified {
			require.Equal(s.t, rewritten, "~"+pods.Describe(event.Object))
			event = pods.NextEvent(s.t, w)
		}
	}
	pods.RequireLast(s.t, w, event, http.StatusGone)
}

// exactLists pages through the list at each event of a watch that began with no objects.
func (s *scenario) exactLists(l *line) {
	w, server, replayed := s.watchNamed(l), s.server(l), map[string]string{}
	for _, event := range w.events {
		name := event.Object.(*example.Pod).Name
		if replayed[name] = pods.Describe(event.Object); event.Type == watch.Deleted {
			delete(replayed, name)
		}
		var listed []string
		opts := pods.Everything("")
		opts.Predicate.Limit = 2
		for at := pods.RevisionOf(event.Object); at != 0 || s.token != ""; at, opts.Predicate.Continue = 0, s.token {
			page, err := s.listAt(server, at, opts)
			require.NoError(s.t, err)
			listed = append(listed, page...)
		}
		require.Equal(s.t, slices.Sorted(maps.Values(replayed)), listed, "after %s %s", event.Type, pods.Describe(event.Object))
	}
}
