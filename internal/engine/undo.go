package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var errAnotherLife = errors.New("the cluster has been dropped, imported or used again since the plan was made")

// BeginRestore returns the revision before a restore's first write, and the batch to write with.
// That writes only while the cluster is open, and in the life in which it was inspected.
func (i *Inspection) BeginRestore(ctx context.Context) (before revision.Revision, batch *Batch, err error) {
	if err := i.engine.prepareToWrite(ctx); err != nil {
		return 0, nil, err
	}
	now, err := i.engine.ReadRevisions(ctx)
	return now.Revision, &Batch{cluster: i.guardedBy(i.sameLife), restore: now.Revision}, err
}

func (i *Inspection) sameLife(above records) error {
	for _, r := range above {
		if r.floor() > i.Revision {
			return errAnotherLife
		}
	}
	return above.refusal(Record.Closed)
}

// BeforeDrop returns the dropped prefix's keys at a revision before the drop, or
// with zero at the last one. The caller closes the state.
func (i *Inspection) BeforeDrop(ctx context.Context, at revision.Revision) (*history.State, revision.Revision, error) {
	r := i.Record()
	switch {
	case !r.Undoable() || r.DroppedAt != 0 && r.DroppedAt <= i.Earliest():
		return nil, 0, fmt.Errorf("the drop of %s cannot be undone, as an import has used the prefix since; `spannerstore import` brings back an export", r.Prefix)
	case at == 0 && r.DroppedAt == 0:
		return nil, 0, fmt.Errorf("%s was emptied by its manager or dropped by an earlier release, so give --at with a time before that; "+
			"`spannerstore history %s` shows when it was", r.Prefix, r.flag())
	case at == 0:
		at = r.DroppedAt - 1
	}
	recordKey := table.RecordPrefix + r.Prefix
	withRecords := history.Until(i.engine.store, i.heads, table.Range{Start: table.RecordPrefix}, i.Earliest())
	withRecords.OnProgress = i.OnProgress
	state, err := withRecords.StateAt(ctx, at, func(key string) bool { return key == recordKey || r.keys().Contains(key) })
	if err != nil {
		return nil, 0, err
	}
	then, err := state.Get(ctx, recordKey)
	if err == nil && then != nil && decodeRecord(then.Row).Closed() != nil {
		err = fmt.Errorf("the drop of %s had begun by that time; give an earlier one, or leave out --at for the moment before the drop", r.Prefix)
	}
	if err != nil {
		state.Close()
		return nil, 0, err
	}
	return state, at, nil
}
