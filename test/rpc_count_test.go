package test

import (
	"encoding/base64"
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// These tests count calls to Spanner. Unlike the emulator's times, the counts are the same in production.

func isPeriodicCall(call faultproxy.Call) bool {
	return call.Tag == "heads" || call.Tag == "expiry" || call.Tag == "changes"
}

// The first sweep of the stream also opens a session, whenever it falls.
func isBackgroundCall(call faultproxy.Call) bool {
	return isPeriodicCall(call) || call.Method == "CreateSession"
}

func callsTagged(calls []faultproxy.Call, tag string) []faultproxy.Call {
	return slices.DeleteFunc(slices.Clone(calls), func(call faultproxy.Call) bool { return call.Tag != tag })
}

// withoutResends counts a read once, though a slow emulator made the store send it again.
func withoutResends(calls []faultproxy.Call) []faultproxy.Call {
	return slices.CompactFunc(calls, func(a, b faultproxy.Call) bool {
		first, _ := a.Request.(*spannerpb.ReadRequest)
		second, _ := b.Request.(*spannerpb.ReadRequest)
		return first != nil && first.GetLimit() == second.GetLimit() && proto.Equal(first.GetKeySet(), second.GetKeySet())
	})
}

func TestRPCsBeforeTheReply(t *testing.T) {
	s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{})
	// A reply that waited for a background call would now never come.
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if isPeriodicCall(call) {
			return faultproxy.Fault{Delay: time.Hour}
		}
		return faultproxy.Fault{}
	})
	methodsOf := func(request func() error) (methods []string) {
		for _, call := range proxy.Record(func() { require.NoError(t, request()) }) {
			if !isBackgroundCall(call) {
				methods = append(methods, call.Method)
			}
		}
		return methods
	}
	ctx, key, current := t.Context(), pods.Key("a"), &example.Pod{}
	readAndCommit := []string{"StreamingRead", "Commit"}

	require.Equal(t, readAndCommit, methodsOf(func() error {
		return s.Create(ctx, key, pods.Pod("a", "first"), current, 0)
	}), "create")
	require.Equal(t, []string{"StreamingRead"}, methodsOf(func() error {
		return s.Get(ctx, key, storage.GetOptions{}, &example.Pod{})
	}), "get")
	require.Equal(t, readAndCommit, methodsOf(func() error {
		return s.GuaranteedUpdate(ctx, key, current, false, nil, pods.ReplaceWith(pods.Pod("a", "second"), 0), current.DeepCopy())
	}), "update")
	require.Equal(t, readAndCommit, methodsOf(func() error {
		return s.Delete(ctx, key, &example.Pod{}, nil, storage.ValidateAllObjectFunc, current, storage.DeleteOptions{})
	}), "delete")
}

func TestRPCsOfManyWriters(t *testing.T) {
	const writers, each = 256, 6
	testkit.UseOwnEmulator(t)
	s, proxy := openBehindProxy(t, spannerstore.Config{Poller: spannerstore.PollerFollow}, tuning.Tuning{})
	proxy.Inject(func(faultproxy.Call) faultproxy.Fault { return faultproxy.Fault{Delay: 5 * time.Millisecond} })

	started := time.Now()
	calls := proxy.Record(func() {
		var group errgroup.Group
		for writer := range writers {
			group.Go(func() error {
				for i := range each {
					name := pods.NumberedName(writer*each + i)
					if err := s.Create(t.Context(), pods.Key(name), pods.Pod(name, ""), nil, 0); err != nil {
						return err
					}
				}
				return nil
			})
		}
		require.NoError(t, group.Wait())
	})
	// Two timers each make two calls a second whatever is written, so more on a slow machine.
	byTimers := 4 * time.Since(started).Seconds()
	t.Logf("%.3f RPCs a write, the timers' included", float64(len(calls))/(writers*each))
	require.LessOrEqual(t, (float64(len(calls))-byTimers)/(writers*each), 0.1)
}

func TestRPCsOfLists(t *testing.T) {
	const objects = 400
	testkit.UseOwnEmulator(t)
	proxy := testkit.StartProxy(t)
	config := spannerstore.Config{Database: spannertest.NewDatabase(t), ClientOptions: proxy.ClientOptions()}
	one, other := open(t, config, tuning.Tuning{}), open(t, config, tuning.Tuning{})
	keys := pods.Fill(t, one.kv, prefix, objects, "")

	// Counting the rest for each of 20 pages would read 10 rows an object.
	for name, paging := range map[string]struct {
		servers      []server
		rowsAnObject float64
	}{
		"paging on one server":    {[]server{one}, 2.1},
		"paging over two servers": {[]server{one, other}, 4.1},
	} {
		t.Run(name, func(t *testing.T) {
			// A list at a new revision finds no count left by an earlier one.
			pods.Update(t, one, pods.NumberedName(0), name)
			calls := proxy.Record(func() { pageInTurn(t, paging.servers, objects, 20) })
			rows := 0
			for _, call := range callsTagged(calls, "list") {
				rows += call.Rows
			}
			for _, call := range callsTagged(calls, "count") {
				rows += rowsCounted(t, call, keys)
			}
			t.Logf("%.2f rows read an object", float64(rows)/objects)
			require.GreaterOrEqual(t, rows, 2*objects, "the test missed some reads")
			require.LessOrEqual(t, float64(rows)/objects, paging.rowsAnObject)
		})
	}

	t.Run("a filter that only the last object passes", func(t *testing.T) {
		last, list := pods.NumberedName(objects-1), &example.PodList{}
		opts := storage.ListOptions{Recursive: true, Predicate: storage.SelectionPredicate{
			Label: labels.Everything(), Field: fields.OneTermEqualSelector("metadata.name", last), GetAttrs: pods.Attributes, Limit: 1,
		}}
		calls := proxy.Record(func() { require.NoError(t, one.GetList(t.Context(), "/pods/", opts, list)) })
		require.Len(t, list.Items, 1)
		require.Equal(t, last, list.Items[0].Name)
		require.Len(t, withoutResends(slices.DeleteFunc(calls, isBackgroundCall)), bits.Len(objects))
	})
}

func TestRPCsOfAListWithNoLimitArePaged(t *testing.T) {
	const objects = table.PageRows + 10
	testkit.UseOwnEmulator(t)
	s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{})
	pods.Fill(t, s.kv, prefix, objects, "")

	var list *example.PodList
	reads := callsTagged(proxy.Record(func() { list = pods.List(t, s) }), "list")
	require.Len(t, withoutResends(reads), 2)
	require.Len(t, list.Items, objects)
	for i := range list.Items {
		require.Equal(t, pods.NumberedName(i), list.Items[i].Name)
	}
	require.Empty(t, list.Continue)
	require.Nil(t, list.RemainingItemCount)
}

func TestRPCsOfInitialEventsFollowTheBytes(t *testing.T) {
	for name, stored := range map[string]struct{ objects, bytes, reads int }{
		"small objects": {objects: 1500, bytes: 10, reads: 2},
		"large objects": {objects: 40, bytes: 256 << 10, reads: 3},
	} {
		t.Run(name, func(t *testing.T) {
			testkit.UseOwnEmulator(t)
			s, proxy := openBehindProxy(t, spannerstore.Config{}, tuning.Tuning{})
			pods.Fill(t, s.kv, prefix, stored.objects, strings.Repeat("x", stored.bytes))
			reads := callsTagged(proxy.Record(func() {
				w := pods.Watch(t, s, pods.Everything(""))
				for i := range stored.objects {
					require.Equal(t, pods.NumberedName(i), pods.NextEvent(t, w).Object.(*example.Pod).Name)
				}
			}), "list")
			reads = withoutResends(reads)
			require.Len(t, reads, stored.reads)
			for _, read := range reads[1:] {
				require.LessOrEqual(t, read.Rows*stored.bytes, 4<<20)
			}
		})
	}
}

// pageInTurn asks each server in turn for the next page, and checks what each says remains.
func pageInTurn(t *testing.T, servers []server, objects int, limit int64) {
	opts, listed := pods.Everything(""), 0
	opts.Predicate.Limit = limit
	for page := 0; listed < objects; page++ {
		list := &example.PodList{}
		require.NoError(t, servers[page%len(servers)].GetList(t.Context(), "/pods/", opts, list))
		if listed += len(list.Items); listed < objects {
			require.Equal(t, new(int64(objects-listed)), list.RemainingItemCount)
		}
		opts.Predicate.Continue = list.Continue
	}
	require.Empty(t, opts.Predicate.Continue)
}

// rowsCounted returns how many of keys a COUNT query had to read. It returns only one row.
func rowsCounted(t *testing.T, call faultproxy.Call, keys []string) (rows int) {
	bound := func(name string) string {
		key, err := base64.StdEncoding.DecodeString(call.Request.(*spannerpb.ExecuteSqlRequest).GetParams().GetFields()[name].GetStringValue())
		require.NoError(t, err)
		return string(key)
	}
	scanned := table.Range{Start: bound("first"), End: bound("beyond")}
	for _, key := range keys {
		if scanned.Contains(key) {
			rows++
		}
	}
	return rows
}

func TestRPCsOfWatchersShareOneStream(t *testing.T) {
	const resources, watchersEach = 20, 10
	testkit.UseOwnEmulator(t)
	database, proxy := spannertest.NewDatabase(t), testkit.StartProxy(t)
	writer := open(t, spannerstore.Config{Database: database}, tuning.Tuning{})

	calls := proxy.Record(func() {
		reader := open(t, spannerstore.Config{Database: database, Poller: spannerstore.PollerFollow, ClientOptions: proxy.ClientOptions()}, tuning.Tuning{})
		start, err := reader.GetCurrentResourceVersion(t.Context())
		require.NoError(t, err)
		awaited := map[watch.Interface]*example.Pod{}
		for resource := range resources {
			group := fmt.Sprint("/group-", resource)
			watched := pods.NewStore(t, reader.backend, group)
			created := pods.Create(t, pods.NewStore(t, writer.backend, group), "a", "")
			for range watchersEach {
				awaited[pods.Watch(t, watched, pods.Everything(fmt.Sprint(start)))] = created
			}
		}
		for w, created := range awaited {
			pods.RequireEvent(t, w, watch.Added, created)
		}
	})
	// Partitions come and go with time, so their number is not fixed. Each is read once.
	queries := map[string]int{}
	for _, call := range callsTagged(calls, "changes") {
		queries[call.Request.(*spannerpb.ExecuteSqlRequest).GetParams().GetFields()["token"].GetStringValue()]++
	}
	require.Greater(t, len(queries), 1, "no partition was read")
	for partition, count := range queries {
		require.Equal(t, 1, count, "queries of partition %q", partition)
	}
}

func TestRPCsWhileIdle(t *testing.T) {
	const resources = 5
	idle, proxy := openBehindProxy(t, spannerstore.Config{Poller: spannerstore.PollerFollow, CompactionInterval: storagebackend.DefaultCompactInterval}, tuning.Tuning{})
	for resource := range resources {
		s := pods.NewStore(t, idle.backend, fmt.Sprint("/group-", resource))
		// The watch that a cache keeps. Its first event shows that it has started.
		opts := pods.Everything("")
		opts.ProgressNotify = true
		created := pods.Create(t, s, "a", "")
		pods.RequireEvent(t, pods.Watch(t, s, opts), watch.Added, created)
	}
	// Only timers make calls now, so a slow machine makes fewer.
	started := time.Now()
	calls := proxy.Record(func() { time.Sleep(3 * time.Second) })
	rate := float64(len(calls)) / time.Since(started).Seconds()
	t.Logf("%.1f RPCs a second", rate)
	require.LessOrEqual(t, rate, 10.0)
}

func TestRPCsCarryTheirPriorityAndCommitDelay(t *testing.T) {
	proxy := testkit.StartProxy(t)
	calls := proxy.Record(func() {
		s := open(t, spannerstore.Config{ClientOptions: proxy.ClientOptions()}, tuning.Tuning{})
		pods.LifeOf(t, s, "a")
		pods.List(t, s)
		_, err := s.Stats(t.Context())
		require.NoError(t, err)
		_, err = s.backend.Size(t.Context())
		require.NoError(t, err)
	})
	low, commits := map[string]bool{}, 0
	for _, call := range calls {
		switch request := call.Request.(type) {
		case *spannerpb.CommitRequest:
			commits++
			require.NotNil(t, request.GetMaxCommitDelay(), "Spanner would choose one")
			require.Zero(t, request.GetMaxCommitDelay().AsDuration())
		case interface {
			GetRequestOptions() *spannerpb.RequestOptions
		}:
			low[call.Tag] = request.GetRequestOptions().GetPriority() == spannerpb.RequestOptions_PRIORITY_LOW
		}
	}
	require.Positive(t, commits)
	require.Subset(t, low, map[string]bool{"count": true, "size": true, "get": false, "list": false, "write": false, "heads": false})
}

func TestRPCsOfAPagedListAreNotOfLowPriority(t *testing.T) {
	proxy := testkit.StartProxy(t)
	s := open(t, spannerstore.Config{ClientOptions: proxy.ClientOptions()}, tuning.Tuning{})
	pods.Create(t, s, "a", "")
	pods.Create(t, s, "b", "")
	counts := 0
	for _, call := range proxy.Record(func() {
		options := pods.Everything("")
		options.Predicate.Limit = 1
		require.NoError(t, s.GetList(t.Context(), "/pods/", options, pods.NewList()))
	}) {
		if request, isQuery := call.Request.(*spannerpb.ExecuteSqlRequest); isQuery && call.Tag == "count" {
			counts++
			require.NotEqual(t, spannerpb.RequestOptions_PRIORITY_LOW, request.GetRequestOptions().GetPriority(), "a watch cache could not start on a busy instance")
		}
	}
	require.Positive(t, counts)
}
