package transfer

import (
	"flag"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

var copyObjects = flag.Int("copy-objects", 100_000, "how many objects BenchmarkCopyOnFake copies")

// BenchmarkTransfer imports a snapshot of 2 KB objects into a new database, with
// all its checks, and exports them again. Run one size to an emulator.
func BenchmarkTransfer(b *testing.B) {
	for _, objects := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("objects=%d", objects), func(b *testing.B) {
			path := etcdtest.WriteSnapshot(b, etcdtest.Numbered("/registry/", objects, 2000))
			report := func(name string, work func()) {
				elapsed, heap := testkit.Measure(work)
				b.ReportMetric(float64(objects)/elapsed.Seconds(), name+"-objects/s")
				b.ReportMetric(float64(heap)/(1<<20), name+"-heap-MiB")
			}
			for b.Loop() {
				store := newStore(b)
				report("import", func() {
					_, err := Import(b.Context(), store.Engine, etcdtest.OpenSnapshot(b, path), registry)
					require.NoError(b, err)
				})
				report("export", func() {
					_, err := Export(b.Context(), store.Engine, filepath.Join(b.TempDir(), "export.db"), ExportOptions{Prefix: "/", Progress: progress.Silent{}})
					require.NoError(b, err)
				})
			}
		})
	}
}

// BenchmarkCopyOnFake imports 2 KB objects into the fake with production's latencies, from a
// snapshot and by following an etcd. Each rate is that of the whole command, checks included.
func BenchmarkCopyOnFake(b *testing.B) {
	path := etcdtest.WriteSnapshot(b, etcdtest.Numbered("/registry/", *copyObjects, 2000))
	report := func(b *testing.B) { b.ReportMetric(float64(*copyObjects*b.N)/b.Elapsed().Seconds(), "objects/s") }
	b.Run("snapshot", func(b *testing.B) {
		for b.Loop() {
			_, err := Import(b.Context(), storeOn(b, fakespanner.New(fakespanner.Production)).Engine, etcdtest.OpenSnapshot(b, path), registry)
			require.NoError(b, err)
		}
		report(b)
	})
	b.Run("follow", func(b *testing.B) {
		etcd := etcdtest.Start(b, etcdtest.Restored(b, path, 0), func(config *embed.Config) { config.QuotaBackendBytes = 8 << 30 })
		for b.Loop() {
			f := follow(b, storeOn(b, fakespanner.New(fakespanner.Production)), etcd.URL, registry)
			for f.revision.Load() == 0 {
				time.Sleep(10 * time.Millisecond)
			}
			f.interrupt()
		}
		report(b)
	})
}
