package cli

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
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
						_, heap := testkit.Measure(func() { require.NoError(b, cmd.ExecuteContext(b.Context())) })
						b.ReportMetric(float64(heap)/(1<<20), "heap-MiB")
					}
					b.ReportMetric(float64(info.Size())/1e9, "GB")
				})
			}
		})
	}
}
