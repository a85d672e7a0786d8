package transfer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash"
	"iter"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Contents sums up the objects under a prefix. It leaves out revisions and TTLs,
// so it is the same in etcd, in Spanner and in a file.
type Contents struct {
	Objects int64 `json:"objects"`
	// Bytes counts keys and values.
	Bytes int64 `json:"bytes"`
	// Checksum is the SHA-256 of each key and value after its length, in key order.
	Checksum string `json:"checksum"`
}

type tally struct {
	objects, bytes int64
	hash           hash.Hash
}

func newTally() *tally { return &tally{hash: sha256.New()} }

func (t *tally) add(key string, value []byte) {
	t.objects++
	for _, part := range [][]byte{[]byte(key), value} {
		t.bytes += int64(len(part))
		t.hash.Write(binary.BigEndian.AppendUint64(nil, uint64(len(part))))
		t.hash.Write(part)
	}
}

func (t *tally) contents() Contents {
	return Contents{Objects: t.objects, Bytes: t.bytes, Checksum: hex.EncodeToString(t.hash.Sum(nil))}
}

// join visits every key under prefix that is in entries or in the database, in
// order. The side that lacks the key is nil.
func join(ctx context.Context, entries iter.Seq2[Entry, error], database *kv.Snapshot, prefix string, visit func(*Entry, *table.Row) error) error {
	next, stop := iter.Pull2(entries)
	defer stop()
	entry, err, pending := next()
	visitEntriesWhile := func(inReach func(key string) bool) error {
		for ; err == nil && pending && inReach(entry.Key); entry, err, pending = next() {
			if err := visit(&entry, nil); err != nil {
				return err
			}
		}
		return err
	}
	scanErr := database.Each(ctx, table.Prefix(prefix), func(row table.Row) error {
		if err := visitEntriesWhile(func(key string) bool { return key < row.Key }); err != nil {
			return err
		}
		if !pending || entry.Key != row.Key {
			return visit(nil, &row)
		}
		matched := entry
		entry, err, pending = next()
		return visit(&matched, &row)
	})
	if scanErr != nil {
		return scanErr
	}
	return visitEntriesWhile(func(string) bool { return true })
}

// differenceError names the first key at which the database is not the source.
type differenceError struct{ key, how string }

func (e *differenceError) Error() string { return fmt.Sprintf("%q %s", e.key, e.how) }

// compare returns the contents of the database under prefix, or a *differenceError.
// A key on one side only is none if it is excused. An excused entry counts as
// present, as any apiserver on the database deletes expired rows, whoever wrote them.
func compare(ctx context.Context, entries iter.Seq2[Entry, error], database *kv.Snapshot, prefix string, progress Progress, excused func(*Entry, *table.Row) bool) (Contents, error) {
	found := newTally()
	err := join(ctx, entries, database, prefix, func(entry *Entry, row *table.Row) error {
		switch {
		case entry == nil && excused(nil, row):
			return nil
		case entry == nil:
			return &differenceError{row.Key, "is in the database but not in the source"}
		case row == nil && excused(entry, nil):
			found.add(entry.Key, entry.Value)
		case row == nil:
			return &differenceError{entry.Key, "is in the source but not in the database"}
		case !entry.equals(row):
			return &differenceError{row.Key, "differs between the source and the database"}
		default:
			found.add(row.Key, row.Value)
		}
		progress.Advance(1)
		return nil
	})
	return found.contents(), err
}

func (e *Entry) equals(row *table.Row) bool {
	return bytes.Equal(e.Value, row.Value) && (e.TTL > 0) == (row.TTL > 0)
}
