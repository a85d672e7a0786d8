package status

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
)

const (
	// RatePeriod is long enough for every node to have renewed its lease.
	RatePeriod = 20 * time.Second
	// streamTimeout keeps a change stream that is failing from holding up the rest.
	streamTimeout = 30 * time.Second
)

// Activity is what an operator looks for first in an incident.
type Activity struct {
	// WritesPerSecond is that of the whole database. It is nil if the change stream did not answer.
	WritesPerSecond *float64 `json:"writesPerSecond"`
	// UndoReachesBackTo and LastExport are those of one cluster. Each is zero if there is none, or it is not known.
	UndoReachesBackTo time.Time `json:"undoReachesBackTo,omitzero"`
	LastExport        time.Time `json:"lastExport,omitzero"`
	// Now is Spanner's time.
	Now time.Time `json:"now"`
}

func readActivity(ctx context.Context, all *engine.Inspection, prefix string, exports []engine.Export) Activity {
	a, cluster := Activity{Now: all.Now()}, all.Within(prefix)
	for _, export := range exports {
		if taken := export.At.Timestamp().Time(); export.Has(cluster) && taken.After(a.LastExport) {
			a.LastExport = taken
		}
	}
	ctx, cancel := context.WithTimeout(ctx, streamTimeout)
	defer cancel()
	a.UndoReachesBackTo, _ = cluster.Reach(ctx) // The report says that it is not known.
	a.WritesPerSecond = rateOfWrites(ctx, all)
	return a
}

func rateOfWrites(ctx context.Context, all *engine.Inspection) *float64 {
	writes := 0.0
	if all.Earliest() == 0 {
		return &writes
	}
	after := max(all.ReadAt.Add(-RatePeriod).Last(), all.Earliest())
	err := all.Changes(ctx, after, func(string) bool { return true }, func(history.Change) error {
		writes++
		return nil
	})
	if err != nil {
		return nil
	}
	return new(writes / RatePeriod.Seconds())
}
