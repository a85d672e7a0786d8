package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A flush counts old values too. It fills several commits, and stays well below what the store will queue.
const (
	flushWrites = 10 * revision.Slots
	flushBytes  = 8 << 20
)

// refusalError is a failure that running again would not mend.
type refusalError struct{ error }

func (e refusalError) Unwrap() error { return e.error }

// destination is a prefix that an import has claimed. All of the import's writes go through it.
//
// Invariant: it replaces or deletes only a row that is in the ledger, and only at
// the revision at which it saw that.
type destination struct {
	store  *kv.Store
	marker *Marker
	ledger *ledger
	// claimed precedes every write of this run.
	claimed revision.Timestamp
	// written counts the objects that this run has written.
	written int64

	pending        []kv.Write
	pendingBytes   int
	added, removed []fingerprint
}

// claimDestination takes a marker over, or stores a new one if the prefix is empty.
func claimDestination(ctx context.Context, store *kv.Store, marker *Marker) (*destination, error) {
	fresh := marker.key == ""
	if err := maintain.PrepareToWrite(ctx, store); err != nil {
		return nil, err
	}
	if err := marker.claim(ctx, store); err != nil {
		return nil, err
	}
	d := &destination{store: store, marker: marker, claimed: marker.revision.Timestamp()}
	var err error
	if d.ledger, err = openLedger(ctx, store, marker.Prefix); err != nil || !fresh {
		return d, err
	}
	if err := d.ledger.clear(ctx); err != nil {
		return nil, err
	}
	// An apiserver may have started since the prefix was found empty.
	if occupied, err := hasRows(ctx, store, table.Prefix(marker.Prefix)); !occupied {
		return d, err
	}
	return nil, errors.Join(
		fmt.Errorf("something began to write under %s as the import started; stop its apiservers, and import into a new database", marker.Prefix),
		marker.remove(ctx, store))
}

// stage plans to make a key's row equal to entry. Either is nil if the key is not there.
func (d *destination) stage(entry *Entry, row *table.Row) error {
	var write kv.Write
	if row != nil {
		if !d.ledger.owns(row) {
			if entry == nil || entry.equals(row) {
				return nil
			}
			return refusalError{fmt.Errorf("something else wrote %q, which differs from the source's and is never overwritten; "+
				"stop whatever serves the prefix, and delete the key with `spannerstore rm` if the source's should win", row.Key)}
		}
		// A row with a TTL is written again, so that it counts from now.
		if entry != nil && entry.TTL == 0 && entry.equals(row) {
			return nil
		}
		write = kv.Write{Key: row.Key, Expect: row.Revision, Delete: entry == nil, Replaces: len(row.Value)}
		if entry == nil || !bytes.Equal(entry.Value, row.Value) {
			d.removed = append(d.removed, fingerprintOf(row.Key, row.Value))
		}
	}
	if entry != nil {
		write.Key, write.Value, write.TTL = entry.Key, entry.Value, entry.TTL
		d.added = append(d.added, fingerprintOf(entry.Key, entry.Value))
	}
	if write.Key != "" {
		d.pending = append(d.pending, write)
		d.pendingBytes += len(write.Value) + write.Replaces
	}
	return nil
}

// discard drops what is staged.
func (d *destination) discard() { d.pending, d.pendingBytes, d.added, d.removed = nil, 0, nil, nil }

// flush writes what is staged.
func (d *destination) flush(ctx context.Context) error {
	if err := d.marker.checkOwned(ctx, d.store); err != nil || len(d.pending) == 0 {
		return err
	}
	if d.marker.Follow == nil {
		return d.write(ctx)
	}
	// A follower's late write could revive a key that its successor knows to be
	// deleted. So it announces its writes, and ends them even when interrupted.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), busyTimeout)
	defer cancel()
	d.marker.Busy = true
	if err := d.marker.save(ctx, d.store); err != nil {
		return err
	}
	if err := d.write(ctx); err != nil {
		return err
	}
	d.marker.Busy = false
	return d.marker.save(ctx, d.store)
}

func (d *destination) write(ctx context.Context) error {
	writes, added, removed := d.pending, d.added, d.removed
	d.discard()
	if err := d.ledger.record(ctx, added); err != nil {
		return err
	}
	for len(writes) > 0 {
		results, err := d.store.WriteAll(ctx, writes)
		if err != nil {
			return err
		}
		var again []kv.Write
		for i, result := range results {
			switch write := writes[i]; {
			case write.Delete:
				// Whatever it met instead is not the import's to delete.
			case result.Applied:
				d.written++
			case result.Current == nil: // It has just expired.
				write.Expect = kv.Absent
				again = append(again, write)
			case !bytes.Equal(result.Current.Value, write.Value):
				return fmt.Errorf("something else wrote %q during the import, and it was left as it is", write.Key)
			}
		}
		writes = again
	}
	d.ledger.forget(removed)
	return nil
}

// synchronize makes the import's rows equal to entries. It keeps no cursor: what
// is already there shows how far an earlier run came.
func (d *destination) synchronize(ctx context.Context, entries iter.Seq2[Entry, error], progress Progress) error {
	database, err := d.store.Latest(ctx)
	if err != nil {
		return err
	}
	visited := 0
	flush := func() error {
		if err := d.flush(ctx); err != nil {
			return err
		}
		progress.Advance(visited)
		visited = 0
		return nil
	}
	err = join(ctx, entries, database, d.marker.Prefix, func(entry *Entry, row *table.Row) error {
		// A follower's TTLs run with the source's, and each pass has to be shorter than the last.
		if current := d.marker.Follow != nil && entry != nil && row != nil && entry.equals(row); !current {
			if err := d.stage(entry, row); err != nil {
				return err
			}
		}
		if visited++; visited < flushWrites && d.pendingBytes < flushBytes {
			return nil
		}
		return flush()
	})
	if err != nil {
		return err
	}
	return flush()
}

// verify reads the rows back, and returns their contents and the keys that something else added.
func (d *destination) verify(ctx context.Context, entries iter.Seq2[Entry, error], progress Progress) (Contents, Kept, error) {
	database, err := d.store.Latest(ctx)
	if err != nil {
		return Contents{}, Kept{}, err
	}
	var kept Kept
	elapsed := database.Timestamp().Sub(d.claimed)
	found, err := compare(ctx, entries, database, d.marker.Prefix, progress, func(entry *Entry, row *table.Row) bool {
		if entry != nil {
			return entry.TTL > 0 && entry.TTL <= elapsed
		}
		kept.add(row.Key)
		return !d.ledger.owns(row)
	})
	if err != nil {
		return Contents{}, Kept{}, fmt.Errorf("verification failed: %w", err)
	}
	return found, kept, nil
}

// open lets apiservers serve the prefix, at no revision from before. The marker
// goes late, so that a crash leaves an import that can be resumed.
func (d *destination) open(ctx context.Context) (revision.Revision, error) {
	shared, err := holdsOtherClusters(ctx, d.store, d.marker.Prefix)
	if err != nil {
		return 0, err
	}
	if shared {
		err = maintain.RaiseFloorOf(ctx, d.store, d.marker.Prefix)
	} else {
		// With nobody to disturb, use what servers of the first release obey too.
		_, err = maintain.Reset(ctx, d.store, "an import into "+d.marker.Prefix)
	}
	if err != nil {
		return 0, err
	}
	if err := d.release(ctx); err != nil {
		return 0, err
	}
	state, err := d.store.Heads(ctx)
	if err != nil {
		return 0, err
	}
	return state.Revision, nil
}

func (d *destination) release(ctx context.Context) error {
	if err := d.marker.remove(ctx, d.store); err != nil {
		return err
	}
	return d.ledger.clear(ctx)
}

// Kept counts the rows under an import's prefix that it left alone, as they are not its own.
type Kept struct {
	Objects int64  `json:"objects"`
	First   string `json:"first"`
}

func (k *Kept) add(key string) {
	if k.Objects++; k.Objects == 1 {
		k.First = key
	}
}
