package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// mirrorInterval lets changes gather, so that they share commits.
	mirrorInterval = 250 * time.Millisecond
	// mirrorReads bounds the old values that are in memory at once.
	mirrorReads = 100
	// never is a revision that no source reaches.
	never = 1<<63 - 1
)

// mirror applies a source's changes to a destination.
type mirror struct {
	*importJob
	d *destination
	// observer is nil unless the mirror runs for ever.
	observer FollowObserver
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
		if err := m.checkSource(ctx, now, m.d.follow); err != nil {
			return err
		}
	}
	after := m.d.follow.Revision
	if after == 0 {
		// The checks above may have taken until a compaction.
		if now, err = m.etcd.Now(ctx); err != nil {
			return err
		}
		after = now.Revision()
	}
	changes := m.etcd.Changes(ctx, m.keys.from, after)
	defer changes.Close()
	if m.d.follow.Revision == 0 {
		if err := m.copyAll(ctx, changes); err != nil {
			return err
		}
	}
	return m.catchUp(ctx, changes, until)
}

// catchUp applies changes until the checkpoint has reached a revision.
func (m *mirror) catchUp(ctx context.Context, changes *etcdsource.Changes, until int64) error {
	lag := lagMeter{current: time.Now()}
	for m.d.follow.Revision < until {
		if err := changes.Wait(ctx); err != nil {
			return err
		}
		started, next := time.Now(), *m.d.follow
		upTo, err := m.applyWaiting(ctx, changes, &next)
		if err != nil {
			return err
		}
		if err := m.advance(ctx, next, upTo); err != nil {
			return err
		}
		if m.observer != nil {
			now, err := m.etcd.Now(ctx)
			if err != nil {
				return err
			}
			m.observer.Mirrored(lag.measure(upTo, now.Revision(), time.Now()))
			pause.For(ctx, mirrorInterval-time.Since(started))
		}
	}
	return nil
}

// advance moves the checkpoint.
func (m *mirror) advance(ctx context.Context, next checkpoint, upTo int64) error {
	if next.Revision == upTo {
		// With nothing to write, only a look shows that another command has taken over.
		_, err := present(ctx, m.d.Work)
		return err
	}
	next.Revision = upTo
	m.d.follow = &next
	return m.d.save(ctx)
}

// applyWaiting applies the changes so far, and returns the revision up to which they were complete.
func (m *mirror) applyWaiting(ctx context.Context, changes *etcdsource.Changes, next *checkpoint) (int64, error) {
	events, upTo, err := changes.Take()
	if err != nil {
		return 0, err
	}
	return upTo, m.apply(ctx, events, table.Prefix(m.keys.from), next)
}

// apply writes the last event of each key within keys, and notes those events in next.
func (m *mirror) apply(ctx context.Context, events []*mvccpb.Event, keys table.Range, next *checkpoint) error {
	latest, leases := map[string]*table.Row{}, etcdsource.LeaseDeadlines{}
	for _, event := range events {
		key := string(event.Kv.Key)
		if !keys.Contains(key) {
			continue
		}
		latest[key] = nil
		if event.Type == mvccpb.PUT {
			entry, err := m.etcd.RowOfEvent(ctx, event.Kv, leases)
			if err != nil {
				return err
			}
			latest[key] = &entry
		}
	}
	// A key that has been deleted again would be a poor witness.
	for _, event := range events {
		if entry, applied := latest[string(event.Kv.Key)]; applied {
			next.note(string(event.Kv.Key), entry)
		}
	}
	for keys := range slices.Chunk(slices.Sorted(maps.Keys(latest)), mirrorReads) {
		if err := m.stage(ctx, keys, latest); err != nil {
			return err
		}
	}
	return m.d.batch.Flush(ctx)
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
