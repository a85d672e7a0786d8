package cli

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/table"
)

// writeLargeSnapshot writes the objects in no order, as a cluster does.
func writeLargeSnapshot(b *testing.B, objects, size int) string {
	writer, err := etcdfile.NewWriter(b.TempDir())
	require.NoError(b, err)
	defer writer.Close()
	value := storedtest.New("v1 ConfigMap", "settings", "1").By("installer", `{data: {text: `+strings.Repeat("x", size)+`}}`).Value()
	for revision, i := range rand.New(rand.NewPCG(1, 2)).Perm(objects) {
		require.NoError(b, writer.Add(table.Row{Key: fmt.Sprintf("/registry/configmaps/namespace-%d/settings-%d", i%1000, i), Value: value}, int64(revision+1)))
	}
	file, err := os.Create(filepath.Join(b.TempDir(), "large.db"))
	require.NoError(b, err)
	require.NoError(b, errors.Join(writer.Finish(int64(objects+1), file), file.Close()))
	return file.Name()
}

// peakHeap samples the heap while a function runs.
func peakHeap(run func()) (peak uint64) {
	runtime.GC()
	var sampler sync.WaitGroup
	done := make(chan struct{})
	sampler.Go(func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		for ticks := time.Tick(5 * time.Millisecond); ; {
			metrics.Read(sample)
			peak = max(peak, sample[0].Value.Uint64())
			select {
			case <-done:
				return
			case <-ticks:
			}
		}
	})
	run()
	close(done)
	sampler.Wait()
	return peak
}

func BenchmarkLargeSnapshot(b *testing.B) {
	for _, shape := range [][2]int{{1_000_000, 600}, {2_000_000, 150}} {
		b.Run(fmt.Sprint(shape[0], "-objects"), func(b *testing.B) {
			path := writeLargeSnapshot(b, shape[0], shape[1])
			info, err := os.Stat(path)
			require.NoError(b, err)
			for _, args := range [][]string{{"get", "cm", "settings-7", "-n", "namespace-7", "--from", path}, {"ls", "cm", "--from", path}, {"verify", path}} {
				b.Run(args[0], func(b *testing.B) {
					for b.Loop() {
						cmd := New()
						cmd.SetArgs(args)
						cmd.SetOut(io.Discard)
						b.ReportMetric(float64(peakHeap(func() { require.NoError(b, cmd.ExecuteContext(b.Context())) }))/(1<<20), "MiB-heap")
					}
					b.ReportMetric(float64(info.Size())/1e9, "GB")
				})
			}
		})
	}
}
