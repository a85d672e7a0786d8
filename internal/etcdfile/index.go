package etcdfile

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/spool"
)

const (
	// indexBatchBytes bounds the memory of an indexBatch, in which each key takes about indexEntryBytes more than its own.
	indexBatchBytes = 32 << 20
	indexEntryBytes = 100
)

// indexBatch gathers keys, to add them to the index in order. In the file's order, each would rewrite a page.
type indexBatch struct {
	index *spool.Map
	// newest has the revision of each key's latest version.
	newest map[string][]byte
	bytes  int
}

func (b *indexBatch) add(key string, revisionKey []byte) error {
	if _, known := b.newest[key]; !known {
		b.bytes += len(key) + indexEntryBytes
	}
	b.newest[key] = bytes.Clone(revisionKey)
	if b.bytes < indexBatchBytes {
		return nil
	}
	return b.flush()
}

func (b *indexBatch) flush() (err error) {
	for _, key := range slices.Sorted(maps.Keys(b.newest)) {
		if mvcc.IsTombstone(b.newest[key]) {
			err = b.index.Delete(key)
		} else {
			err = b.index.Put(key, b.newest[key])
		}
		if err != nil {
			return err
		}
	}
	clear(b.newest)
	b.bytes = 0
	return nil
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
	batch := indexBatch{index: r.index, newest: map[string][]byte{}}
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
		// etcdutl's --bump-revision leaves a version with no key.
		if len(version.Key) == 0 {
			return nil
		}
		return batch.add(indexKey(version.Key), revisionKey)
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
	return batch.flush()
}
