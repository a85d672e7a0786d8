package transfer

import (
	"context"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// UndoPlan is what the undoing of a drop would bring back. That is an import from the
// cluster's own past: it takes every key, and no client is served until it has been verified.
type UndoPlan struct {
	// At is the revision that the keys are taken from.
	At revision.Revision
	// Objects counts the keys that return, and Expired those whose TTL has run out since.
	Objects, Expired int64

	target *engine.Inspection
	then   *history.State
}

// PlanUndo visits the keys that target had at a revision, or with zero just before its drop. The caller closes the plan.
func PlanUndo(ctx context.Context, target *engine.Inspection, at revision.Revision, visit func(key string) error) (*UndoPlan, error) {
	switch r := target.Record(); {
	case r.State == engine.Dropping && r.DroppedAt == 0:
		return nil, r.Closed()
	case r.State == engine.Dropping && at != 0:
		return nil, fmt.Errorf("%w, without --at", r.Closed())
	}
	then, at, err := target.BeforeDrop(ctx, at)
	if err != nil {
		return nil, err
	}
	plan := &UndoPlan{At: at, target: target, then: then}
	if err := plan.survey(ctx, visit); err != nil {
		plan.Close()
		return nil, err
	}
	return plan, nil
}

func (p *UndoPlan) survey(ctx context.Context, visit func(key string) error) error {
	for row, err := range p.then.Rows(ctx, table.Prefix(p.target.Prefix)) {
		switch {
		case err != nil:
			return err
		case row.Unknown:
			return fmt.Errorf("%q was changed with SQL after that time, so its value is no longer known; import an export instead", row.Key)
		case p.hasExpired(row):
			p.Expired++
			continue
		}
		p.Objects++
		if err := visit(row.Key); err != nil {
			return err
		}
	}
	if p.Objects == 0 && p.At != p.target.Record().DroppedAt-1 {
		return fmt.Errorf("%s had no keys at that time; check --at", p.target.Prefix)
	}
	return nil
}

// hasExpired judges by the time of the plan, so that every pass finds the same keys.
func (p *UndoPlan) hasExpired(row history.Row) bool {
	return row.Expires != 0 && row.Expires <= p.target.ReadAt
}

func (p *UndoPlan) entries(ctx context.Context) entries {
	return func(yield func(table.Row, error) bool) {
		for row, err := range p.then.Rows(ctx, table.Prefix(p.target.Prefix)) {
			if p.hasExpired(row) {
				continue
			}
			entry := table.Row{Key: row.Key, Value: row.Value}
			if row.Expires != 0 {
				entry.TTL = max(row.Expires.Sub(p.target.ReadAt), time.Second)
			}
			if !yield(entry, err) {
				return
			}
		}
	}
}

// Apply writes the keys back, and opens the cluster. After a failure a new plan resumes it.
func (p *UndoPlan) Apply(ctx context.Context, reporter progress.Reporter) error {
	work, err := p.target.Claim(ctx, engine.Restoring, engine.Notes{}, nil)
	if err != nil {
		return err
	}
	d := &destination{Work: work}
	if err = d.open(ctx); err == nil {
		_, _, err = d.copy(ctx, p.entries(ctx), p.Objects, reporter)
	}
	if err == nil {
		err = work.Finish(ctx)
	}
	return unfinished(ctx, work, err, "the undoing of the drop is unfinished, and no client is served: run it again")
}

// Close frees the plan's temporary file.
func (p *UndoPlan) Close() { p.then.Close() }
