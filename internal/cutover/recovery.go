// Package cutover has what replicas and commands share when a running cluster moves from etcd.
//
//	apiservers ─▶ replicas ──(until the record says moved)──▶ etcd ──▶ import --follow ──▶ Spanner
//	                       └─(from then on)──────────────────────────────────────────────▶ Spanner
//
// A cutover claims the import, closes etcd with an alarm, copies etcd's last changes, and finishes the import.
// That last write to the record is the switch. package transfer has those steps. Replica is a
// replica's part in them, and Recovery undoes those of a cutover that has died or frozen.
//
// Invariants:
//   - A cutover switches only while its own alarm is raised, and only if it still owns the import.
//   - An alarm is lifted only once the record lists it as given up, which the claim that ends its cutover does.
//
// So etcd never takes a write that Spanner will lack. Clocks decide only when to give up.
package cutover

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
)

const (
	// CatchUpLimit is how long a cutover may take before it closes etcd.
	CatchUpLimit = 15 * time.Second
	// ClosedLimit is how long it may then take to switch. A leader loses its lease after ten seconds without a write.
	ClosedLimit = 3 * time.Second
)

// Running returns the record of the import that a cutover has claimed, or nil.
func Running(found *engine.Inspection) *engine.Record {
	for _, r := range found.Unfinished() {
		if r.Alarm != 0 {
			return &r
		}
	}
	return nil
}

// Recovery gives up a cutover that has stayed too long at one stage. It is not safe for concurrent use.
type Recovery struct {
	Database *engine.Engine
	Etcd     *etcdsource.Reader

	// The cutover with this alarm was first seen at this stage at since.
	alarm uint64
	stage engine.CutoverStage
	since time.Time
}

// Observe takes a new look at the records, and reports whether it has given up a cutover.
func (r *Recovery) Observe(ctx context.Context, found *engine.Inspection) (gaveUp bool, err error) {
	running := Running(found)
	if running == nil {
		return false, nil
	}
	if running.Alarm != r.alarm || running.Cutover != r.stage {
		r.alarm, r.stage, r.since = running.Alarm, running.Cutover, time.Now()
	}
	limit := CatchUpLimit
	if r.stage == engine.Closing {
		limit = ClosedLimit
	}
	if time.Since(r.since) < limit {
		return false, nil
	}
	now, err := GiveUp(ctx, r.Database, running.Prefix, running.Alarm)
	if err != nil || now.Moved().Alarm == running.Alarm {
		return false, err
	}
	return true, Reopen(ctx, r.Etcd, now)
}

// GiveUp makes sure that the cutover with an alarm will never switch, unless it has already.
// It returns a look at the prefix from after that.
func GiveUp(ctx context.Context, database *engine.Engine, prefix string, alarm uint64) (*engine.Inspection, error) {
	for {
		found, err := database.Inspect(ctx, prefix)
		if err != nil || found.Record().Alarm != alarm {
			return found, err
		}
		if err := abandon(ctx, found, found.Record().Notes); err != nil && !errors.Is(err, engine.ErrTakenOver) {
			return nil, err
		}
	}
}

// Abort is GiveUp for every cutover of a followed import that has begun, also one that is still checking or asking.
func Abort(ctx context.Context, database *engine.Engine, prefix string) error {
	for {
		found, err := database.Inspect(ctx, prefix)
		if err != nil || found.Record().Follow == nil {
			return err
		}
		notes := found.Record().Notes
		notes.AbortedAt = found.Revision
		if err := abandon(ctx, found, notes); !errors.Is(err, engine.ErrTakenOver) {
			return err
		}
	}
}

// abandon takes an import from whoever has it, and leaves it for a follower to take back.
func abandon(ctx context.Context, found *engine.Inspection, notes engine.Notes) error {
	notes.Cutover, notes.Alarm = engine.Abandoned, 0
	_, err := found.Claim(ctx, engine.Importing, notes, nil)
	return err
}

// Reopen lifts the alarms of the cutovers that have been given up.
func Reopen(ctx context.Context, etcd *etcdsource.Reader, found *engine.Inspection) error {
	givenUp := givenUpIn(found)
	if len(givenUp) == 0 {
		return nil
	}
	alarms, err := etcd.Alarms(ctx)
	for _, alarm := range alarms {
		if err == nil && slices.Contains(givenUp, alarm) {
			err = etcd.LiftAlarm(ctx, alarm)
		}
	}
	return err
}

func givenUpIn(found *engine.Inspection) (alarms []uint64) {
	for _, r := range found.Records() {
		alarms = append(alarms, r.GivenUp...)
	}
	return alarms
}

// ErrClosedByOthers is wrapped by the error for an etcd whose alarm neither a switch nor a recovery will end.
var ErrClosedByOthers = errors.New("etcd refuses writes, as it has a CORRUPT alarm that no unfinished cutover into this database has raised")

// CheckOpen refuses an etcd that is corrupt, or that has been closed for good.
func CheckOpen(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, prefix string) error {
	alarms, err := etcd.Alarms(ctx)
	if err != nil || len(alarms) == 0 {
		return err
	}
	// A cutover notes its alarm before it raises it, so the records are read second.
	found, err := database.Inspect(ctx, prefix)
	if err != nil {
		return err
	}
	known := append(givenUpIn(found), found.Moved().Alarm)
	if running := Running(found); running != nil {
		known = append(known, running.Alarm)
	}
	for _, alarm := range alarms {
		if alarm == 0 || !slices.Contains(known, alarm) {
			return ErrClosedByOthers
		}
	}
	return nil
}
