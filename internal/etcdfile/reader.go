// Package etcdfile reads and writes files in etcd's snapshot format.
package etcdfile

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"runtime/debug"
	"strings"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// lockTimeout is how long to wait for another process to release the file.
const lockTimeout = time.Second

// Reader reads the current keys of a snapshot. It is not safe for concurrent use.
//
// The file lists every version of every key by revision. etcd finds the current
// ones through an index in memory; the reader keeps that index in a temporary
// file, which has keys but no values.
type Reader struct {
	snapshot *bolt.DB
	// index maps each live key to the revision of its newest version.
	index       *spool.Map
	revision    int64
	checksummed bool
	exported    bool
	manifest    []byte
}

// Open checks and indexes the file at path: one that etcdctl snapshot save or a Writer wrote, or a copy
// of member/snap/db. It may be packed with gzip or zip, and may be a pipe. The file is never changed.
func Open(ctx context.Context, path string, reporter progress.Reporter) (*Reader, error) {
	return newReader(ctx, path, reporter, func() (*os.File, error) { return openUnpacked(ctx, path) })
}

// Read is Open for a stream, which errors call name.
func Read(ctx context.Context, name string, stream io.Reader, reporter progress.Reporter) (*Reader, error) {
	return newReader(ctx, name, reporter, func() (*os.File, error) { return unpack(ctx, stream) })
}

func newReader(ctx context.Context, name string, reporter progress.Reporter, open func() (*os.File, error)) (r *Reader, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("cannot import %s: %w", name, err)
		}
	}()
	file, err := open()
	if err != nil {
		return nil, err
	}
	// From here on bbolt closes the file, also if it fails.
	r = &Reader{}
	r.snapshot, err = bolt.Open(file.Name(), 0, &bolt.Options{
		ReadOnly: true,
		Timeout:  lockTimeout,
		OpenFile: func(string, int, os.FileMode) (*os.File, error) { return file, nil },
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, errors.New("a running etcd has locked it; use etcdctl snapshot save, or import with --from-etcd")
	}
	if err != nil {
		return nil, damaged(err)
	}
	if r.index, err = spool.New(); err != nil {
		return nil, errors.Join(err, r.snapshot.Close())
	}
	err = r.view(func(tx *bolt.Tx) (err error) {
		if r.checksummed, err = checkWhole(file, tx.Size()); err != nil {
			return err
		}
		return r.buildIndex(ctx, tx, reporter)
	})
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// indexKey shortens a key that bbolt would refuse. Such keys lose their order
// among themselves. That does no harm, as an import refuses any key so long.
func indexKey(key []byte) string {
	const kept = bolt.MaxKeySize - sha256.Size
	if len(key) < bolt.MaxKeySize {
		return string(key)
	}
	sum := sha256.Sum256(key)
	return string(key[:kept]) + string(sum[:])
}

func (r *Reader) buildIndex(ctx context.Context, snapshot *bolt.Tx, reporter progress.Reporter) error {
	if err := checkEtcdLayout(snapshot); err != nil {
		return err
	}
	reporter.Begin("indexing", -1)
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
		reporter.Advance(1)
		r.exported = mvcc.IsTombstone(revisionKey) && string(version.Key) == exportKey
		switch {
		case len(version.Key) == 0: // What etcdutl's --bump-revision leaves.
			return nil
		case mvcc.IsTombstone(revisionKey):
			return r.index.Delete(indexKey(version.Key))
		default:
			return r.index.Put(indexKey(version.Key), bytes.Clone(revisionKey))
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
	if ours := snapshot.Bucket(manifestBucket); ours != nil {
		r.manifest = bytes.Clone(ours.Get(mvcc.RevToBytes(mvcc.Revision{Main: r.revision}, mvcc.NewRevBytes())))
	}
	return nil
}

// Revision is the snapshot's current revision.
func (r *Reader) Revision() int64 { return r.revision }

// Manifest returns what SetManifest stored, and whether a Writer made the file. One of an earlier release has no manifest.
func (r *Reader) Manifest() (text []byte, exported bool) {
	return r.manifest, r.exported || len(r.manifest) > 0
}

// Checksummed reports whether the file ended in a checksum, which matched.
// A copy of member/snap/db has none.
func (r *Reader) Checksummed() bool { return r.checksummed }

// Entries yields the keys under prefix in ascending order, and ends after the first error.
func (r *Reader) Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		for key, revisionKey := range r.index.From(prefix) {
			if !strings.HasPrefix(key, prefix) {
				return
			}
			var row table.Row
			err := r.view(func(snapshot *bolt.Tx) (err error) {
				row, err = readEntry(snapshot, revisionKey)
				return cmp.Or(ctx.Err(), err)
			})
			if !yield(row, err) || err != nil {
				return
			}
		}
	}
}

// Count returns the number of keys in a range.
func (r *Reader) Count(_ context.Context, keys table.Range) (count int64, err error) {
	for key := range r.index.From(keys.Start) {
		if !keys.Contains(key) {
			break
		}
		count++
	}
	return count, nil
}

func readEntry(snapshot *bolt.Tx, revisionKey []byte) (table.Row, error) {
	var version mvccpb.KeyValue
	encoded := snapshot.Bucket(etcdschema.Key.Name()).Get(revisionKey)
	if err := proto.Unmarshal(encoded, &version); err != nil || len(version.Key) == 0 {
		return table.Row{}, fmt.Errorf("the snapshot is damaged at revision %d", mvcc.BytesToRev(revisionKey).Main)
	}
	ttl, err := leaseTTL(snapshot, version.Lease)
	return table.Row{Key: string(version.Key), Value: version.Value, TTL: ttl}, err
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
func (r *Reader) Close() error {
	r.index.Close()
	return r.snapshot.Close()
}

// view reads a file that may be damaged. bbolt and etcd trust
// their pages: they panic on a bad one, or follow it out of the mapped memory.
func (r *Reader) view(read func(*bolt.Tx) error) (err error) {
	before := debug.SetPanicOnFault(true)
	defer debug.SetPanicOnFault(before)
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the snapshot is damaged: %v", cause)
		}
	}()
	return r.snapshot.View(read)
}
