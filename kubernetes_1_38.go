//go:build kubernetes1.38

package spannerstore

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/table"
)

// This file and its twin contain all that differs between the two minors of k8s.io/apiserver.

func compressionRuleOf(config storagebackend.ConfigForResource) compressionRule {
	return compressionRule{enabled: config.CompressionRule.Algorithm.String() == "Deflate", leastBytes: config.CompressionRule.MinSize}
}

func omitsPrevious(opts storage.ListOptions) bool { return opts.WatchWithoutPrevKV }

func invalidGetVersion(err error) error { return err }

// conflictMetric is the error that a conflict is counted with.
func conflictMetric() error { return etcdmetrics.ErrTransactionConflict }

// notFound carries a revision that was current just after the key was found missing.
func (s *store) notFound(ctx context.Context, key string) error {
	heads, err := s.backend.engine.ReadRevisions(ctx)
	if err != nil {
		return s.translate(ctx, err)
	}
	return storage.NewKeyNotFoundError(key, int64(heads.Revision))
}

// confirmAbsence follows a get that found nothing. It returns the row after all, or the error.
// A caller may watch from the error's revision, so the key must be missing at exactly that one.
// Only a miss pays for this, as a read of the heads waits for every commit in flight.
func (s *store) confirmAbsence(ctx context.Context, key string) (*table.Row, error) {
	started := time.Now()
	row, current, err := s.cluster.GetWithRevision(ctx, key)
	s.observe(ctx, "get", started, err)
	if err != nil || row != nil {
		return row, s.translate(ctx, err)
	}
	return nil, storage.NewKeyNotFoundError(key, int64(current))
}

// UpdateOnce is one round of GuaranteedUpdate, for the watch cache's own loop.
func (s *store) UpdateOnce(ctx context.Context, key string, from *storage.ObjState, updated runtime.Object, ttl uint64,
	out runtime.Object, ignoreNotFound bool) (*storage.ObjState, error) {
	target, err := s.targetAt(key, from, out)
	if err != nil {
		return nil, err
	}
	ctx, end := s.trace(ctx, "UpdateOnce", target.key)
	defer end()
	target.optional = ignoreNotFound
	met, err := target.updateOnce(ctx, updated, ttl, out)
	switch {
	case err != nil:
		return nil, err
	case met != nil && met.adopted:
		return target.state(), storage.NewResourceVersionConflictsError(target.key, int64(target.revision))
	case met != nil:
		return nil, s.conflict(ctx, target.key)
	case target.hinted || from.FromStorage:
		return from, nil
	default:
		return target.state(), nil
	}
}

// DeleteOnce is one round of Delete, for the watch cache's own loop.
func (s *store) DeleteOnce(ctx context.Context, key string, from *storage.ObjState, out runtime.Object) error {
	target, err := s.targetAt(key, from, out)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "DeleteOnce", target.key)
	defer end()
	met, err := target.deleteOnce(ctx, out)
	if met != nil {
		return s.conflict(ctx, target.key)
	}
	return err
}

// conflict carries the current revision, which the caller then waits for. etcd's reply
// to a write includes it, so the metrics do not count this read as a request.
func (s *store) conflict(ctx context.Context, key string) error {
	heads, err := s.backend.engine.ReadRevisions(ctx)
	if err != nil {
		return s.translate(ctx, err)
	}
	s.backend.broadcaster.HurryCaches(s.directory, heads.Revision)
	return storage.NewResourceVersionConflictsError(key, int64(heads.Revision))
}

func (s *store) targetAt(key string, from *storage.ObjState, out runtime.Object) (t *target, err error) {
	t = &target{store: s}
	if t.key, err = s.codec.storageKey(key, false); err != nil {
		return nil, err
	}
	t.version = version{object: from.Obj, revision: toRevision(uint64(from.Rev)), plain: from.Data, stale: from.Stale}
	t.hinted = !from.FromStorage
	t.newObject, err = emptyLike(out)
	return t, err
}

// state describes a version that has been read.
func (t *target) state() *storage.ObjState {
	return &storage.ObjState{
		Obj: t.object, Meta: &storage.ResponseMeta{ResourceVersion: uint64(t.revision)}, Rev: int64(t.revision),
		Data: t.plain, Current: true, FromStorage: true, Stale: t.stale,
	}
}
