// Package etcdfile reads and writes files in etcd's snapshot format.
package etcdfile

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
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
	packing     []Packing
}

// Open checks and indexes the file at path: one that etcdctl snapshot save or a Writer wrote, or a copy
// of member/snap/db. It may be packed with gzip or zip, and may be a pipe. The file is never changed.
func Open(ctx context.Context, path string, reporter progress.Reporter) (*Reader, error) {
	return newReader(ctx, path, reporter, func(u *unpacker) (*os.File, error) { return u.open(ctx, path) })
}

// Read is Open for a stream, which errors call name.
func Read(ctx context.Context, name string, stream io.Reader, reporter progress.Reporter) (*Reader, error) {
	return newReader(ctx, name, reporter, func(u *unpacker) (*os.File, error) { return u.unpack(ctx, stream) })
}

func newReader(ctx context.Context, name string, reporter progress.Reporter, open func(*unpacker) (*os.File, error)) (r *Reader, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("cannot read %s: %w", name, err)
		}
	}()
	var unpacked unpacker
	file, err := open(&unpacked)
	if err != nil {
		return nil, err
	}
	// From here on bbolt closes the file, also if it fails.
	r = &Reader{packing: unpacked.layers}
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
	if err := r.checkAndIndex(ctx, file, reporter); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// checkAndIndex does both side by side, as each reads the whole file. A failed check is the better reason to give.
func (r *Reader) checkAndIndex(ctx context.Context, file *os.File, reporter progress.Reporter) error {
	return r.view(func(tx *bolt.Tx) (err error) {
		if r.checksummed, err = checkSize(file, tx.Size()); err != nil {
			return err
		}
		var hashing errgroup.Group
		if r.checksummed {
			hashing.Go(func() error { return checkHash(ctx, file) })
		}
		indexErr := r.view(func(tx *bolt.Tx) error { return r.buildIndex(ctx, tx, reporter) })
		if err := cmp.Or(hashing.Wait(), indexErr); err != nil {
			return err
		}
		if r.exported && !r.checksummed && !hasMembers(tx) {
			return errors.New("it is truncated: it has lost the checksum that every export ends in; copy it again")
		}
		return nil
	})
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

// Packing returns how the file was packed, the outermost layer first.
func (r *Reader) Packing() []Packing { return r.packing }

// Keys yields the keys of a range in ascending order.
func (r *Reader) Keys(keys table.Range) iter.Seq[string] {
	return func(yield func(string) bool) {
		for key := range r.index.From(keys.Start) {
			if !keys.Contains(key) || !yield(key) {
				return
			}
		}
	}
}

// Rows yields those of a range in ascending order, and ends after the first error.
// A row's revision is the one in the file, and its TTL is the time that it had left.
func (r *Reader) Rows(ctx context.Context, keys table.Range) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		for key, revisionKey := range r.index.From(keys.Start) {
			if !keys.Contains(key) {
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

// Entries is Rows for the keys under a prefix, without their revisions.
func (r *Reader) Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		for row, err := range r.Rows(ctx, table.Range{Start: prefix, End: table.Prefix(prefix).End}) {
			row.Revision = 0
			if !yield(row, err) {
				return
			}
		}
	}
}

// Count returns the number of keys in a range.
func (r *Reader) Count(_ context.Context, keys table.Range) (count int64, err error) {
	for range r.Keys(keys) {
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
	return table.Row{Key: string(version.Key), Value: version.Value, Revision: revision.Revision(version.ModRevision), TTL: ttl}, err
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
