package test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// BenchmarkLargeReads reads every one of many 2 KB objects in each op, and reports
// the most memory that a read used.
func BenchmarkLargeReads(b *testing.B) {
	for _, objects := range []int{2_000, 20_000} {
		b.Run(fmt.Sprint("objects=", objects), func(b *testing.B) {
			testkit.UseOwnEmulator(b)
			gauge := &heapGauge{}
			// A backend that saw the writes would still be reading them from the change stream.
			config := spannerstore.Config{Database: spannertest.NewDatabase(b)}
			writer := open(b, config, tuning.Tuning{})
			pods.Fill(b, writer.kv, prefix, objects, strings.Repeat("x", 2048))
			writer.backend.Close()
			stored := storagebackend.Config{Prefix: prefix, Codec: pods.Codec}
			s, _, err := open(b, config, tuning.Tuning{}).backend.CreateWithHooks(*stored.ForResource(pods.Resource), pods.New, pods.NewList, "/pods/", spannerstore.Hooks{
				ListItemDecoded: func(context.Context, runtime.Object, string, int64) { gauge.objectRead() },
			})
			require.NoError(b, err)

			b.Run("pages of 500", func(b *testing.B) {
				gauge.measure(b, objects, func() {
					opts := pods.Everything("")
					opts.Predicate.Limit = 500
					for more := true; more; more = opts.Predicate.Continue != "" {
						list := &example.PodList{}
						require.NoError(b, s.GetList(b.Context(), "/pods/", opts, list))
						opts.Predicate.Continue = list.Continue
					}
				})
			})
			b.Run("one match with no limit", func(b *testing.B) {
				opts := pods.OnlyNamed(pods.NumberedName(0))
				gauge.measure(b, objects, func() { require.NoError(b, s.GetList(b.Context(), "/pods/", opts, &example.PodList{})) })
			})
			b.Run("initial events", func(b *testing.B) {
				gauge.measure(b, objects, func() {
					w, err := s.Watch(b.Context(), "/pods/", pods.Everything(""))
					require.NoError(b, err)
					defer w.Stop()
					for range objects {
						if event := <-w.ResultChan(); event.Type != watch.Added {
							b.Fatalf("got %v", event)
						}
						gauge.objectRead()
					}
				})
			})
		})
	}
}

// heapGauge follows the live heap. That takes collections, so it does so only in a pass that is not timed.
type heapGauge struct {
	sampling bool
	objects  int
	peak     int64
}

func (g *heapGauge) measure(b *testing.B, objects int, readAll func()) {
	before := testkit.LiveHeap()
	*g = heapGauge{sampling: true, peak: before}
	readAll()
	require.Equal(b, objects, g.objects)
	g.sampling = false

	b.ReportAllocs()
	for b.Loop() {
		readAll()
	}
	b.ReportMetric(float64(g.peak-before)/(1<<20), "peak-MiB")
	b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*objects), "µs/object")
}

func (g *heapGauge) objectRead() {
	// The interval divides the page size, so samples fall on full pages too.
	if g.objects++; g.sampling && g.objects%250 == 0 {
		g.peak = max(g.peak, testkit.LiveHeap())
	}
}
