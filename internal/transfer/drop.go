package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// DropPlan is what a drop would delete. It deletes nothing that is newer.
type DropPlan struct {
	Prefix  string `json:"dropped"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`

	target *engine.Inspection
	newest revision.Revision
}

// PlanDrop reads the objects of target, which must be one whole cluster.
func PlanDrop(ctx context.Context, target *engine.Inspection) (DropPlan, error) {
	for _, work := range target.Unfinished() {
		if work.Prefix != target.Prefix || work.State != engine.Dropping && work.State != engine.Restoring {
			return DropPlan{}, work.Unfinished()
		}
	}
	if err := clusters.CheckWhole(ctx, target); err != nil {
		return DropPlan{}, err
	}
	plan := DropPlan{Prefix: target.Prefix, target: target}
	for row, err := range target.Present.All(ctx) {
		if err == nil {
			err = clusters.CheckOwn(target, &row)
		}
		if err != nil {
			return DropPlan{}, err
		}
		plan.Objects++
		plan.Bytes += int64(len(row.Key) + len(row.Value))
		plan.newest = max(plan.newest, row.Revision)
	}
	if plan.Objects == 0 && target.Record().State == engine.Dropped {
		return DropPlan{}, fmt.Errorf("there are no objects left to drop: %w", target.Record().Closed())
	}
	if plan.Objects == 0 && !target.Record().IsCluster() {
		return DropPlan{}, fmt.Errorf("there are no objects under %s; `spannerstore status` lists the clusters", plan.Prefix)
	}
	return plan, nil
}

// Drop deletes what was planned, once nothing has written there for as long as
// quiet. After a failure a new plan resumes it; until then no apiserver starts on the prefix.
func Drop(ctx context.Context, database *engine.Engine, plan DropPlan, quiet time.Duration, reporter progress.Reporter) error {
	if !plan.target.Record().TakesWrites() {
		// Its clients cannot write, so there is nothing to listen for.
		quiet = 0
	}
	if left := plan.newest.Timestamp().Add(quiet).Sub(database.Now()); left > 0 {
		reporter.Begin("listening for apiservers", -1)
		pause.For(ctx, left)
	}
	// The claim would stop a running apiserver's writes, so look before it as well as after.
	if err := plan.checkUnwritten(ctx, database); err != nil {
		return err
	}
	work, err := plan.target.Claim(ctx, engine.Dropping, engine.Notes{}, nil)
	if err != nil {
		return err
	}
	if err := plan.checkUnwritten(ctx, database); err != nil {
		return errors.Join(err, work.Withdraw(ctx))
	}
	reporter.Begin("deleting", plan.Objects)
	if err = plan.deleteRows(ctx, work, reporter); err == nil {
		err = work.Finish(ctx)
	}
	return unfinished(ctx, work, err, "the drop is unfinished: run it again to resume")
}

func (p DropPlan) checkUnwritten(ctx context.Context, database *engine.Engine) error {
	now, err := database.Inspect(ctx, p.Prefix)
	if err != nil {
		return err
	}
	for _, err := range p.planned(now.Present.All(ctx)) {
		if err != nil {
			return err
		}
	}
	return nil
}

// planned fails at a row that is newer than the plan.
func (p DropPlan) planned(rows entries) entries {
	return func(yield func(table.Row, error) bool) {
		for row, err := range rows {
			if err == nil && row.Revision > p.newest {
				err = fmt.Errorf("%s is being served: %q has just been written; stop its apiservers first", p.Prefix, row.Key)
			}
			if !yield(row, err) {
				return
			}
		}
	}
}

func (p DropPlan) deleteRows(ctx context.Context, work *engine.Work, reporter progress.Reporter) error {
	now, err := present(ctx, work)
	if err != nil {
		return err
	}
	batch := work.NewBatch()
	for row, err := range p.planned(now.All(ctx)) {
		if err == nil {
			err = batch.Add(ctx, table.Write{Key: row.Key, Expect: row.Revision, Delete: true, Replaces: len(row.Value)}, func(table.Result) error {
				reporter.Advance(1)
				return nil
			})
		}
		if err != nil {
			return err
		}
	}
	return batch.Flush(ctx)
}
