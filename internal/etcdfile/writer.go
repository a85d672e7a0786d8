package etcdfile

import (
	"crypto/sha256"
	"io"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease/leasepb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// tombstoneMark follows the revision of a delete. etcd does not export it.
const tombstoneMark = 't'

// exportKey is deleted at the last revision of every file that a Writer has made.
const exportKey = "spannerstore-export"

// manifestBucket is ours, and etcd passes over it. It contains the manifest under the file's revision. An etcd
// that is restored from the file keeps the bucket, but its later snapshots have other revisions.
var manifestBucket = []byte("spannerstore")

// Writer builds a database in etcd's snapshot format, in an unlinked file.
//
// It records no storage version, like one from before etcd 3.6, so that old and
// new releases both accept it.
type Writer struct {
	file     *spool.File
	added    int64
	manifest []byte
}

// NewWriter starts a snapshot in a directory, or in TMPDIR. The caller must call Close.
func NewWriter(directory string) (*Writer, error) {
	buckets := [][]byte{manifestBucket}
	for _, bucket := range etcdschema.AllBuckets {
		buckets = append(buckets, bucket.Name())
	}
	file, err := spool.Create(directory, buckets...)
	if err != nil {
		return nil, err
	}
	return &Writer{file: file}, nil
}

// Add stores entry as written at revision.
func (w *Writer) Add(entry table.Row, revision int64) error {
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

// SetManifest stores text that describes the keys, and is none of them.
func (w *Writer) SetManifest(text []byte) { w.manifest = text }

func (w *Writer) putMessage(bucket, key []byte, message proto.Message) error {
	encoded, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return w.file.Put(bucket, key, encoded)
}

// Finish makes revision the snapshot's current revision, marks all before it as
// compacted, and writes the snapshot to out, followed by its checksum.
func (w *Writer) Finish(revision int64, out io.Writer) error {
	at := mvcc.RevToBytes(mvcc.Revision{Main: revision}, mvcc.NewRevBytes())
	// etcdutl takes the revision from the last record, for its status and for
	// --bump-revision. A delete supplies one without adding a key.
	tombstone := &mvccpb.KeyValue{Key: []byte(exportKey)}
	if err := w.putMessage(etcdschema.Key.Name(), append(at, tombstoneMark), tombstone); err != nil {
		return err
	}
	for _, key := range [][]byte{etcdschema.ScheduledCompactKeyName, etcdschema.FinishedCompactKeyName} {
		if err := w.file.Put(etcdschema.Meta.Name(), key, at); err != nil {
			return err
		}
	}
	if err := w.file.Put(manifestBucket, at, w.manifest); err != nil {
		return err
	}
	hash := sha256.New()
	if _, err := w.file.WriteTo(io.MultiWriter(out, hash)); err != nil {
		return err
	}
	_, err := out.Write(hash.Sum(nil))
	return err
}

// Close frees the file.
func (w *Writer) Close() { w.file.Close() }
