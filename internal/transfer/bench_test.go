package transfer

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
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

// BenchmarkCopyOnFake imports 2 KB objects into the fake with production's latencies: from a snapshot, and by following
// an etcd that is written and compacted meanwhile. Each rate is that of the whole command, checks included.
func BenchmarkCopyOnFake(b *testing.B) {
	rows := etcdtest.Numbered("/registry/", *copyObjects, 2000)
	path := etcdtest.WriteSnapshot(b, rows)
	report := func(b *testing.B) { b.ReportMetric(float64(len(rows)*b.N)/b.Elapsed().Seconds(), "objects/s") }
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
			database, stopWriting := fakespanner.New(fakespanner.Production), writeAndCompact(b, etcd, rows)
			f := follow(b, storeOn(b, database), etcd.URL, registry)
			for f.revision.Load() == 0 {
				time.Sleep(10 * time.Millisecond)
			}
			b.StopTimer()
			stopWriting()
			require.EqualValues(b, 1, f.copies.Load())
			// The cutover compares the copy with the source.
			options := ImportOptions{Progress: progress.Silent{}, Confirm: func(string) error { return nil }}
			started := time.Now()
			result, err := Cutover(b.Context(), storeOn(b, database).Engine, etcdtest.OpenSource(b, etcd.URL), options, func(_, _ string) {})
			require.NoError(b, err)
			b.ReportMetric(time.Since(started).Seconds(), "cutover-s")
			b.ReportMetric(result.PauseSeconds, "pause-s")
			_, err = etcd.AlarmDisarm(b.Context(), &clientv3.AlarmMember{})
			require.NoError(b, err)
			b.StartTimer()
		}
		report(b)
	})
}

// writeAndCompact updates up to 200 objects a second, and every two seconds compacts all but the last two.
func writeAndCompact(b *testing.B, etcd *etcdtest.Server, rows []table.Row) (stop func()) {
	ctx, cancel := context.WithCancel(b.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		random, compacted := rand.New(rand.NewPCG(1, 0)), time.Now()
		for old := int64(0); pause.For(ctx, 5*time.Millisecond); {
			written, err := etcd.Put(b.Context(), rows[random.IntN(len(rows))].Key, string(rows[random.IntN(len(rows))].Value))
			if !assert.NoError(b, err) || time.Since(compacted) < 2*time.Second {
				continue
			}
			if old != 0 {
				_, err = etcd.Compact(b.Context(), old)
				assert.NoError(b, err)
			}
			old, compacted = written.Header.Revision, time.Now()
		}
	})
	return func() {
		cancel()
		writer.Wait()
	}
}
