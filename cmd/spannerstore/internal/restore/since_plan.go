package restore

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A write's condition covers only its own key. This file finds what else has changed since the plan.

// emptyingDelay lets a controller end its pass over the objects of a Namespace or a definition.
// That pass goes on although the deletion is called off.
const emptyingDelay = 10 * time.Second

// ready reports whether the other objects are as a step expects.
func (a *application) ready(ctx context.Context, write Write) (bool, error) {
	if a.changed.HasAny(write.at.NamespaceAndDefinition()...) || a.changed.HasAny(write.Needs...) {
		return false, nil
	}
	if write.Action == rules.Delete && write.at.Resource.ContainsObjects() {
		err := a.findOccupants(ctx)
		return !a.occupied.Has(write.at), err
	}
	for _, owner := range write.NewOwners {
		if exists, err := a.exists(ctx, owner); !exists {
			return false, err
		}
	}
	return true, nil
}

// findOccupants marks the Namespaces and definitions in which something has been written since the plan.
// What Kubernetes made goes with its owner, unless it may contain data.
func (a *application) findOccupants(ctx context.Context) error {
	if a.searched {
		return nil
	}
	a.searched = true
	now, err := a.request.LookAgain(ctx)
	if err != nil {
		return err
	}
	for row, err := range now.Present.Rows(ctx, table.Prefix(a.request.Prefix)) {
		if err != nil {
			return err
		}
		at := a.request.locate(row.Key)
		if row.Revision <= a.madeAt || at.Resource.IsBookkeeping() {
			continue
		}
		if at.Resource == stored.Claims || !a.request.open(ctx, row.Key, row.Value).MadeByCluster() {
			a.occupied.Insert(at.NamespaceAndDefinition()...)
		}
	}
	return nil
}

// exists reports whether an owner is still there. A reference to one that is not would have a live object deleted.
func (a *application) exists(ctx context.Context, owner rules.Identity) (bool, error) {
	if exists, known := a.ownerExists[owner]; known {
		return exists, nil
	}
	now, err := a.request.LookAgain(ctx)
	if err != nil {
		return false, err
	}
	row, err := now.Present.First(ctx, table.Single(a.request.Prefix+owner.Key()))
	if err != nil || row == nil {
		return false, err
	}
	live := a.request.open(ctx, row.Key, row.Value)
	a.ownerExists[owner] = live.Meta().UID == owner.UID && !live.Terminating()
	return a.ownerExists[owner], nil
}

// findLateLosses reports what a controller that was emptying a Namespace or a definition has deleted since the plan.
func (a *application) findLateLosses(ctx context.Context) error {
	if !pause.For(ctx, time.Until(a.lastNamespaceOrDefinition.Add(emptyingDelay))) {
		return ctx.Err()
	}
	now, err := a.request.LookAgain(ctx)
	if err != nil {
		return err
	}
	rest, err := NewPlan(ctx, now, a.request)
	if err != nil {
		return err
	}
	defer rest.Close()
	return rest.Each(func(write Write) error {
		if write.Action != rules.Revive && write.Action != rules.Revert {
			return nil
		}
		return a.giveUp(write)
	})
}
