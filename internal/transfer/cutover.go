package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// closeAtLag is how short a round of catching up must have been, for the next to be made with etcd closed.
	closeAtLag = 300 * time.Millisecond
	// settleTimeout bounds the steps that follow a cutover even if it has been interrupted.
	settleTimeout = 30 * time.Second
	// watchAttempts allows for compactions between a checkpoint and the start of a watch from it.
	watchAttempts = 5
)

// CutoverResult describes a cluster that has moved.
type CutoverResult struct {
	Prefix string `json:"prefix"`
	// SourceRevision is etcd's last, and Revision the first in the database.
	SourceRevision int64             `json:"sourceRevision,string"`
	Revision       revision.Revision `json:"revision,string"`
	// Already means that another command had made the switch.
	Already bool `json:"already"`
	// PauseSeconds is the time from closing etcd to the switch, if this command made it.
	PauseSeconds float64 `json:"pauseSeconds,omitzero"`
}

// Cutover finishes the import that follows etcd: it checks, asks through options.Confirm, closes etcd to writes,
// copies its last changes, and switches. If it fails, the cluster stays in etcd, which is open again.
// Each check that has passed goes to report. Package cutover describes the protocol.
func Cutover(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, options ImportOptions, report func(check, finding string)) (CutoverResult, error) {
	if err := etcd.CheckClosable(); err != nil {
		return CutoverResult{}, fmt.Errorf("%w; %s", err, theOtherWay)
	}
	options, err := withFollowedPrefix(ctx, database, etcd, options)
	if err != nil {
		return CutoverResult{}, err
	}
	job, err := aim(ctx, database, etcd.Latest(), options)
	if err != nil {
		return CutoverResult{}, err
	}
	job.earlierAbort = job.target.Record().AbortedAt
	if err := job.awaitOtherCutover(ctx); err != nil {
		return CutoverResult{}, err
	}
	if job.hasMoved() {
		return job.describeSwitch(ctx, job.target)
	}
	checks := &cutoverChecks{importJob: job, passed: report}
	err = checks.run(ctx)
	if err == nil {
		err = options.Confirm(fmt.Sprintf("Close this etcd to writes, and serve %s from %s?", job.target.Prefix, database.Database()))
	}
	if err == nil {
		// The answer may have taken a long time.
		err = checks.runAgain(ctx)
	}
	if err != nil {
		return job.unlessSwitched(ctx, err)
	}
	return job.attemptSwitch(ctx)
}

// withFollowedPrefix chooses the import that follows etcd under the keys' own names, if the options name none.
func withFollowedPrefix(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, options ImportOptions) (ImportOptions, error) {
	if options.Destination() != "/" {
		return options, nil
	}
	all, err := database.Inspect(ctx, "/")
	if err != nil {
		return options, err
	}
	following := slices.DeleteFunc(all.Unfinished(), func(r engine.Record) bool { return r.From != r.Prefix || checkpointOf(r).Cluster != etcd.Cluster() })
	if len(following) == 1 {
		options.Prefix = following[0].Prefix
	}
	return options, nil
}

// awaitOtherCutover returns once no cutover is running, and etcd has no alarm of one that was given up.
func (j *importJob) awaitOtherCutover(ctx context.Context) (err error) {
	recovery := cutover.Recovery{Database: j.database, Etcd: j.etcd}
	if cutover.Running(j.target) != nil {
		j.Progress.Begin("waiting for another cutover", -1)
	}
	for err == nil && cutover.Running(j.target) != nil {
		pause.For(ctx, standByInterval)
		if _, err = recovery.Observe(ctx, j.target); err == nil {
			err = j.lookAgain(ctx)
		}
	}
	if err != nil {
		return err
	}
	return cutover.Reopen(ctx, j.etcd, j.target)
}

func (j *importJob) lookAgain(ctx context.Context) error {
	now, err := j.database.Inspect(ctx, j.target.Prefix)
	if err == nil {
		j.target = now
	}
	return err
}

// hasMoved is false once the copy has been dropped, which may be a record within the import's.
func (j *importJob) hasMoved() bool {
	closed := slices.ContainsFunc(j.target.Records(), func(r engine.Record) bool { return r.Closed() != nil })
	return !closed && j.target.Record().Moved.Alarm != 0
}

// unlessSwitched returns err, unless its cause is that another cutover has been quicker.
func (j *importJob) unlessSwitched(ctx context.Context, err error) (CutoverResult, error) {
	if j.lookAgain(ctx) == nil && j.awaitOtherCutover(ctx) == nil && j.hasMoved() {
		return j.describeSwitch(ctx, j.target)
	}
	return CutoverResult{}, err
}

// describeSwitch fails unless etcd is as the cutover that has switched left it.
func (j *importJob) describeSwitch(ctx context.Context, found *engine.Inspection) (CutoverResult, error) {
	record := found.Record()
	if record.Moved.Cluster != j.etcd.Cluster() {
		return CutoverResult{}, fmt.Errorf("the cluster under %s has moved here from another etcd; check --database and --from-etcd", record.Prefix)
	}
	if err := j.checkStillClosed(ctx, record.Moved); err != nil {
		return CutoverResult{}, fmt.Errorf("the cluster under %s has moved, and is served from the database, but %w", record.Prefix, err)
	}
	return CutoverResult{Prefix: record.Prefix, SourceRevision: record.Moved.Revision, Revision: record.Began, Already: true}, nil
}

var errLifted = errors.New("etcd takes writes, as something has lifted the cutover's alarm")

func (j *importJob) checkStillClosed(ctx context.Context, moved engine.Moved) error {
	alarms, err := j.etcd.Alarms(ctx)
	if err != nil {
		return err
	}
	now, err := j.etcd.Now(ctx)
	switch {
	case err != nil:
		return err
	case now.Revision() != moved.Revision:
		return fmt.Errorf("%w: its revision is %d, and the copy ends at %d", errLifted, now.Revision(), moved.Revision)
	case !slices.Contains(alarms, moved.Alarm):
		return errLifted
	default:
		return nil
	}
}

// attemptSwitch leaves the cluster either moved, or in an etcd that is open, as far as it can reach both stores.
func (j *importJob) attemptSwitch(ctx context.Context) (CutoverResult, error) {
	attempt := &switchAttempt{mirror: mirror{importJob: j}, alarm: 1 + rand.Uint64N(math.MaxUint64)}
	failure := attempt.run(ctx)

	// Only the record can tell how a failed write ended, and giving up stops one that is still on its way.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTimeout)
	defer cancel()
	now, err := cutover.GiveUp(ctx, j.database, j.target.Prefix, attempt.alarm)
	if err != nil {
		return CutoverResult{}, fmt.Errorf("it is not known whether the cluster has moved, and etcd may be closed; "+
			"the replicas settle that once Spanner answers, and so does this command if you run it again: %w", errors.Join(failure, err))
	}
	if record := now.Record(); record.Moved.Alarm == attempt.alarm {
		// An etcd that does not answer now has had no chance to be written.
		if _, err := j.describeSwitch(ctx, now); errors.Is(err, errLifted) {
			return CutoverResult{}, err
		}
		paused := record.Began.Timestamp().Sub(attempt.closedAt)
		return CutoverResult{Prefix: record.Prefix, SourceRevision: record.Moved.Revision, Revision: record.Began, PauseSeconds: paused.Seconds()}, nil
	}
	failure = cmp.Or(failure, engine.ErrTakenOver)
	if err := cutover.Reopen(ctx, j.etcd, now); err != nil {
		return CutoverResult{}, fmt.Errorf("the cutover was given up, and etcd may still be closed; "+
			"the replicas open it once it answers, and so does `spannerstore cutover --abort`: %w", errors.Join(failure, err))
	}
	if j.isAborted(now) {
		return CutoverResult{}, errAborted
	}
	return j.unlessSwitched(ctx, fmt.Errorf("the cutover was given up, and the cluster stays in etcd; run the command again: %w", failure))
}

var errAborted = errors.New("`spannerstore cutover --abort` has stopped this cutover, and the cluster stays in etcd")

// isAborted reports whether an abort has come since the cutover began.
func (j *importJob) isAborted(found *engine.Inspection) bool {
	return found.Record().AbortedAt > j.earlierAbort
}

// withCutover returns the notes for a claim by the cutover with an alarm, or with zero by any other command.
func withCutover(notes engine.Notes, alarm uint64) engine.Notes {
	notes.Cutover, notes.Alarm = "", alarm
	if alarm != 0 {
		notes.Cutover = engine.CatchingUp
	}
	return notes
}

// switchAttempt is the steps of a cutover that write.
type switchAttempt struct {
	mirror
	alarm uint64
	// closedAt is a time on Spanner's clock just before the alarm was raised.
	closedAt revision.Timestamp
}

func (a *switchAttempt) run(ctx context.Context) error {
	changes, followed, err := a.watchFromCheckpoint(ctx)
	if err != nil {
		return err
	}
	defer changes.Close()
	err = within(ctx, cutover.CatchUpLimit, "catching up with etcd", func(ctx context.Context) (err error) {
		if a.d, err = claimDestination(ctx, a.target, withCutover(a.target.Record().Notes, a.alarm), followed, nil); err != nil {
			return err
		}
		for {
			started := time.Now()
			if _, err := a.reachPresent(ctx, changes); err != nil || time.Since(started) < closeAtLag {
				return err
			}
		}
	})
	if err != nil {
		return err
	}
	return within(ctx, cutover.ClosedLimit, "the switch", func(ctx context.Context) error { return a.closeAndSwitch(ctx, changes) })
}

// within ends a step when others would give it up, so that a process which was frozen sends nothing more.
func within(ctx context.Context, limit time.Duration, name string, step func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := step(limited)
	if err != nil && ctx.Err() == nil && limited.Err() != nil {
		return fmt.Errorf("%s took over %s: %w", name, limit, err)
	}
	return err
}

// reachPresent mirrors up to etcd's present, which it returns.
func (a *switchAttempt) reachPresent(ctx context.Context, changes *etcdsource.Changes) (*etcdsource.Reader, error) {
	now, err := a.etcd.Now(ctx)
	if err != nil {
		return nil, err
	}
	return now, a.catchUp(ctx, changes, now.Revision())
}

// closeAndSwitch has all that clients wait for. Nothing in it takes a time that follows the cluster's size.
func (a *switchAttempt) closeAndSwitch(ctx context.Context, changes *etcdsource.Changes) error {
	a.d.ledger.keepsPages = true
	a.d.notes.Cutover = engine.Closing
	if err := a.d.save(ctx); err != nil {
		return err
	}
	a.closedAt = a.database.Now()
	if err := a.etcd.RaiseAlarm(ctx, a.alarm); err != nil {
		return err
	}
	last, err := a.reachPresent(ctx, changes)
	if err != nil {
		return err
	}
	moved := engine.Moved{Cluster: last.Cluster(), Revision: last.Revision(), Alarm: a.alarm}
	if err := cmp.Or(a.checkNothingLeftOut(ctx), a.checkStillClosed(ctx, moved)); err != nil {
		return err
	}
	return a.d.FinishMove(ctx, moved, a.affected...)
}

// AbortCutover keeps every cutover that has begun from switching, and opens etcd again.
// It reports whether one had come past its question, as nothing shows those that have not.
func AbortCutover(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, options ImportOptions) (wasRunning bool, err error) {
	if err := etcd.CheckClosable(); err != nil {
		return false, err
	}
	alarms, err := etcd.Alarms(ctx)
	if err != nil {
		return false, err
	}
	wasRunning = len(alarms) > 0
	found, err := database.Inspect(ctx, options.Destination())
	if err != nil {
		return false, err
	}
	for _, record := range found.Unfinished() {
		// No cutover gets past its first check while the copy is being made, so that is left alone.
		if followed := checkpointOf(record); followed.Cluster != etcd.Cluster() || followed.Revision == 0 && record.Alarm == 0 {
			continue
		}
		wasRunning = wasRunning || record.Alarm != 0
		if err := cutover.Abort(ctx, database, record.Prefix); err != nil {
			return false, err
		}
	}
	if found, err = database.Inspect(ctx, found.Prefix); err != nil {
		return false, err
	}
	if err := cutover.Reopen(ctx, etcd, found); err != nil {
		return false, err
	}
	for _, record := range found.Records() {
		if record.Moved.IsFrom(etcd.Cluster()) && record.Closed() == nil {
			return false, fmt.Errorf("the switch has been made, so %s is served from the database, and etcd lacks its writes since; "+
				"to go back, export the cluster and restore that into etcd", record.Prefix)
		}
	}
	return wasRunning, cutover.CheckOpen(ctx, database, etcd, found.Prefix)
}
