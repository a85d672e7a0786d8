package transfer

import (
	"crypto/sha256"
	"errors"
	"io"
	"os"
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

// snapshotWriter builds a database in etcd's snapshot format, in an unlinked file.
//
// It records no storage version, like one from before etcd 3.6, so that old and
// new releases both accept it.
type snapshotWriter struct {
	file  *os.File
	db    *bolt.DB
	batch *boltBatch
	added int64
}

// createSnapshot starts a snapshot in a directory, or in TMPDIR. The caller must call discard.
func createSnapshot(directory string) (*snapshotWriter, error) {
	file, err := createUnlinked(directory)
	if err != nil {
		return nil, err
	}
	db, err := openScratch(file)
	if err != nil {
		return nil, err
	}
	return &snapshotWriter{file: file, db: db, batch: newBoltBatch(db)}, nil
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
// compacted, and writes the snapshot to out, followed by its checksum.
func (w *snapshotWriter) finish(revision int64, out io.Writer) error {
	for _, bucket := range etcdschema.AllBuckets {
		if _, err := w.batch.bucket(bucket.Name()); err != nil {
			return err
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
		return err
	}
	hash := sha256.New()
	err = w.db.View(func(tx *bolt.Tx) error {
		// The file can be longer than its pages, or end before those that are free.
		if err := w.file.Truncate(tx.Size()); err != nil {
			return err
		}
		_, err := io.Copy(io.MultiWriter(out, hash), io.NewSectionReader(w.file, 0, tx.Size()))
		return err
	})
	if err != nil {
		return err
	}
	_, err = out.Write(hash.Sum(nil))
	return err
}

// discard frees the file.
func (w *snapshotWriter) discard() {
	w.batch.discard()
	_ = w.db.Close() // Nothing in it is needed any more.
}
