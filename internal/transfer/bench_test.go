package transfer

import (
	"context"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/wait"
)

// measure runs work, and returns how long it took and the most heap that objects
// took meanwhile, garbage included.
func measure(work func()) (elapsed time.Duration, peakHeap uint64) {
	// The second collection empties the sync.Pools of earlier work.
	runtime.GC()
	runtime.GC()
	ctx, stop := context.WithCancel(context.Background())
	var sampler wait.Group
	defer sampler.Wait()
	defer stop()
	sampler.Start(func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		wait.Until(func() {
			metrics.Read(sample)
			peakHeap = max(peakHeap, sample[0].Value.Uint64())
		}, 2*time.Millisecond, ctx.Done())
	})
	started := time.Now()
	work()
	elapsed = time.Since(started)
	stop()
	sampler.Wait()
	return elapsed, peakHeap
}

// BenchmarkTransfer imports a snapshot of 2 KB objects into a new database, with
// all its checks, and exports them again. Run one size to an emulator.
func BenchmarkTransfer(b *testing.B) {
	for _, objects := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("objects=%d", objects), func(b *testing.B) {
			path := writeSnapshot(b, numbered("/registry/", objects, 2000))
			report := func(name string, work func()) {
				elapsed, heap := measure(work)
				b.ReportMetric(float64(objects)/elapsed.Seconds(), name+"-objects/s")
				b.ReportMetric(float64(heap)/(1<<20), name+"-heap-MiB")
			}
			for b.Loop() {
				store := newStore(b)
				report("import", func() {
					_, err := Import(b.Context(), store, openSnapshot(b, path), registry)
					require.NoError(b, err)
				})
				report("export", func() {
					_, err := Export(b.Context(), store, filepath.Join(b.TempDir(), "export.db"), ExportOptions{Prefix: "/", Progress: Silent{}})
					require.NoError(b, err)
				})
			}
		})
	}
}
