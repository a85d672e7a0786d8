package spannerstore

import (
	"context"
	"encoding/base64"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/model"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// fuzzEpoch is about the first revision in a bubble, whose clock starts in 2000.
const fuzzEpoch = 946684800_000000_000

// withThreePods runs check on a backend that started after three pods were
// created, beside objects of other resources. No call may take a virtual minute.
func withThreePods(t *testing.T, check func(context.Context, *testing.T, *store, []example.Pod)) {
	synctest.Test(t, func(t *testing.T) {
		sim := newSimulated(t, model.Config{Seed: 1})
		first := sim.start(Config{}, tuning{})
		var created []example.Pod
		for _, name := range []string{"a", "b", "c"} {
			created = append(created, *create(t, first, name, ""))
		}
		for _, resource := range []string{"/podr/", "/pods0/"} {
			other := newStore(t, first.backend, storagebackend.Config{}, resource, Hooks{})
			require.NoError(t, other.Create(t.Context(), resource+"other", pod("other", ""), nil, 0))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		check(ctx, t, sim.start(Config{}, tuning{}).store, created)
		require.NoError(t, ctx.Err(), "a call blocked")
	})
}

func upTo(created []example.Pod, rev revision.Revision) []example.Pod {
	return slices.DeleteFunc(slices.Clone(created), func(pod example.Pod) bool { return revisionOf(&pod) > rev })
}

func FuzzResourceVersion(f *testing.F) {
	for _, seed := range []string{"", "0", "1", "999", "1000", "-1", "1e3", " 5", "\xff", "18446744073709551615", "99999999999999999999"} {
		f.Add(seed)
	}
	for _, seed := range []int64{fuzzEpoch, fuzzEpoch + 2500, fuzzEpoch + 4999, math.MaxInt64} {
		f.Add(fmt.Sprint(seed))
	}
	f.Fuzz(func(t *testing.T, resourceVersion string) {
		withThreePods(t, func(ctx context.Context, t *testing.T, s *store, created []example.Pod) {
			asked, malformed := parseRevision(resourceVersion)
			current := s.backend.kv.LastHeads().Revision
			refused := malformed != nil || asked > current
			require.Equal(t, refused, s.Get(ctx, podKey("a"), storage.GetOptions{ResourceVersion: resourceVersion}, &example.Pod{}) != nil)

			opts, list := everything(resourceVersion), &example.PodList{}
			opts.ResourceVersionMatch = metav1.ResourceVersionMatchExact
			if err := s.GetList(ctx, "/pods/", opts, list); err == nil && asked != 0 {
				require.False(t, refused)
				require.Equal(t, upTo(created, asked), list.Items)
			}

			w, err := s.Watch(ctx, "/pods/", everything(resourceVersion))
			if require.Equal(t, malformed != nil, err != nil); err != nil {
				return
			}
			defer w.Stop()
			for _, later := range created[len(upTo(created, asked)):] {
				event := nextEvent(t, w)
				if event.Type == watch.Error {
					return
				}
				require.Equal(t, watch.Event{Type: watch.Added, Object: &later}, event)
			}
			time.Sleep(time.Second)
			require.Empty(t, w.ResultChan())
		})
	})
}

func FuzzContinueToken(f *testing.F) {
	for _, start := range []string{`ns/b\u0000`, `/ns/a`, `../pods0/`, `ns/../../podr/`, `\ud800`, ``, strings.Repeat("z", 2*MaxKeyBytes)} {
		for _, rev := range []int64{-1, 0, 1, fuzzEpoch + 2500, math.MinInt64, math.MaxInt64} {
			f.Add(fmt.Sprintf(`{"v":"meta.k8s.io/v1","rv":%d,"start":"%s"}`, rev, start))
		}
	}
	f.Fuzz(func(t *testing.T, content string) {
		withThreePods(t, func(ctx context.Context, t *testing.T, s *store, created []example.Pod) {
			opts, listed := everything(""), []example.Pod{}
			opts.Predicate.Limit, opts.Predicate.Continue = 1, base64.RawURLEncoding.EncodeToString([]byte(content))
			from, rev, malformed := storage.DecodeContinue(opts.Predicate.Continue, "/pods/")
			for page := 0; opts.Predicate.Continue != ""; page++ {
				list := &example.PodList{}
				if err := s.GetList(ctx, "/pods/", opts, list); err != nil {
					require.Zero(t, page, "a token of our own was refused: %v", err)
					return
				}
				require.NoError(t, malformed)
				listed, opts.Predicate.Continue = append(listed, list.Items...), list.Continue
			}
			if rev > 0 {
				created = upTo(created, revision.Revision(rev))
			}
			if content != "" {
				require.Equal(t, slices.DeleteFunc(created, func(pod example.Pod) bool { return podKey(pod.Name) < from }), listed)
			}
		})
	})
}
