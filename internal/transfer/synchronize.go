package transfer

import (
	"bytes"
	"context"
	"iter"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A flush counts old values too. It fills several commits, and stays well below what the store will queue.
const (
	flushWrites = 10 * revision.Slots
	flushBytes  = 8 << 20
)

// synchronize makes the rows under the marker's prefix equal to entries, and
// returns how many entries it had to write. It keeps no cursor: what is already
// there shows how far an earlier run came.
func synchronize(ctx context.Context, store *kv.Store, marker *Marker, entries iter.Seq2[Entry, error], progress Progress) (written int64, err error) {
	database, err := store.Latest(ctx)
	if err != nil {
		return 0, err
	}
	var writes []kv.Write
	var size, visited int
	flush := func() error {
		if err := marker.checkOwned(ctx, store); err != nil {
			return err
		}
		if _, err := store.WriteAll(ctx, writes); err != nil {
			return err
		}
		progress.Advance(visited)
		writes, size, visited = nil, 0, 0
		return nil
	}
	err = join(ctx, entries, database, marker.Prefix, func(entry *Entry, row *table.Row) error {
		replaces := 0
		if row != nil {
			replaces = len(row.Value)
		}
		switch {
		case entry == nil:
			writes = append(writes, kv.Write{Key: row.Key, Expect: row.Revision, Delete: true, Replaces: replaces})
			size += replaces
		// A row with a TTL is written again, so that it counts from this run.
		case row == nil || row.TTL > 0 || entry.TTL > 0 || !bytes.Equal(row.Value, entry.Value):
			writes = append(writes, kv.Write{Key: entry.Key, Expect: kv.AnyRevision, Value: entry.Value, TTL: entry.TTL, Replaces: replaces})
			size += len(entry.Value) + replaces
			written++
		}
		if visited++; visited < flushWrites && size < flushBytes {
			return nil
		}
		return flush()
	})
	if err != nil {
		return 0, err
	}
	return written, flush()
}
