package spannerstore

import (
	"bytes"
	"context"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/table"
)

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

// target is what an update or a delete believes its key to contain.
type target struct {
	store *store
	key   string
	// optional takes a missing key for an empty object.
	optional bool
	// corrupt requires bytes that cannot be read, and leaves the object nil.
	corrupt   bool
	newObject func() runtime.Object

	version
	// hinted is true while version is the caller's cached object. It saves a read,
	// but may be out of date, so only a write that succeeds confirms it.
	hinted bool
}

func (t *target) begin(ctx context.Context, out, cached runtime.Object) (err error) {
	if t.newObject, err = emptyLike(out); err != nil {
		return err
	}
	if cached == nil {
		return t.refresh(ctx)
	}
	resourceVersion, err := versioner.ObjectResourceVersion(cached)
	if err != nil {
		return fmt.Errorf("reading the cached object's resource version: %w", err)
	}
	t.version, t.hinted = version{object: cached, revision: toRevision(resourceVersion)}, true
	if t.plain, err = t.store.codec.encode(cached); err != nil {
		return err
	}
	return versioner.UpdateObject(cached, resourceVersion)
}

func (t *target) refresh(ctx context.Context) error {
	row, err := t.store.read(ctx, t.key)
	if err != nil {
		return err
	}
	return t.adopt(ctx, row)
}

// adopt takes the key's current row, which is nil if there is none.
func (t *target) adopt(ctx context.Context, row *table.Row) (err error) {
	t.hinted = false
	if row == nil {
		if !t.optional {
			return t.store.notFound(ctx, t.key)
		}
		t.version = version{object: t.newObject()}
		return runtime.SetZeroValue(t.object)
	}
	t.version, err = t.store.open(ctx, row, t.newObject())
	if !t.corrupt || err != nil && !isDamage(err) {
		return err
	}
	if err == nil {
		return storage.NewInvalidObjError(t.key, "unsafe deletion is not allowed because the object is decodable from storage")
	}
	t.version = version{revision: row.Revision}
	return nil
}

// reconsider returns refusal, unless it was based on a cached object that proves out of date.
func (t *target) reconsider(ctx context.Context, refusal error) error {
	if !t.hinted {
		return refusal
	}
	hint := t.revision
	if err := t.refresh(ctx); err != nil {
		return err
	}
	if t.revision == hint {
		return refusal
	}
	return nil
}

func (t *target) update(preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc) (updated runtime.Object, ttl uint64, err error) {
	if err := preconditions.Check(t.key, t.object); err != nil {
		return nil, 0, err
	}
	updated, newTTL, err := tryUpdate(t.object, storage.ResponseMeta{ResourceVersion: uint64(t.revision)})
	if newTTL != nil {
		ttl = *newTTL
	}
	return updated, ttl, err
}

// conflict is why one round of an update or a delete had no effect.
type conflict struct {
	// current is the row that the write met, or nil if there was none.
	current *table.Row
	// adopted means that nothing was sent: the cached object proved out of date, and has been replaced.
	adopted bool
}

// moveOn prepares the round after a conflict.
func (t *target) moveOn(ctx context.Context, met *conflict) error {
	if met.adopted {
		return nil
	}
	return t.adopt(ctx, met.current)
}

// updateOnce stores updated and fills out, unless the key has changed since the version.
func (t *target) updateOnce(ctx context.Context, updated runtime.Object, ttl uint64, out runtime.Object) (*conflict, error) {
	codec := t.store.codec
	plain, err := codec.encode(updated)
	if err != nil {
		return nil, err
	}
	if t.hinted && bytes.Equal(plain, t.plain) {
		// Only the stored bytes can show that there is nothing to write.
		if err := t.refresh(ctx); err != nil {
			return nil, err
		}
		if !bytes.Equal(plain, t.plain) {
			return &conflict{adopted: true}, nil
		}
	}
	if !t.stale && bytes.Equal(plain, t.plain) {
		return nil, codec.decodeInto(plain, t.revision, out)
	}
	result, err := t.store.put(ctx, "update", t.key, t.version, plain, ttl)
	switch {
	case err != nil:
		return nil, err
	case !result.Applied:
		return &conflict{current: result.Current}, nil
	}
	return nil, codec.decodeInto(plain, result.Revision, out)
}

// deleteOnce deletes the version and fills out, unless the key has changed since.
func (t *target) deleteOnce(ctx context.Context, out runtime.Object) (*conflict, error) {
	result, err := t.store.write(ctx, "delete", table.Write{Key: t.key, Expect: t.revision, Delete: true, Replaces: len(t.plain)})
	switch {
	case err != nil:
		return nil, err
	case !result.Applied:
		return &conflict{current: result.Current}, nil
	case t.corrupt:
		return nil, nil
	}
	return nil, t.store.codec.decodeInto(t.plain, result.Revision, out)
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
