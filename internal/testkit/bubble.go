package testkit

import (
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
)

// soleProcessor is held while GOMAXPROCS is lowered.
var soleProcessor sync.Mutex

// InVirtualTime is synctest.Test, made safe for the race detector.
//
// Go 1.26 gives all timers of a bubble one detector context, and two that fire at once on different
// processors corrupt it and crash the process (https://go.dev/issue/78156). One processor rules that
// out. Races are still found, as the detector goes by happens-before and not by real overlap.
func InVirtualTime(t *testing.T, run func(*testing.T)) {
	t.Helper()
	if raceDetector {
		soleProcessor.Lock()
		defer soleProcessor.Unlock()
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	synctest.Test(t, run) //nolint:forbidigo // This is the wrapper.
}
