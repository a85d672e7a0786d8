package transfer

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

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
