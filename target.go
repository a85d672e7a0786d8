package spannerstore

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/table"
)

// target is what an update or a delete believes its key to hold.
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
	// but may be out of date, so only a successful write may rest on it.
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
			return storage.NewKeyNotFoundError(t.key, 0)
		}
		t.version = version{object: t.newObject()}
		return runtime.SetZeroValue(t.object)
	}
	t.version, err = t.store.open(ctx, row, t.newObject())
	if !t.corrupt {
		return err
	}
	if err == nil {
		return storage.NewInvalidObjError(t.key, "unsafe deletion is not allowed because the object is decodable from storage")
	}
	t.version = version{revision: row.Revision}
	return nil
}

// reconsider returns refusal, unless that rested on a hint which proves out of date.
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
