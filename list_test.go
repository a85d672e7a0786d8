package spannerstore

import (
	"context"
	"encoding/base64"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

func TestListHookHearsOfEveryDecodedItem(t *testing.T) {
	type listID struct{}
	type item struct {
		object   runtime.Object
		key      string
		revision int64
	}
	var heard []item
	s := newStore(t, openBackend(t, Config{}, tuning.Tuning{}), storagebackend.Config{Prefix: "/cluster"}, "/pods/", Hooks{
		ListItemDecoded: func(ctx context.Context, object runtime.Object, key string, revision int64) {
			require.Equal(t, "this list", ctx.Value(listID{}))
			heard = append(heard, item{object, key, revision})
		},
	})
	a, b := pods.Create(t, s, "a", ""), pods.Create(t, s, "b", "")

	list := &example.PodList{}
	require.NoError(t, s.GetList(context.WithValue(t.Context(), listID{}, "this list"), "/pods/", pods.OnlyNamed("b"), list))
	require.Equal(t, []example.Pod{*b}, list.Items)
	require.Equal(t, []item{{a, "/cluster/pods/ns/a", int64(pods.RevisionOf(a))}, {b, "/cluster/pods/ns/b", int64(pods.RevisionOf(b))}}, heard)
}

func FuzzContinueToken(f *testing.F) {
	for _, start := range []string{`ns/b\u0000`, `/ns/a`, `../pods0/`, `ns/../../podr/`, `\ud800`, ``, strings.Repeat("z", 2*MaxKeyBytes)} {
		for _, rev := range []int64{-1, 0, 1, 12345, fuzzEpoch + 2500, math.MinInt64, math.MaxInt64} {
			f.Add(fmt.Sprintf(`{"v":"meta.k8s.io/v1","rv":%d,"start":"%s"}`, rev, start))
		}
	}
	f.Fuzz(func(t *testing.T, content string) {
		withThreePods(t, func(ctx context.Context, t *testing.T, s *store, created []example.Pod, origin revision.Revision) {
			opts, listed := pods.Everything(""), []example.Pod{}
			opts.Predicate.Limit, opts.Predicate.Continue = 1, base64.RawURLEncoding.EncodeToString([]byte(content))
			from, rev, malformed := storage.DecodeContinue(opts.Predicate.Continue, "/pods/")
			for page := 0; opts.Predicate.Continue != ""; page++ {
				list := &example.PodList{}
				if err := s.GetList(ctx, "/pods/", opts, list); err != nil {
					require.Zero(t, page, "a token of our own was refused: %v", err)
					switch {
					case malformed != nil:
						require.True(t, apierrors.IsBadRequest(err), "got %v", err)
					case isForeign(revision.Revision(rev), origin):
						require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
					default:
						require.True(t, storage.IsTooLargeResourceVersion(err), "got %v", err)
						require.Greater(t, revision.Revision(rev), pods.RevisionOf(pods.List(t, s)))
					}
					return
				}
				require.NoError(t, malformed)
				require.False(t, isForeign(revision.Revision(rev), origin))
				listed, opts.Predicate.Continue = append(listed, list.Items...), list.Continue
			}
			if rev > 0 {
				created = upTo(created, revision.Revision(rev))
			}
			if content != "" {
				require.Equal(t, slices.DeleteFunc(created, func(pod example.Pod) bool { return pods.Key(pod.Name) < from }), listed)
			}
		})
	})
}
