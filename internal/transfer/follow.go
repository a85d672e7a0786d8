package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// mirrorInterval lets changes gather, so that they share commits.
	mirrorInterval = 250 * time.Millisecond
	retryInterval  = time.Second
	// mirrorReads bounds the old values that are in memory at once.
	mirrorReads = 100
)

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
}

// Follow copies and verifies a running etcd as Import does, and then mirrors its
// changes until ctx ends or another command takes over. It never returns nil: the
// import stays unfinished, for Import to finish or for Follow to resume.
func Follow(ctx context.Context, database *engine.Engine, etcd *etcdsource.Reader, options ImportOptions, observer FollowObserver) error {
	if err := etcd.CheckFollowable(ctx); err != nil {
		return err
	}
	job, err := newImportJob(ctx, database, etcd, options)
	if err != nil {
		return err
	}
	d, err := job.startFollowing(ctx)
	for errors.Is(err, etcdsource.ErrCompacted) {
		observer.Retrying(err)
		d, err = job.startFollowing(ctx)
	}
	if err != nil {
		return err
	}
	m := &mirror{importJob: job, d: d, observer: observer}
	for err = m.run(ctx, never); ctx.Err() == nil; err = m.runAgain(ctx) {
		if errors.Is(err, engine.ErrTakenOver) || errors.As(err, &refusalError{}) {
			return d.unfinished(ctx, err)
		}
		observer.Retrying(err)
		pause.For(ctx, retryInterval)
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
	contents, _, err := j.survey(ctx, now)
	if err != nil {
		return nil, err
	}
	return j.claim(ctx, now, contents, &checkpoint{Cluster: j.etcd.Cluster()})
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
	return claimDestination(ctx, j.target, found.Notes, followed, nil)
}

// never is a revision that no source reaches.
const never = 1<<63 - 1

// mirror applies a source's changes to a destination.
type mirror struct {
	*importJob
	d *destination
	// observer may be nil.
	observer FollowObserver
}

func (m *mirror) runAgain(ctx context.Context) error {
	if err := m.d.reopen(ctx); err != nil {
		return err
	}
	return m.run(ctx, never)
}

// run mirrors up to a revision or beyond. It copies first if there is no verified
// copy, or if the source can no longer give the changes since.
func (m *mirror) run(ctx context.Context, until int64) error {
	for {
		err := m.runOnce(ctx, until)
		if !errors.Is(err, etcdsource.ErrCompacted) && !errors.Is(err, errCopyAgain) {
			return err
		}
		if m.observer != nil {
			m.observer.Retrying(err)
		}
		m.d.follow.Revision = 0
		if err := m.d.reopen(ctx); err != nil {
			return err
		}
	}
}

func (m *mirror) runOnce(ctx context.Context, until int64) error {
	now, err := m.etcd.Now(ctx)
	if err != nil {
		return err
	}
	// A restart's first copy replaces another source's.
	if replacing := m.Restart && m.d.follow.VerifiedAt == 0; !replacing {
		err = m.checkSource(ctx, now, m.d.follow)
	}
	if err == nil && m.d.follow.Revision == 0 {
		err = m.copyAll(ctx, now)
	}
	if err == nil && m.d.follow.Revision < until {
		err = m.applyChanges(ctx, until)
	}
	return err
}

func (m *mirror) copyAll(ctx context.Context, now *etcdsource.Reader) error {
	objects, err := now.Count(ctx, table.Prefix(m.keys.from))
	if err != nil {
		return err
	}
	if objects == 0 {
		return refusalError{fmt.Errorf("the source no longer has any keys under %s, so the copy was left as it is; check --from-etcd", m.keys.from)}
	}
	next := *m.d.follow
	next.Witness, next.Revision, next.VerifiedAt = nil, now.Revision(), now.Revision()
	noted := func(yield func(table.Row, error) bool) {
		for entry, err := range m.keys.entries(ctx, now) {
			if err == nil {
				next.note(m.keys.original(entry.Key), &entry)
			}
			if !yield(entry, err) {
				return
			}
		}
	}
	if next.Verified, next.Kept, err = m.d.copy(ctx, noted, objects, m.Progress); err != nil {
		return err
	}
	m.d.follow = &next
	return m.d.save(ctx)
}

func (m *mirror) applyChanges(ctx context.Context, until int64) error {
	var gathered []*mvccpb.Event
	size, applied := 0, time.Time{}
	lag := lagMeter{current: time.Now()}
	return m.etcd.Watch(ctx, m.keys.from, m.d.follow.Revision, func(events []*mvccpb.Event, upTo int64) (bool, error) {
		for _, event := range events {
			gathered, size = append(gathered, event), size+len(event.Kv.Value)
		}
		if upTo < until && len(gathered) < engine.BatchWrites && size < engine.BatchBytes && time.Since(applied) < mirrorInterval {
			return false, nil
		}
		if err := m.apply(ctx, gathered, upTo); err != nil {
			return false, err
		}
		gathered, size, applied = nil, 0, time.Now()
		if m.observer != nil {
			now, err := m.etcd.Now(ctx)
			if err != nil {
				return false, err
			}
			m.observer.Mirrored(lag.measure(upTo, now.Revision(), applied))
		}
		return upTo >= until, nil
	})
}

// apply writes the last of each key's events, and then moves the checkpoint.
func (m *mirror) apply(ctx context.Context, events []*mvccpb.Event, upTo int64) error {
	next := *m.d.follow
	latest, ttls := map[string]*table.Row{}, etcdsource.LeaseTimes{}
	for _, event := range events {
		key := string(event.Kv.Key)
		var admitted *table.Row
		if event.Type == mvccpb.PUT {
			entry, err := m.etcd.RowOfEvent(ctx, event.Kv, ttls)
			if err != nil {
				return err
			}
			admitted = &entry
		}
		latest[key] = admitted
		next.note(key, admitted)
	}
	for keys := range slices.Chunk(slices.Sorted(maps.Keys(latest)), mirrorReads) {
		if err := m.stage(ctx, keys, latest); err != nil {
			return err
		}
	}
	if err := m.d.batch.Flush(ctx); err != nil {
		return err
	}
	if next.Revision == upTo {
		// With nothing to write, only a look shows that another command has taken over.
		_, err := present(ctx, m.d.Work)
		return err
	}
	next.Revision = upTo
	m.d.follow = &next
	return m.d.save(ctx)
}

func (m *mirror) stage(ctx context.Context, keys []string, latest map[string]*table.Row) error {
	var stored []string
	for _, key := range keys {
		stored = append(stored, m.keys.rename(key))
	}
	rows, err := m.d.GetAll(ctx, stored)
	if err != nil {
		return err
	}
	for _, key := range keys {
		entry := latest[key]
		if entry != nil {
			if *entry, err = m.keys.admit(*entry); err != nil {
				// It may be gone by now, which a new copy will show.
				return fmt.Errorf("%w: %s", errCopyAgain, err.Error())
			}
		}
		var row *table.Row
		if len(rows) > 0 && rows[0].Key == m.keys.rename(key) {
			row, rows = &rows[0], rows[1:]
		}
		if err := m.d.stage(ctx, entry, row, progress.Silent{}); err != nil {
			return err
		}
	}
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
