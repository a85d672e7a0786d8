// Package maintain makes the commits that no client asks for: the origin, pulses,
// compactions and resets, the deletion of expired objects, and the mending of
// external writes. Every server does all of it, and none is in charge.
package maintain

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/pause"
)

// interval, with its jitter, lets even a server that stands by delete an object within two seconds.
const (
	interval = 470 * time.Millisecond
	jitter   = 0.1
)

// Run does the work that recurs until ctx ends. A compaction interval of zero turns compaction off.
func Run(ctx context.Context, store *kv.Store, compactionInterval time.Duration, external *ExternalWrites) {
	var chores sync.WaitGroup
	repeat := func(name string, chore func(context.Context) error) {
		chores.Go(func() {
			// Jitter keeps servers that started together from racing every time.
			for pause.For(ctx, wait.Jitter(interval, jitter)) {
				if err := chore(ctx); err != nil && ctx.Err() == nil {
					store.Log().Failure(err, "Background work failed, and will run again: "+name)
				}
			}
		})
	}
	recent, old := &reaper{store: store}, &reaper{store: store}
	repeat("expiry", recent.poll)
	repeat("expiry", old.sweep)
	repeat("compaction", func(ctx context.Context) error { return advanceFloor(ctx, store, compactionInterval) })
	repeat("mending external writes", func(ctx context.Context) error { return external.mend(ctx, store) })
	chores.Wait()
	recent.noteBacklog(0)
	old.noteBacklog(0)
}
