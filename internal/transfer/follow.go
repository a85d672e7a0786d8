package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// mirrorInterval lets changes gather, so that they share commits.
	mirrorInterval = 250 * time.Millisecond
	retryInterval  = time.Second
	// mirrorReads bounds the old values that are held at once.
	mirrorReads = 100
)

// Lag is how far the database is behind the source.
type Lag struct {
	// Revision is the source's last one that the database holds.
	Revision int64
	// Revisions is how many more the source had at the last look.
	Revisions int64
	// Time is how long ago the source was last known to hold nothing more.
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
func Follow(ctx context.Context, store *kv.Store, etcd *EtcdReader, options ImportOptions, observer FollowObserver) error {
	if err := etcd.checkProgressIsHonest(ctx); err != nil {
		return err
	}
	job, marker, err := newImportJob(ctx, store, etcd, options)
	if err != nil {
		return err
	}
	var d *destination
	if job.follows(marker, etcd) && !job.Restart {
		d, err = job.resumeFollowing(ctx, etcd)
	} else {
		d, err = job.startFollowing(ctx, etcd)
	}
	for errors.Is(err, ErrCompacted) {
		observer.Retrying(err)
		d, err = job.startFollowing(ctx, etcd)
	}
	if err != nil {
		return err
	}
	owner := d.marker.Owner
	for {
		if d == nil {
			d, err = job.reopen(ctx, owner)
		}
		if err == nil {
			err = (&mirror{importJob: job, etcd: etcd, d: d, observer: observer}).run(ctx, never)
		}
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, ErrTakenOver), errors.As(err, &refusalError{}):
			return job.unfinished(err)
		}
		observer.Retrying(err)
		if err := pause(ctx, retryInterval); err != nil {
			return err
		}
		d = nil
	}
}

// follows reports whether marker is that of a follower of the same keys.
func (j *importJob) follows(marker *Marker, etcd *EtcdReader) bool {
	return marker != nil && marker.Follow != nil && marker.From == j.keys.from && marker.Follow.Cluster == etcd.cluster
}

func (j *importJob) startFollowing(ctx context.Context, etcd *EtcdReader) (*destination, error) {
	now, err := etcd.now(ctx)
	if err != nil {
		return nil, err
	}
	contents, err := j.survey(ctx, now)
	if err != nil {
		return nil, err
	}
	return j.claim(ctx, now, contents, &checkpoint{Cluster: etcd.cluster})
}

func (j *importJob) resumeFollowing(ctx context.Context, etcd *EtcdReader) (*destination, error) {
	return takeOver(ctx, j.store, j.keys.to, func(marker *Marker) (*Marker, error) {
		if !j.follows(marker, etcd) {
			return nil, ErrTakenOver
		}
		return marker, nil
	})
}

// reopen goes back to what is stored, as a failed write may or may not have been applied.
func (j *importJob) reopen(ctx context.Context, owner string) (*destination, error) {
	marker, err := idleMarkerAt(ctx, j.store, j.keys.to)
	if err != nil {
		return nil, err
	}
	if marker == nil || marker.Owner != owner {
		return nil, ErrTakenOver
	}
	marker.Busy = false
	ledger, err := openLedger(ctx, j.store, marker.Prefix)
	return &destination{store: j.store, marker: marker, ledger: ledger, claimed: j.store.Now()}, err
}

// never is a revision that no source reaches.
const never = 1<<63 - 1

// mirror applies a source's changes to a destination.
type mirror struct {
	*importJob
	etcd *EtcdReader
	d    *destination
	// observer may be nil.
	observer FollowObserver
}

// run mirrors up to a revision or beyond. It copies first if there is no verified
// copy, or if the source can no longer give the changes since.
func (m *mirror) run(ctx context.Context, until int64) error {
	for {
		now, err := m.etcd.now(ctx)
		if err != nil {
			return err
		}
		if now.cluster != m.d.marker.Follow.Cluster {
			return refusalError{errors.New("another etcd cluster now answers at this address; to import that one, add --restart")}
		}
		if m.d.marker.Follow.Revision == 0 {
			err = m.copyAll(ctx, now)
		} else {
			err = m.d.marker.Follow.checkHistory(ctx, now)
		}
		if err == nil && m.d.marker.Follow.Revision < until {
			err = m.applyChanges(ctx, until)
		}
		if !errors.Is(err, ErrCompacted) && !errors.Is(err, errCopyAgain) {
			return err
		}
		if m.observer != nil {
			m.observer.Retrying(err)
		}
		m.d.discard()
		m.d.marker.Follow.Revision = 0
		if err := m.d.marker.save(ctx, m.store); err != nil {
			return err
		}
	}
}

func (m *mirror) copyAll(ctx context.Context, now *EtcdReader) error {
	objects, err := now.Count(ctx, table.Prefix(m.keys.from))
	if err != nil {
		return err
	}
	if objects == 0 {
		return refusalError{fmt.Errorf("the source no longer has any keys under %s, so the copy was left as it is; check --from-etcd", m.keys.from)}
	}
	next := *m.d.marker.Follow
	next.Witness, next.Revision, next.VerifiedAt = nil, now.revision, now.revision
	noted := func(yield func(Entry, error) bool) {
		for entry, err := range m.keys.entries(ctx, now) {
			if err == nil {
				next.note(m.keys.from+entry.Key[len(m.keys.to):], &entry)
			}
			if !yield(entry, err) {
				return
			}
		}
	}
	if next.Verified, next.Kept, err = m.copy(ctx, m.d, noted, objects); err != nil {
		return err
	}
	m.d.marker.Follow = &next
	return m.d.marker.save(ctx, m.store)
}

func (m *mirror) applyChanges(ctx context.Context, until int64) error {
	var gathered []*mvccpb.Event
	size, applied := 0, time.Time{}
	lag := lagMeter{current: time.Now()}
	return m.etcd.watch(ctx, m.keys.from, m.d.marker.Follow.Revision, false, func(events []*mvccpb.Event, upTo int64) (bool, error) {
		for _, event := range events {
			gathered, size = append(gathered, event), size+len(event.Kv.Value)
		}
		if upTo < until && len(gathered) < flushWrites && size < flushBytes && time.Since(applied) < mirrorInterval {
			return false, nil
		}
		if err := m.apply(ctx, gathered, upTo); err != nil {
			return false, err
		}
		gathered, size, applied = nil, 0, time.Now()
		if m.observer != nil {
			now, err := m.etcd.now(ctx)
			if err != nil {
				return false, err
			}
			m.observer.Mirrored(lag.measure(upTo, now.revision, applied))
		}
		return upTo >= until, nil
	})
}

// apply writes the last of each key's events, and then moves the checkpoint.
func (m *mirror) apply(ctx context.Context, events []*mvccpb.Event, upTo int64) error {
	next := *m.d.marker.Follow
	latest, ttls := map[string]*Entry{}, leaseTimes{}
	for _, event := range events {
		key := string(event.Kv.Key)
		var admitted *Entry
		if event.Type == mvccpb.PUT {
			entry, err := m.etcd.entryOf(ctx, event.Kv, ttls)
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
		if len(m.d.pending) >= flushWrites || m.d.pendingBytes >= flushBytes {
			if err := m.d.flush(ctx); err != nil {
				return err
			}
		}
	}
	if err := m.d.flush(ctx); err != nil || next.Revision == upTo {
		return err
	}
	next.Revision = upTo
	m.d.marker.Follow = &next
	return m.d.marker.save(ctx, m.store)
}

func (m *mirror) stage(ctx context.Context, keys []string, latest map[string]*Entry) error {
	var stored []string
	for _, key := range keys {
		if key = m.keys.rename(key); len(key) <= table.MaxKeyBytes {
			stored = append(stored, key)
		}
	}
	rows, err := m.store.RowsAt(ctx, 0, stored, "import")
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
		if err := m.d.stage(entry, row); err != nil {
			return err
		}
	}
	return nil
}

// lagMeter turns revisions into time, by how long one of the source's takes to arrive.
type lagMeter struct {
	// current is when the source was last known to hold nothing that has not arrived.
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
