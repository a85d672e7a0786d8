package restore

import (
	"bytes"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

// settleDelay lets apiservers and controllers learn of a write.
const settleDelay = 2 * time.Second

// Outcome counts what a restore did.
type Outcome struct {
	Revived  int `json:"revived"`
	Reverted int `json:"reverted"`
	Deleted  int `json:"deleted"`
	// Skipped counts what the plan skipped, and also the Overtaken steps, whose objects changed after it.
	Skipped   int `json:"skipped"`
	Overtaken int `json:"overtaken"`
}

// application is one run of Apply.
type application struct {
	*Plan
	Outcome
	batch     *engine.Batch
	overtaken func(Step) error

	// wave is that of the writes in the batch.
	wave wave
	// These are when an object was last revived, and when a Namespace or a definition was last written.
	lastRevival, lastNamespaceOrDefinition time.Time
	// calledOff means that a step has called off the deletion of a Namespace or a definition.
	calledOff bool
	// changed has the objects that are not as the plan expected. The steps that need them wait for another run.
	changed sets.Set[stored.Location]
	// occupied has the Namespaces and definitions that pruning would not leave empty. searched means that findOccupants has run.
	occupied sets.Set[stored.Location]
	searched bool
	// ownerExists says of each new owner that has been looked up whether it still exists.
	ownerExists map[rules.Identity]bool
}

// Apply makes the plan's writes, and reports each step whose object, or one that it
// needs, has changed since the plan. After an error, the outcome counts the batches that were finished.
func (p *Plan) Apply(ctx context.Context, batch *engine.Batch, overtaken func(Step) error) (Outcome, error) {
	a := &application{
		Plan: p, batch: batch, overtaken: overtaken,
		changed: sets.New[stored.Location](), occupied: sets.New[stored.Location](), ownerExists: map[rules.Identity]bool{},
	}
	a.Skipped = p.Counts[rules.Leave]
	err := p.Each(func(write Write) error { return a.add(ctx, write) })
	if err == nil {
		err = a.flush(ctx)
	}
	if err == nil && a.calledOff && a.Overtaken == 0 {
		err = a.findLateLosses(ctx)
	}
	return a.Outcome, err
}

func (a *application) add(ctx context.Context, write Write) error {
	if write.Action == rules.Leave {
		return nil
	}
	if err := a.begin(ctx, write.wave); err != nil {
		return err
	}
	ready, err := a.ready(ctx, write)
	if err != nil {
		return err
	}
	if !ready {
		return a.giveUp(write)
	}
	if write.Action == rules.Revert && write.at.Resource.ContainsObjects() {
		a.calledOff = a.calledOff || a.request.open(ctx, write.Key, write.Before).Terminating()
	}
	return a.send(ctx, write)
}

func (a *application) send(ctx context.Context, write Write) error {
	conditional := table.Write{
		Key: write.Key, Expect: write.Expect, Delete: write.Action == rules.Delete, Value: write.After, TTL: write.TTL, Replaces: len(write.Before),
	}
	return a.batch.Add(ctx, conditional, func(result table.Result) error { return a.count(ctx, write, result) })
}

// flush also makes the writes that refill queues during the first flush.
func (a *application) flush(ctx context.Context) error {
	if err := a.batch.Flush(ctx); err != nil {
		return err
	}
	return a.batch.Flush(ctx)
}

// begin waits until a wave may be written.
func (a *application) begin(ctx context.Context, in wave) error {
	if in == a.wave {
		return nil
	}
	if err := a.flush(ctx); err != nil {
		return err
	}
	// Until an apiserver knows of a Namespace or a definition, it refuses what controllers
	// create there, or tells the garbage collector that a custom owner does not exist.
	mustBeKnown := a.lastNamespaceOrDefinition
	if in[0] == namespaceStage {
		// A controller that has seen an owner, and not yet its dependents, is trying to create them.
		mustBeKnown = a.lastRevival
	}
	a.wave = in
	if !pause.For(ctx, time.Until(mustBeKnown.Add(settleDelay))) {
		return ctx.Err()
	}
	return nil
}

func (a *application) count(ctx context.Context, write Write, result table.Result) error {
	// Somebody else may have done just what the step would have.
	done := result.Applied || write.Action == rules.Delete && result.Current == nil ||
		write.Action != rules.Delete && result.Current != nil && bytes.Equal(result.Current.Value, write.After)
	switch {
	case !done && write.Expect == 0 && result.Current != nil:
		return a.refill(ctx, write, result.Current)
	case !done:
		return a.giveUp(write)
	case write.Action == rules.Delete:
		a.Deleted++
	case write.Action == rules.Revert:
		a.Reverted++
	default:
		a.Revived++
		a.lastRevival = time.Now()
	}
	if write.Action != rules.Delete && write.at.Resource.ContainsObjects() {
		a.lastNamespaceOrDefinition = time.Now()
	}
	return nil
}

// refill handles a revival whose key has been taken. If Kubernetes made that object, it gets the old contents.
// It cannot wait for another run, as the Pods of the next waves would be made from a blank ServiceAccount.
func (a *application) refill(ctx context.Context, write Write, current *table.Row) error {
	refilled := rules.Refilled(write.at.Resource, a.request.open(ctx, write.Key, write.After), a.request.open(ctx, write.Key, current.Value))
	if refilled == nil {
		return a.giveUp(write)
	}
	value, err := a.request.Keyring.Seal(ctx, write.at.Resource, write.Key, refilled)
	if err != nil {
		return err
	}
	// Its dependents expect its old UID.
	a.changed.Insert(write.at)
	write.Before, write.After, write.Expect = current.Value, value, current.Revision
	return a.send(ctx, write)
}

func (a *application) giveUp(write Write) error {
	a.changed.Insert(write.at)
	if write.Action == rules.Delete {
		a.occupied.Insert(write.at.NamespaceAndDefinition()...)
	}
	a.Skipped++
	a.Overtaken++
	return a.overtaken(Step{Action: write.Action, Key: write.Key})
}
