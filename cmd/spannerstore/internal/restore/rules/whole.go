package rules

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// whole is the fourth rule.
func (j *Judge) whole(d *draft) string {
	j.noteMissingEndpoints(d)
	j.noteWebhooks(d)
	return cmp.Or(j.hasNamespaceAndDefinition(d), j.hasOwner(d), j.knowsOwners(d), j.claimHasVolume(d), j.volumeKeepsDisk(d), setKeepsClaims(d), j.addressesAreFree(d), j.helmAgrees(d))
}

// result is what the restore leaves at a key.
type result struct {
	action Action
	// existed is about the past, and exists about the time after the restore. An object that is being deleted does not count.
	existed, exists bool
	// uid is empty if it cannot be read.
	uid   types.UID
	depth int
}

func (j *Judge) resultAt(at stored.Location) result {
	if known, found := j.results[at]; found {
		return known
	}
	c := j.cluster.Case(at)
	// An owner outside the restore may have been revived by an earlier one.
	if live := c.Live.Meta().UID; live != "" {
		j.uids[KeptPart(live)] = live
	}
	// Objects that own each other find this entry, which ends the recursion. They return together.
	j.results[at] = result{existed: c.Past != nil, exists: true}
	verdict := j.Decide(c)
	object := verdict.leaves(c)
	j.results[at] = result{verdict.Action, c.Past != nil, object != nil && !object.Terminating(), object.Meta().UID, verdict.Depth}
	return j.results[at]
}

// objectAfter returns the object that the restore leaves at a key, or nil.
func (j *Judge) objectAfter(at stored.Location) *stored.Object {
	c := j.cluster.Case(at)
	return j.Decide(c).leaves(c)
}

func (v Verdict) leaves(c Case) *stored.Object {
	if v.Action == Delete {
		return nil
	}
	return cmp.Or(v.Write, c.Live)
}

// owner is an object without which a controller deletes another.
type owner struct {
	result
	at             stored.Location
	controls, gone bool
}

// ownersOf counts the account of a token and the Service of Endpoints among the owners.
// It takes an owner of an unknown kind to exist, as the garbage collector does.
func (j *Judge) ownersOf(at stored.Location, object *stored.Object) (owners []owner) {
	add := func(at stored.Location, uid types.UID, controls bool) {
		result := j.resultAt(at)
		replaced := uid != "" && result.uid != "" && !sameObject(result.uid, uid)
		owners = append(owners, owner{result, at, controls, !result.exists || replaced})
	}
	for _, reference := range object.Meta().OwnerReferences {
		if ownerAt, known := j.Catalog.LocateOwner(reference, at.Namespace); known {
			add(ownerAt, reference.UID, ptr.Deref(reference.Controller, false))
		} else {
			owners = append(owners, owner{})
		}
	}
	if at.Resource == stored.Secrets && object.Text("type") == string(corev1.SecretTypeServiceAccountToken) {
		annotations := object.Meta().Annotations
		add(stored.Location{Resource: stored.ServiceAccounts, Namespace: at.Namespace, Name: annotations[corev1.ServiceAccountNameKey]},
			types.UID(annotations[corev1.ServiceAccountUIDKey]), false)
	}
	if at.Resource == stored.Endpoints && object.MadeByCluster() {
		add(stored.Location{Resource: stored.Services, Namespace: at.Namespace, Name: at.Name}, "", true)
	}
	return owners
}

func isOwnedBy(object *stored.Object, uid types.UID) bool {
	return slices.ContainsFunc(object.Meta().OwnerReferences, func(owner metav1.OwnerReference) bool { return sameObject(owner.UID, uid) })
}

func anyGone(owners []owner) bool {
	return slices.ContainsFunc(owners, func(o owner) bool { return o.gone })
}

func (j *Judge) hasNamespaceAndDefinition(d *draft) string {
	if d.Action != Revive {
		return ""
	}
	for _, at := range d.NamespaceAndDefinition() {
		if result := j.resultAt(at); result.existed && !result.exists {
			return fmt.Sprintf("It needs %s, which is deleted or being deleted. Bring that back first, with %s.", at, j.command(at))
		}
	}
	return ""
}

// knowsOwners writes no new reference to an owner that cannot be looked up. If that is gone, the object would be deleted.
func (j *Judge) knowsOwners(d *draft) string {
	for _, owner := range d.Write.Meta().OwnerReferences {
		if !isOwnedBy(d.Live, owner.UID) && j.Catalog.HidesOwner(owner) {
			return "The definition of its owner's kind is encrypted, so whether the owner exists cannot be told. " + giveConfiguration
		}
	}
	return ""
}

func (j *Judge) hasOwner(d *draft) string {
	switch _, helmRevision := d.HelmRecord(); {
	case d.Action != Revive:
	case d.Write.Encrypted() && j.renews && helmRevision == 0:
		d.note("It is encrypted, so if an object with a new UID owned it, it will be deleted again. " + giveConfiguration)
	case d.Owner && keepsUID(d.Resource) && !j.KeepUIDs:
		d.note("It keeps its UID, which its volume or its tokens need. Restart kube-controller-manager, whose garbage collector remembers it as a deleted owner.")
	}
	owners := j.ownersOf(d.Location, d.Write)
	for _, owner := range owners {
		switch {
		case owner.action == Revert && d.Action == Revive && d.Resource == stored.Claims && !j.cluster.Case(owner.at).Live.Terminating():
			// A StatefulSet that got its replicas back first would make an empty claim.
		case owner.action == Revive, owner.action == Revert:
			d.follow(owner)
		case d.Action == Revert && isOwnedBy(d.Write, owner.uid) && !isOwnedBy(d.Live, owner.uid):
			d.NewOwners = append(d.NewOwners, Identity{owner.at, owner.uid})
		}
	}
	if d.Action != Revive || len(owners) == 0 || slices.ContainsFunc(owners, func(o owner) bool { return !o.gone }) {
		return ""
	}
	if orphan, err := d.Write.Edit(func(object *unstructured.Unstructured) { object.SetOwnerReferences(nil) }); err == nil {
		d.Write = orphan
	}
	switch first := owners[0]; {
	case first.exists:
		return fmt.Sprintf("It belonged to an earlier %s, so Kubernetes would delete it again.", first.at)
	case first.action == Leave || !first.existed:
		return fmt.Sprintf("It belongs to %s, which does not come back.", first.at)
	default:
		return fmt.Sprintf("It belongs to %s, which is gone. Bring that back first, with %s.", first.at, j.command(first.at))
	}
}
