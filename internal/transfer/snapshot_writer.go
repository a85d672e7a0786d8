package transfer

import (
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"
)

// tombstoneMark follows the revision of a delete. etcd does not export it.
const tombstoneMark = 't'

// snapshotWriter builds a file in etcd's snapshot format beside its final path.
//
// The file records no storage version, like one from before etcd 3.6, so that
// old and new releases both accept it.
type snapshotWriter struct {
	path    string
	partial string
	db      *bolt.DB
	batch   *boltBatch
	added   int64
}

// createSnapshot starts a snapshot that only its owner can read. The caller
// must call discard, after finish or in its place.
func createSnapshot(path string) (*snapshotWriter, error) {
	// The rename at the end would replace a link or a device, not write to it.
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is a directory, a link or a device; name a plain file")
	}
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".partial-")
	if err != nil {
		return nil, errors.Unwrap(err) // The temporary name would only confuse.
	}
	db, err := openScratch(file)
	if err != nil {
		return nil, errors.Join(err, os.Remove(file.Name()))
	}
	return &snapshotWriter{path: path, partial: file.Name(), db: db, batch: newBoltBatch(db)}, nil
}

// add stores entry as written at revision.
func (w *snapshotWriter) add(entry Entry, revision int64) error {
	// Keys with the same time left share a lease, whose ID is that time.
	seconds := int64((entry.TTL + time.Second - 1) / time.Second)
	if seconds > 0 {
		if err := w.putMessage(etcdschema.Lease.Name(), leaseKey(seconds), &leasepb.Lease{ID: seconds, TTL: seconds}); err != nil {
			return err
		}
	}
	// Rows written with SQL can share a revision, and must not replace each other.
	w.added++
	at := mvcc.RevToBytes(mvcc.Revision{Main: revision, Sub: w.added}, mvcc.NewRevBytes())
	return w.putMessage(etcdschema.Key.Name(), at, &mvccpb.KeyValue{
		Key:            []byte(entry.Key),
		Value:          entry.Value,
		CreateRevision: revision,
		ModRevision:    revision,
		Version:        1,
		Lease:          seconds,
	})
}

func (w *snapshotWriter) putMessage(bucket, key []byte, message proto.Message) error {
	encoded, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return w.batch.put(bucket, key, encoded)
}

// finish makes revision the snapshot's current revision, marks all before it as
// compacted, and moves the complete file into place. It returns the file's size.
func (w *snapshotWriter) finish(revision int64) (int64, error) {
	for _, bucket := range etcdschema.AllBuckets {
		if _, err := w.batch.bucket(bucket.Name()); err != nil {
			return 0, err
		}
	}
	at := mvcc.RevToBytes(mvcc.Revision{Main: revision}, mvcc.NewRevBytes())
	err := errors.Join(
		// etcdutl takes the revision from the last record, for its status and for
		// --bump-revision. A delete supplies one without adding a key.
		w.putMessage(etcdschema.Key.Name(), append(at, tombstoneMark), &mvccpb.KeyValue{Key: []byte("spannerstore-export")}),
		w.batch.put(etcdschema.Meta.Name(), etcdschema.ScheduledCompactKeyName, at),
		w.batch.put(etcdschema.Meta.Name(), etcdschema.FinishedCompactKeyName, at),
		w.batch.commit(),
	)
	if err != nil {
		return 0, err
	}
	var size int64
	if err := w.db.View(func(tx *bolt.Tx) error { size = tx.Size(); return nil }); err != nil {
		return 0, err
	}
	if err := w.db.Close(); err != nil {
		return 0, err
	}
	if err := appendChecksum(w.partial, size); err != nil {
		return 0, err
	}
	if err := os.Rename(w.partial, w.path); err != nil {
		return 0, err
	}
	return size + sha256.Size, syncDirectory(filepath.Dir(w.path))
}

// discard removes whatever finish has not moved into place.
func (w *snapshotWriter) discard() {
	w.batch.discard()
	// After finish, there is nothing left to close or remove.
	_ = w.db.Close()
	_ = os.Remove(w.partial)
}

// appendChecksum cuts the file to size, ends it with its SHA-256 and syncs it.
func appendChecksum(path string, size int64) (err error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if err := file.Truncate(size); err != nil {
		return err
	}
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return err
	}
	if _, err := file.Write(hash.Sum(nil)); err != nil {
		return err
	}
	return file.Sync()
}

func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}
