package testkit

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Under the race detector, this usually crashes a plain synctest.Test.
func TestTimersMayFireAtOnceInVirtualTime(t *testing.T) {
	const goroutines, timers = 8, 5000
	InVirtualTime(t, func(t *testing.T) {
		var fired atomic.Int64
		var running sync.WaitGroup
		for range goroutines {
			running.Go(func() {
				for range timers {
					step := make(chan int64)
					time.AfterFunc(0, func() { step <- 1 })
					fired.Add(<-step)
				}
			})
		}
		running.Wait()
		require.EqualValues(t, goroutines*timers, fired.Load())
	})
}
