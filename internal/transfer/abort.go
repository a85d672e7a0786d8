package transfer

import (
	"context"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

// AbortResult describes a removed import.
type AbortResult struct {
	Prefix string `json:"aborted"`
	Kept   Kept   `json:"kept,omitzero"`
}

// Abort takes over the one unfinished import under a prefix, and removes the rows that it wrote.
func Abort(ctx context.Context, database *engine.Engine, under string, reporter progress.Reporter) (AbortResult, error) {
	all, err := database.Inspect(ctx, under)
	if err != nil {
		return AbortResult{}, err
	}
	prefix, err := soleImport(all)
	if err != nil {
		return AbortResult{}, err
	}
	target := all.Within(prefix)
	if target.Record().Alarm != 0 {
		return AbortResult{}, fmt.Errorf("a cutover of %s is running or has died, and may have closed etcd; end it first, with `spannerstore cutover --from-etcd URL --abort`", prefix)
	}
	// Rows are about to go, so the claim drops any checkpoint from which a follower could go on.
	d, err := claimDestination(ctx, target, withCutover(target.Record().Notes, 0), nil, nil)
	if err != nil {
		return AbortResult{}, err
	}
	result := AbortResult{Prefix: prefix}
	reporter.Begin("removing", -1)
	if err = d.adoptUnlisted(ctx, target); err == nil {
		err = d.synchronize(ctx, d.keys(), noEntries, reporter)
	}
	if err == nil {
		_, result.Kept, err = d.verifyAll(ctx, noEntries, progress.Silent{})
	}
	if err == nil {
		err = d.Abort(ctx)
	}
	return result, unfinished(ctx, d.Work, err, "the abort is unfinished: run it again")
}

func noEntries(func(table.Row, error) bool) {}

func soleImport(under *engine.Inspection) (string, error) {
	var prefixes []string
	overlapping := under.Unfinished()
	for _, work := range overlapping {
		if work.State == engine.Importing && strings.HasPrefix(work.Prefix, under.Prefix) {
			prefixes = append(prefixes, work.Prefix)
		}
	}
	switch {
	case len(prefixes) == 1:
		return prefixes[0], nil
	case len(prefixes) > 1:
		return "", fmt.Errorf("imports into %s are unfinished; choose one with --prefix", strings.Join(prefixes, " and "))
	case len(overlapping) > 0:
		return "", overlapping[0].Unfinished()
	default:
		return "", fmt.Errorf("no import under %s is unfinished, so there is nothing to abort", under.Prefix)
	}
}
