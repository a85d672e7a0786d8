package spannerstore

import (
	"bytes"
	"context"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// store is one resource's storage.Interface. Lists, watches and statistics have
// files of their own. No callback ever runs inside a Spanner transaction.
type store struct {
	backend  *Backend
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

func (s *store) CompactRevision() int64 { return int64(s.backend.kv.LastHeads().Floor) }

func (s *store) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	state, err := s.heads(ctx)
	if err != nil {
		return 0, s.translate(ctx, err)
	}
	// The caller is about to wait for the watch cache to get here, and the cache
	// asks for progress only every 100 ms.
	s.backend.feed.Await(state.Revision)
	s.progress.each(func(sub *subscription) { sub.reportProgressUpTo(state.Revision) })
	return uint64(state.Revision), nil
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
	switch {
	case err != nil:
		return err
	case row == nil && opts.IgnoreNotFound:
		return runtime.SetZeroValue(out)
	case row == nil:
		return storage.NewKeyNotFoundError(key, 0)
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
		return badResourceVersion(err)
	}
	if minimum <= s.backend.kv.LastHeads().Revision {
		return nil
	}
	state, err := s.heads(ctx)
	if err == nil && minimum > state.Revision {
		err = &kv.FutureRevisionError{Requested: minimum, Current: state.Revision}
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
		result, err := s.write(ctx, "delete", kv.Write{Key: key, Expect: target.revision, Delete: true, Replaces: len(target.plain)})
		switch {
		case err != nil:
			return err
		case result.Applied && target.corrupt:
			return nil
		case result.Applied:
			return s.codec.decodeInto(target.plain, result.Revision, out)
		}
		if err := target.adopt(ctx, result.Current); err != nil {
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
		plain, err := s.codec.encode(updated)
		if err != nil {
			return err
		}
		if target.hinted && bytes.Equal(plain, target.plain) {
			// Only the stored bytes can show that there is nothing to write.
			if err := target.refresh(ctx); err != nil {
				return err
			}
			if !bytes.Equal(plain, target.plain) {
				continue
			}
		}
		if !target.stale && bytes.Equal(plain, target.plain) {
			return s.codec.decodeInto(plain, target.revision, out)
		}
		result, err := s.put(ctx, "update", key, target.version, plain, ttl)
		if err != nil {
			return err
		}
		if result.Applied {
			return s.codec.decodeInto(plain, result.Revision, out)
		}
		if err := target.adopt(ctx, result.Current); err != nil {
			return err
		}
	}
}

func (s *store) heads(ctx context.Context) (*kv.Heads, error) {
	started := time.Now()
	state, err := s.backend.kv.Heads(ctx)
	s.observe(ctx, "getCurrentResourceVersion", started, err)
	return state, err
}

func (s *store) read(ctx context.Context, key string) (*table.Row, error) {
	started := time.Now()
	row, err := s.backend.kv.Get(ctx, key)
	s.observe(ctx, "get", started, err)
	return row, s.translate(ctx, err)
}

func (s *store) put(ctx context.Context, verb, key string, old version, plain []byte, ttl uint64) (kv.Result, error) {
	stored, err := s.codec.seal(ctx, key, plain)
	if err != nil {
		return kv.Result{}, err
	}
	return s.write(ctx, verb, kv.Write{Key: key, Expect: old.revision, Value: stored, TTL: kv.Seconds(ttl), Replaces: len(old.plain)})
}

func (s *store) write(ctx context.Context, verb string, write kv.Write) (kv.Result, error) {
	started := time.Now()
	traceEvent(ctx, "About to commit")
	result, err := s.backend.kv.Write(ctx, write)
	traceEvent(ctx, "Commit finished")
	s.observe(ctx, verb, started, err)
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
