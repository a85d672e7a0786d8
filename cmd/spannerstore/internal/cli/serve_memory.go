package cli

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// programBytes is resident too, and Go's limit leaves it out.
	programBytes = 64 << 20
	// Up to roomyBytes, Go collects as seldom as it likes. That is enough for one tenant at its worst.
	roomyBytes = 480 << 20
	// Beyond it, garbage may add half of what the process needs past tightBytes.
	tightBytes  = 288 << 20
	garbagePoll = 250 * time.Millisecond
)

// limitGarbage keeps the process near what it needs, and within its budget, until ctx ends. Go would
// otherwise let garbage grow as large as all that tenants are charged for. GOMEMLIMIT overrides it.
func limitGarbage(ctx context.Context, budget int64) {
	if os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	needs := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	for running := true; running; running = pause.For(ctx, garbagePoll) {
		metrics.Read(needs)
		needed := int64(needs[0].Value.Uint64() + needs[1].Value.Uint64())
		debug.SetMemoryLimit(min(max(needed+(needed-tightBytes)/2, roomyBytes), budget-programBytes))
	}
}
