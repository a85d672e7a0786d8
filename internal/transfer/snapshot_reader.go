package transfer

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/table"
)

var indexBucket = []byte("newest")

// SnapshotReader is a Source that reads a file in etcd's snapshot format.
//
// The file lists every version of every key by revision. etcd finds the current
// ones through an index in memory; the reader keeps that index in a temporary
// file, which holds keys but no values.
type SnapshotReader struct {
	snapshot *bolt.DB
	// index maps each live key to the revision of its newest version.
	index       *bolt.DB
	revision    int64
	checksummed bool
}

// OpenSnapshot checks and indexes the file at path: one that etcdctl snapshot
// save or Export wrote, or a copy of member/snap/db. It may be packed with gzip
// or zip, and may be a pipe. The file is never changed.
func OpenSnapshot(ctx context.Context, path string, progress Progress) (*SnapshotReader, error) {
	file, err := openUnpacked(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", path, err)
	}
	return indexSnapshot(ctx, path, file, progress)
}

// ReadSnapshot is OpenSnapshot for a stream, which errors call name.
func ReadSnapshot(ctx context.Context, name string, stream io.Reader, progress Progress) (*SnapshotReader, error) {
	file, err := unpack(ctx, stream, mostLayers)
	if err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", name, err)
	}
	return indexSnapshot(ctx, name, file, progress)
}

func indexSnapshot(ctx context.Context, path string, file *os.File, progress Progress) (*SnapshotReader, error) {
	snapshot, checksummed, err := openSnapshotFile(file)
	if err != nil {
		return nil, fmt.Errorf("cannot import %s: %w", path, err)
	}
	index, err := createIndex()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("creating a temporary index (TMPDIR chooses its directory): %w", err), snapshot.Close())
	}
	r := &SnapshotReader{snapshot: snapshot, index: index, checksummed: checksummed}
	progress.Begin("indexing", -1)
	if err := readSnapshot(snapshot, func(tx *bolt.Tx) error { return r.buildIndex(ctx, tx, progress) }); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot import %s: %w", path, err), r.Close())
	}
	return r, nil
}

func createIndex() (*bolt.DB, error) {
	file, err := createUnlinked("")
	if err != nil {
		return nil, err
	}
	return openScratch(file)
}

// indexKey shortens a key that bbolt would refuse. Such keys lose their order
// among themselves, and the first that is selected ends an import anyway.
func indexKey(key []byte) []byte {
	const kept = bolt.MaxKeySize - sha256.Size
	if len(key) < bolt.MaxKeySize {
		return key
	}
	sum := sha256.Sum256(key)
	return append(key[:kept:kept], sum[:]...)
}

func (r *SnapshotReader) buildIndex(ctx context.Context, snapshot *bolt.Tx, progress Progress) error {
	batch := newBoltBatch(r.index)
	defer batch.discard()
	if _, err := batch.bucket(indexBucket); err != nil {
		return err
	}
	var last mvcc.Revision
	err := snapshot.Bucket(etcdschema.Key.Name()).ForEach(func(revisionKey, encoded []byte) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		revision := mvcc.BytesToRev(revisionKey)
		if last.GreaterThan(revision) {
			return errors.New("it is damaged: its revisions are out of order")
		}
		last = revision
		var version mvccpb.KeyValue
		if err := proto.Unmarshal(encoded, &version); err != nil {
			return fmt.Errorf("it is damaged at revision %d: %w", revision.Main, err)
		}
		progress.Advance(1)
		switch {
		case len(version.Key) == 0: // What etcdutl's --bump-revision leaves.
			return nil
		case mvcc.IsTombstone(revisionKey):
			return batch.delete(indexBucket, indexKey(version.Key))
		default:
			return batch.put(indexBucket, indexKey(version.Key), revisionKey)
		}
	})
	if err != nil {
		return err
	}
	r.revision = last.Main
	// Compaction may have removed the newest revision, if it was a delete.
	if compacted := snapshot.Bucket(etcdschema.Meta.Name()).Get(etcdschema.ScheduledCompactKeyName); compacted != nil {
		r.revision = max(r.revision, mvcc.BytesToRev(compacted).Main)
	}
	return batch.commit()
}

// Revision implements Source.
func (r *SnapshotReader) Revision() int64 { return r.revision }

// Checksummed reports whether the file ended in a checksum, which matched.
// A copy of member/snap/db has none.
func (r *SnapshotReader) Checksummed() bool { return r.checksummed }

// Entries implements Source.
func (r *SnapshotReader) Entries(ctx context.Context, prefix string) iter.Seq2[Entry, error] {
	return paged(ctx, prefix, func(from string) ([]Entry, bool, error) {
		var page []Entry
		size, more := 0, false
		err := r.index.View(func(index *bolt.Tx) error {
			return readSnapshot(r.snapshot, func(snapshot *bolt.Tx) error {
				cursor := index.Bucket(indexBucket).Cursor()
				for key, revisionKey := cursor.Seek([]byte(from)); key != nil; key, revisionKey = cursor.Next() {
					if more = len(page) == pageSize || size >= batchBytes; more {
						return nil
					}
					entry, err := readEntry(snapshot, revisionKey)
					if err != nil {
						return err
					}
					page = append(page, entry)
					size += len(entry.Value)
				}
				return nil
			})
		})
		return page, more, err
	})
}

// Count implements Source.
func (r *SnapshotReader) Count(_ context.Context, keys table.Range) (count int64, err error) {
	err = r.index.View(func(index *bolt.Tx) error {
		cursor := index.Bucket(indexBucket).Cursor()
		for key, _ := cursor.Seek([]byte(keys.Start)); key != nil && keys.Contains(string(key)); key, _ = cursor.Next() {
			count++
		}
		return nil
	})
	return count, err
}

func readEntry(snapshot *bolt.Tx, revisionKey []byte) (Entry, error) {
	var version mvccpb.KeyValue
	encoded := snapshot.Bucket(etcdschema.Key.Name()).Get(revisionKey)
	if err := proto.Unmarshal(encoded, &version); err != nil || len(version.Key) == 0 {
		return Entry{}, fmt.Errorf("the snapshot is damaged at revision %d", mvcc.BytesToRev(revisionKey).Main)
	}
	ttl, err := leaseTTL(snapshot, version.Lease)
	return Entry{Key: string(version.Key), Value: version.Value, TTL: ttl}, err
}

// leaseTTL returns the time that an etcd restored from the snapshot would give
// a lease: what was left at its last checkpoint, or else all of it. As in etcd,
// a key whose lease is gone stays for ever.
func leaseTTL(snapshot *bolt.Tx, id int64) (time.Duration, error) {
	leases := snapshot.Bucket(etcdschema.Lease.Name())
	if id == 0 || leases == nil {
		return 0, nil
	}
	var lease leasepb.Lease
	if err := proto.Unmarshal(leases.Get(leaseKey(id)), &lease); err != nil {
		return 0, fmt.Errorf("the snapshot is damaged at lease %x: %w", id, err)
	}
	if lease.RemainingTTL > 0 {
		return time.Duration(lease.RemainingTTL) * time.Second, nil
	}
	return time.Duration(lease.TTL) * time.Second, nil
}

func leaseKey(id int64) []byte {
	return binary.BigEndian.AppendUint64(nil, uint64(id))
}

// Close releases the file and the index.
func (r *SnapshotReader) Close() error {
	return errors.Join(r.index.Close(), r.snapshot.Close())
}

// readSnapshot is db.View for a file that may be damaged. bbolt and etcd trust
// their pages: they panic on a bad one, or follow it out of the mapped memory.
func readSnapshot(db *bolt.DB, read func(*bolt.Tx) error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the snapshot is damaged: %v", cause)
		}
	}()
	return db.View(read)
}
