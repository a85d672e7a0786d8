package restore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/past"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
)

// owners keeps the garbage collector from undoing a restore. Until it restarts,
// it remembers the UID of each deleted object that had dependents, and takes that owner
// for gone whenever it examines one of them, without asking again. So such an object comes back under a new
// UID, or under its successor's if it has been created again, and references
// follow. That also makes a second run agree with the first. Other objects keep their bytes.
type owners struct {
	// renewed maps old UIDs to those that will stand for them.
	renewed map[types.UID]types.UID
	// returning has the owners that the restore writes, each with its own owners.
	returning map[types.UID][]metav1.OwnerReference
	// gone has those that neither exist nor return.
	gone sets.Set[types.UID]
}

// changedObject is an object whose past differs from its present.
type changedObject struct {
	// Successor is the UID that its key has now, if any.
	UID, Successor types.UID
	Owners         []metav1.OwnerReference
}

// ownerSearch keeps what follows the size of the history in temporary files.
type ownerSearch struct {
	*comparison
	owners
	// changed has a changedObject for each key. named has every UID that an object names
	// as its owner, and visited those that have been looked up.
	changed, named, visited *spool.Map
	anyDeleted              bool
}

func findOwners(ctx context.Context, history *past.History, differences *comparison) (*owners, error) {
	s := &ownerSearch{comparison: differences, owners: owners{
		renewed: map[types.UID]types.UID{}, returning: map[types.UID][]metav1.OwnerReference{}, gone: sets.New[types.UID](),
	}}
	for _, file := range []**spool.Map{&s.changed, &s.named, &s.visited} {
		var err error
		if *file, err = spool.New(); err != nil {
			return nil, err
		}
		defer (*file).Close()
	}
	if err := s.each(ctx, s.noteChange); err != nil {
		return nil, err
	}
	if s.anyDeleted && !s.KeepUIDs {
		if err := s.noteFormerOwners(ctx, history); err != nil {
			return nil, err
		}
	}
	if err := s.eachChanged(s.renew); err != nil {
		return nil, err
	}
	return &s.owners, s.eachChanged(func(key string, object changedObject) error { return s.lookUpOwners(ctx, key, object) })
}

// noteFormerOwners looks at the whole cluster's changes. The collector deleted or changed
// the dependents that it knew, and they may be outside the request, or newer than its time.
func (s *ownerSearch) noteFormerOwners(ctx context.Context, history *past.History) error {
	inCluster := func(key string) bool { return strings.HasPrefix(key, s.Prefix) }
	note := func(change past.Change) error { return s.noteOwnersOf(change.Previous) }
	err := history.Changes(ctx, s.At, inCluster, note)
	// Versions can be kept for longer than the stream.
	if refusal, refused := errors.AsType[*past.OutOfReachError](err); refused {
		return history.Changes(ctx, revision.FromTime(refusal.Earliest).Last(), inCluster, note)
	}
	return err
}

func (s *ownerSearch) noteChange(key string, then, now *past.Row) error {
	if then == nil || now != nil && bytes.Equal(then.Value, now.Value) {
		return nil
	}
	metadata := readable(then.Value)
	object := changedObject{UID: metadata.UID, Owners: metadata.OwnerReferences}
	if now != nil {
		object.Successor = readable(now.Value).UID
		if err := s.noteOwnersOf(now.Value); err != nil {
			return err
		}
	}
	s.anyDeleted = s.anyDeleted || object.UID != "" && object.UID != object.Successor
	encoded, err := json.Marshal(object)
	if err != nil {
		return err
	}
	if err := s.changed.Put(key, encoded); err != nil {
		return err
	}
	return s.noteOwnersOf(then.Value)
}

// readable returns empty metadata for a value that cannot be read.
func readable(value []byte) *metav1.PartialObjectMetadata {
	if metadata, err := stored.MetadataOf(value); err == nil {
		return metadata
	}
	return &metav1.PartialObjectMetadata{}
}

func (s *ownerSearch) noteOwnersOf(value []byte) error {
	for _, owner := range readable(value).OwnerReferences {
		if !s.named.Has(spoolKey(owner.UID)) {
			if err := s.named.Put(spoolKey(owner.UID), nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// spoolKey is never empty or too long, whatever a client wrote as a UID.
func spoolKey(uid types.UID) string { return "/" + string(uid[:min(len(uid), 256)]) }

func (s *ownerSearch) eachChanged(visit func(key string, object changedObject) error) error {
	for key, encoded := range s.changed.All() {
		var object changedObject
		if err := json.Unmarshal(encoded, &object); err != nil {
			return err
		}
		if err := visit(key, object); err != nil {
			return err
		}
	}
	return nil
}

func (s *ownerSearch) renew(_ string, object changedObject) error {
	if object.UID == "" || !s.named.Has(spoolKey(object.UID)) && !s.named.Has(spoolKey(object.Successor)) {
		return nil
	}
	s.returning[object.UID] = object.Owners
	switch {
	case s.KeepUIDs, object.UID == object.Successor:
	case object.Successor != "":
		s.renewed[object.UID] = object.Successor
	default:
		s.renewed[object.UID] = uuid.NewUUID()
	}
	return nil
}

// lookUpOwners finds what has become of the owners that the request does not cover.
func (s *ownerSearch) lookUpOwners(ctx context.Context, key string, object changedObject) error {
	for _, owner := range object.Owners {
		if _, returns := s.returning[owner.UID]; returns || s.visited.Has(spoolKey(owner.UID)) {
			continue
		}
		if err := s.visited.Put(spoolKey(owner.UID), nil); err != nil {
			return err
		}
		ownerKey, known := s.Catalog.KeyOfOwner(owner, s.locate(key).Namespace)
		if !known || s.covers(s.Prefix+ownerKey) {
			continue
		}
		now, err := s.now.Get(ctx, s.Prefix+ownerKey)
		if err != nil {
			return err
		}
		if now == nil {
			s.gone.Insert(owner.UID)
			continue
		}
		switch successor := readable(now.Value).UID; {
		case successor == "", successor == owner.UID:
		case s.KeepUIDs:
			s.gone.Insert(owner.UID)
		default:
			s.renewed[owner.UID] = successor
		}
	}
	return nil
}

func (o *owners) willExist(owner metav1.OwnerReference) bool { return !o.gone.Has(owner.UID) }

func (o *owners) replacement(uid types.UID) types.UID { return o.renewed[uid] }

// rewrite returns value as it will be written.
func (o *owners) rewrite(value []byte) []byte {
	if len(o.renewed) == 0 {
		return value
	}
	rewritten := stored.ReplaceUIDs(value, o.replacement)
	// An object can be named for a UID, and its name must go on matching its key.
	if !bytes.Equal(rewritten, value) && readable(rewritten).Name != readable(value).Name {
		return value
	}
	return rewritten
}

// yieldTo gives the dependents of an owner to the object that took its key after the plan.
func (o *owners) yieldTo(successor, planned []byte) {
	if old, uid := readable(planned).UID, readable(successor).UID; o.renewed[old] != "" && uid != "" {
		o.renewed[old] = uid
	}
}
