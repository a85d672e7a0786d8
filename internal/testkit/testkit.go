// Package testkit has the helpers that the tests of several packages share. Its
// subpackages are a fake Spanner, the checkers of the guarantees, and a fault proxy.
package testkit

import (
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/testutil"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

// Patience bounds waits for what must happen. It is no measure of speed.
const Patience = time.Minute

// StartProxy starts a fault proxy before the emulator, until the test ends.
func StartProxy(t testing.TB) *faultproxy.Proxy {
	t.Helper()
	emulator := os.Getenv("SPANNER_EMULATOR_HOST")
	require.NotEmpty(t, emulator, "the proxy works only with the emulator")
	proxy, err := faultproxy.Start(emulator)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	return proxy
}

// UseOwnEmulator gives a test that is not parallel a new emulator. The shared one
// grows slower with all that it has done.
func UseOwnEmulator(t testing.TB, flags ...string) {
	t.Helper()
	if os.Getenv(spannertest.InstanceVariable) != "" {
		return
	}
	emulator, err := spannertest.Launch(t.Context(), flags...)
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", emulator.Host)
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited in vain until %s", what)
	}
}

// Counted returns a counter's value.
func Counted(t testing.TB, counter metrics.CounterMetric) int {
	t.Helper()
	value, err := testutil.GetCounterMetricValue(counter)
	require.NoError(t, err)
	return int(value)
}

// QuietLogs drops klog's output until the test ends.
func QuietLogs(t *testing.T) {
	state := klog.CaptureState()
	klog.SetLogger(klog.Logger{})
	t.Cleanup(state.Restore)
}

// Pick returns one of the choices.
func Pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// LiveHeap returns the bytes that survive a collection.
func LiveHeap() int64 {
	// The second collection empties the pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
