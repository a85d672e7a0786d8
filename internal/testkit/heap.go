package testkit

import (
	"context"
	"runtime"
	"runtime/metrics"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Measure runs work, and returns how long it took and the most heap that objects
// took meanwhile, garbage included.
func Measure(work func()) (elapsed time.Duration, peakHeap uint64) {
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
