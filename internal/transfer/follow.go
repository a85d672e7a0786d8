package transfer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	retryInterval = time.Second
	// standByInterval paces the looks at a cutover that another command runs.
	standByInterval = 100 * time.Millisecond
)

// ErrMoved ends Follow once a cutover has switched. It wraps engine.ErrTakenOver.
var ErrMoved = fmt.Errorf("%w the import, and the cluster has moved", engine.ErrTakenOver)

// Lag is how far the database is behind the source.
type Lag struct {
	// Revision is the source's last one that the database has.
	Revision int64
	// Revisions is how many more the source had at the last look.
	Revisions int64
	// Time is how long ago the source was last known to have nothing more.
	Time time.Duration
}

// FollowObserver hears how Follow fares, from Follow's own goroutine.
type FollowObserver interface {
	// Mirrored is called several times a second while a verified copy is being kept current.
	Mirrored(Lag)
	// Retrying reports a failure that Follow will try to get past.
	Retrying(error)
	// StandingBy reports that a cutover has taken the import over. Follow goes on if that is given up.
	StandingBy()
}

// Follow copies and verifies a running etcd as Import does, and then mirrors its changes until ctx ends
// or another command takes over. It never returns nil: Cutover or Import finishes the import, and Follow resumes it.
func Follow(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, options ImportOptions, observer FollowObserver) error {
	if err := etcd.CheckFollowable(ctx); err != nil {
		return err
	}
	job, err := newImportJob(ctx, database, etcd.Latest(), options)
	if err != nil {
		return err
	}
	d, err := job.startFollowing(ctx)
	if err != nil {
		return err
	}
	m := &mirror{importJob: job, d: d, observer: observer}
	for err = m.run(ctx, never); ctx.Err() == nil; {
		// A successor's writes can cause any error.
		switch _, superseded := present(ctx, m.d.Work); {
		case errors.Is(superseded, engine.ErrTakenOver):
			if err := m.standBy(ctx); err != nil {
				return err
			}
		case errors.As(err, &refusalError{}):
			return m.d.unfinished(ctx, err)
		default:
			observer.Retrying(err)
			pause.For(ctx, retryInterval)
		}
		if err = m.d.reopen(ctx); err == nil {
			err = m.run(ctx, never)
		}
	}
	return ctx.Err()
}

func (j *importJob) startFollowing(ctx context.Context) (*destination, error) {
	now, err := j.etcd.Now(ctx)
	if err != nil {
		return nil, err
	}
	followed, err := j.followed(ctx, now)
	if err != nil {
		return nil, err
	}
	if followed != nil && !j.Restart {
		return j.resumeFollowing(ctx, followed)
	}
	contents, _, err := j.survey(ctx, j.etcd, func(table.Row) {})
	if err != nil {
		return nil, err
	}
	return j.claim(ctx, j.etcd, contents, &checkpoint{Cluster: j.etcd.Cluster()})
}

// resumeFollowing goes on from as far as a follower that is still running has come.
func (j *importJob) resumeFollowing(ctx context.Context, followed *checkpoint) (*destination, error) {
	now, err := j.database.Inspect(ctx, j.target.Prefix)
	if err != nil {
		return nil, err
	}
	found := j.target.Record()
	if newer := now.Record(); newer.Owner == found.Owner {
		followed = checkpointOf(newer)
	}
	return claimDestination(ctx, j.target, withCutover(found.Notes, 0), followed, nil)
}

// standBy follows a takeover. It waits for a cutover, gives that up if it stops, and takes the import
// back once it has been given up. After a switch or any other takeover, it returns engine.ErrTakenOver.
func (m *mirror) standBy(ctx context.Context) error {
	recovery := cutover.Recovery{Database: m.database, Etcd: m.etcd}
	for told := false; ; pause.For(ctx, standByInterval) {
		found, err := m.database.Inspect(ctx, m.target.Prefix)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil:
		case cutover.Running(found) != nil:
			if !told {
				m.observer.StandingBy()
			}
			told = true
			_, err = recovery.Observe(ctx, found)
		case found.Moved().Alarm != 0:
			return ErrMoved
		case found.Record().Cutover == engine.Abandoned:
			if err = m.takeBack(ctx, found); err == nil || errors.As(err, &refusalError{}) {
				return err
			}
		default:
			if _, err = present(ctx, m.d.Work); errors.Is(err, engine.ErrTakenOver) {
				return err
			}
		}
		// A claim that was lost to another command needs only the next look.
		if err != nil && !errors.Is(err, engine.ErrTakenOver) {
			m.observer.Retrying(err)
			pause.For(ctx, retryInterval)
		}
	}
}

func (m *mirror) takeBack(ctx context.Context, found *engine.Inspection) error {
	now, err := m.etcd.Now(ctx)
	if err != nil {
		return err
	}
	// While this command was frozen, another may have replaced the import.
	m.target, m.Restart = found, false
	followed, err := m.followed(ctx, now)
	if err != nil {
		return err
	}
	if followed == nil {
		return anotherSource("another import has replaced this one")
	}
	if err := cutover.Reopen(ctx, m.etcd, found); err != nil {
		return err
	}
	d, err := m.resumeFollowing(ctx, followed)
	if d == nil {
		return err
	}
	// The claim has been made, and Follow repeats the rest.
	m.d = d
	return nil
}

// lagMeter turns revisions into time, by how long one of the source's takes to arrive.
type lagMeter struct {
	// current is when the source was last known to have nothing that has not arrived.
	current time.Time
	// awaited was the source's revision at awaitedAt.
	awaited   int64
	awaitedAt time.Time
}

func (l *lagMeter) measure(applied, source int64, now time.Time) Lag {
	if applied >= l.awaited {
		if l.awaited != 0 {
			l.current = l.awaitedAt
		}
		l.awaited, l.awaitedAt = source, now
	}
	if applied >= source {
		l.current = now
	}
	return Lag{Revision: applied, Revisions: max(source-applied, 0), Time: now.Sub(l.current)}
}
