package restore

import (
	"bytes"
	"context"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// A batch fills ten commits, or less if its values are large.
	batchWrites = 10 * revision.Slots
	batchBytes  = 4 << 20
	// settleDelay lets apiservers and controllers learn of a write.
	settleDelay = 2 * time.Second
)

// Outcome counts what a restore did.
type Outcome struct {
	Revived  int `json:"revived"`
	Reverted int `json:"reverted"`
	Deleted  int `json:"deleted"`
	Skipped  int `json:"skipped"`
}

type application struct {
	*Plan
	Outcome
	store   *kv.Store
	skipped func(Step) error

	// The batch lies within one wave. planned has what each of writes was made from.
	wave    wave
	writes  []kv.Write
	planned []plannedWrite
	bytes   int
	// lastRevival is when an object was last revived, and lastDefinition a definition.
	lastRevival, lastDefinition time.Time
}

// Apply makes the plan's writes, and reports each step whose object has changed
// since the plan. After an error, the outcome counts the batches that were finished.
func (p *Plan) Apply(ctx context.Context, store *kv.Store, skipped func(Step) error) (Outcome, error) {
	a := &application{Plan: p, store: store, skipped: skipped}
	err := p.eachWrite(func(in wave, key string, write plannedWrite) error { return a.add(ctx, in, key, write) })
	if err == nil {
		err = a.flush(ctx)
	}
	return a.Outcome, err
}

func (a *application) add(ctx context.Context, in wave, key string, write plannedWrite) error {
	if in != a.wave || len(a.writes) == batchWrites || a.bytes >= batchBytes {
		if err := a.flush(ctx); err != nil {
			return err
		}
	}
	if in[0] != a.wave[0] {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Until(a.mustBeKnownBefore(in).Add(settleDelay))):
		}
	}
	a.writes = append(a.writes, kv.Write{
		Key: key, Expect: write.Expect, Delete: write.Action == Delete, Value: a.owners.rewrite(write.Value), TTL: write.TTL, Replaces: write.Replaces,
	})
	a.wave, a.planned, a.bytes = in, append(a.planned, write), a.bytes+len(write.Value)
	return nil
}

// mustBeKnownBefore returns the time of the last write that has to settle before a wave's stage begins.
func (a *application) mustBeKnownBefore(in wave) time.Time {
	if in[0] == namespaceStage {
		// A controller that has seen an owner, and not yet its dependents, is trying to create them.
		return a.lastRevival
	}
	// An apiserver without the definition would tell the garbage collector that a custom owner does not exist.
	return a.lastDefinition
}

func (a *application) flush(ctx context.Context) error {
	results, err := a.store.WriteAll(ctx, a.writes)
	if err != nil {
		return err
	}
	for i, result := range results {
		if err := a.count(a.writes[i], a.planned[i], result); err != nil {
			return err
		}
	}
	a.writes, a.planned, a.bytes = nil, nil, 0
	return nil
}

func (a *application) count(write kv.Write, planned plannedWrite, result kv.Result) error {
	// Somebody else may have done just what the step would have.
	done := result.Applied || write.Delete && result.Current == nil ||
		!write.Delete && result.Current != nil && bytes.Equal(result.Current.Value, write.Value)
	switch {
	case !done:
		if a.Skipped++; result.Current != nil {
			a.owners.yieldTo(result.Current.Value, planned.Value)
		}
		return a.skipped(Step{Action: planned.Action, Key: write.Key})
	case planned.Action == Delete:
		a.Deleted++
	case planned.Action == Revert:
		a.Reverted++
	default:
		a.Revived, a.lastRevival = a.Revived+1, time.Now()
		if a.request.locate(write.Key).Resource == stored.CustomResourceDefinitions {
			a.lastDefinition = a.lastRevival
		}
	}
	return nil
}
