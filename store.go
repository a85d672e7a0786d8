package spannerstore

import (
	"context"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// store is one resource's storage.Interface. Lists, watches and statistics have
// files of their own. No callback ever runs inside a Spanner transaction.
type store struct {
	backend  *Backend
	cluster  *engine.Cluster
	codec    *codec
	resource schema.GroupResource
	// newFunc is nil for a store that is never watched with bookmarks.
	newFunc func() runtime.Object
	hooks   Hooks
	// alive ends when the store is destroyed or the backend closed.
	alive    context.Context
	progress progressAudience
	sizes    atomic.Pointer[sizeEstimator]
}

var _ storage.Interface = (*store)(nil)

func (s *store) Versioner() storage.Versioner { return versioner }

func (s *store) ReadinessCheck() error { return s.backend.servable() }

func (s *store) CompactRevision() int64 { return int64(s.backend.engine.LastHeads().Floor) }

func (s *store) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	state, err := s.heads(ctx)
	if err != nil {
		return 0, s.translate(ctx, err)
	}
	s.hurryCache(state.Revision)
	return uint64(state.Revision), nil
}

// hurryCache is for a caller that is about to wait for the watch cache, which itself asks for progress only every 100 ms.
func (s *store) hurryCache(to revision.Revision) {
	s.backend.engine.Await(to)
	s.progress.each(func(sub *subscription) { sub.reportProgressUpTo(to) })
}

func (s *store) RequestWatchProgress(context.Context) error {
	s.progress.each((*subscription).reportProgress)
	return nil
}

func (s *store) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "Get", key)
	defer end()
	if err := s.requireRevision(ctx, opts.ResourceVersion); err != nil {
		return err
	}
	row, err := s.read(ctx, key)
	if err == nil && row == nil && !opts.IgnoreNotFound {
		row, err = s.confirmAbsence(ctx, key)
	}
	switch {
	case err != nil:
		return err
	case row == nil:
		return runtime.SetZeroValue(out)
	}
	_, err = s.open(ctx, row, out)
	if isCorrupt(err) {
		return storage.NewCorruptObjError(key, err)
	}
	return err
}

// requireRevision refuses a minimum that the database has not reached.
func (s *store) requireRevision(ctx context.Context, resourceVersion string) error {
	minimum, err := parseRevision(resourceVersion)
	if err != nil {
		return invalidGetVersion(err)
	}
	if minimum <= s.backend.engine.LastHeads().Revision {
		return nil
	}
	state, err := s.heads(ctx)
	if err == nil {
		err = minimum.CheckNotAfter(state.Revision)
	}
	return s.translate(ctx, err)
}

func (s *store) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "Create", key)
	defer end()
	if version, err := versioner.ObjectResourceVersion(object); err == nil && version != 0 {
		return storage.ErrResourceVersionSetOnCreate
	}
	plain, err := s.codec.encode(object)
	if err != nil {
		return err
	}
	result, err := s.put(ctx, "create", key, version{revision: kv.Absent}, plain, ttl)
	switch {
	case err != nil:
		return err
	case !result.Applied:
		return storage.NewKeyExistsError(key, 0)
	case out == nil:
		return nil
	}
	return s.codec.decodeInto(plain, result.Revision, out)
}

func (s *store) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validate storage.ValidateObjectFunc, cached runtime.Object, opts storage.DeleteOptions) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "Delete", key)
	defer end()
	target := &target{store: s, key: key, corrupt: opts.ExpectTransformOrDecodeError && s.codec.reportsCorruption}
	if target.corrupt {
		cached = nil
	}
	if err := target.begin(ctx, out, cached); err != nil {
		return err
	}
	for {
		refusal := preconditions.Check(key, target.object)
		if refusal == nil {
			refusal = validate(ctx, target.object)
		}
		if refusal != nil {
			if err := target.reconsider(ctx, refusal); err != nil {
				return err
			}
			continue
		}
		met, err := target.deleteOnce(ctx, out)
		if met == nil {
			return err
		}
		if err := target.moveOn(ctx, met); err != nil {
			return err
		}
	}
}

func (s *store) GuaranteedUpdate(ctx context.Context, key string, out runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, cached runtime.Object) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "GuaranteedUpdate", key)
	defer end()
	target := &target{store: s, key: key, optional: ignoreNotFound}
	if err := target.begin(ctx, out, cached); err != nil {
		return err
	}
	for {
		updated, ttl, refusal := target.update(preconditions, tryUpdate)
		if refusal != nil {
			if err := target.reconsider(ctx, refusal); err != nil {
				return err
			}
			continue
		}
		met, err := target.updateOnce(ctx, updated, ttl, out)
		if met == nil {
			return err
		}
		if err := target.moveOn(ctx, met); err != nil {
			return err
		}
	}
}

func (s *store) heads(ctx context.Context) (*kv.Heads, error) {
	started := time.Now()
	state, err := s.backend.engine.Heads(ctx)
	s.observe(ctx, "getCurrentResourceVersion", started, err)
	return state, err
}

func (s *store) read(ctx context.Context, key string) (*table.Row, error) {
	started := time.Now()
	row, err := s.cluster.Get(ctx, key)
	s.observe(ctx, "get", started, err)
	return row, s.translate(ctx, err)
}

func (s *store) put(ctx context.Context, verb, key string, old version, plain []byte, ttl uint64) (kv.Result, error) {
	stored, err := s.codec.seal(ctx, key, plain)
	if err != nil {
		return kv.Result{}, err
	}
	if limit := s.backend.config.MaxObjectBytes; limit != 0 && table.EtcdRequestBytes(key, stored) > limit {
		return kv.Result{}, tooLarge(fmt.Errorf("the stored object, with its key, is larger than the limit of %d bytes", limit))
	}
	return s.write(ctx, verb, kv.Write{Key: key, Expect: old.revision, Value: stored, TTL: kv.Seconds(ttl), Replaces: len(old.plain)})
}

func (s *store) write(ctx context.Context, verb string, write kv.Write) (kv.Result, error) {
	started := time.Now()
	traceEvent(ctx, "About to commit")
	result, err := s.cluster.Write(ctx, write)
	traceEvent(ctx, "Commit finished")
	if result.Applied && !write.Delete && write.Expect != kv.Absent && s.progress.hasMembers() {
		s.backend.engine.HoldAnswer(ctx, write.Key, result.Revision, true)
	}
	counted := err
	if err == nil && !result.Applied {
		counted = conflictMetric()
	}
	s.observe(ctx, verb, started, counted)
	return result, s.translate(ctx, err)
}

// version is an object with the bytes and revision that it came from.
type version struct {
	object   runtime.Object
	revision revision.Revision
	plain    []byte
	// stale bytes are rewritten even by an update that changes nothing.
	stale bool
}

// open decrypts and decodes a row into object.
func (s *store) open(ctx context.Context, row *table.Row, object runtime.Object) (version, error) {
	plain, stale, err := s.codec.unseal(ctx, row.Key, row.Value)
	if err != nil {
		return version{}, storage.NewInternalError(err)
	}
	return version{object: object, revision: row.Revision, plain: plain, stale: stale}, s.codec.decodeInto(plain, row.Revision, object)
}

// emptyLike returns a constructor of empty objects of out's type.
func emptyLike(out runtime.Object) (func() runtime.Object, error) {
	pointee, err := conversion.EnforcePtr(out)
	if err != nil {
		return nil, fmt.Errorf("the output object must be a pointer: %w", err)
	}
	if unstructured, ok := out.(runtime.Unstructured); ok {
		return func() runtime.Object { return unstructured.NewEmptyInstance() }, nil
	}
	return func() runtime.Object { return reflect.New(pointee.Type()).Interface().(runtime.Object) }, nil
}
