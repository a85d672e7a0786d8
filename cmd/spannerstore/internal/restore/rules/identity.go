package rules

import (
	"cmp"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// keptLength covers 60 random bits of a UUID.
const keptLength = len("01234567-0123-4567")

// KeptPart is the part of a UID that an object keeps when a restore gives it a new one.
// So a second restore can distinguish an object that the first revived from one that was made again.
func KeptPart(uid types.UID) string { return string(uid[:min(len(uid), keptLength)]) }

func renewed(uid types.UID) types.UID {
	return types.UID(KeptPart(uid)) + uuid.NewUUID()[keptLength:]
}

func sameObject(a, b types.UID) bool { return KeptPart(a) == KeptPart(b) }

// madeAgain reports whether the live object is another than the past one. Where encryption hides the UIDs, history decides.
func (c Case) madeAgain() bool {
	switch {
	case c.Past == nil || c.Live == nil:
		return false
	case c.Past.Encrypted() || c.Live.Encrypted():
		return c.Recreated && !c.sameBytes()
	default:
		return c.Past.Readable() && c.Live.Readable() && !sameObject(c.Past.Meta().UID, c.Live.Meta().UID)
	}
}

// madeWhenMissing reports whether Kubernetes makes such an object by itself, with nothing of people's in it.
// One that has an owner, or that stands for a machine or a disk, is more than a blank copy of the one before it.
func madeWhenMissing(resource stored.Resource, live *stored.Object) bool {
	return live.IsDefaultAccount() || live.MadeByCluster() && len(live.Meta().OwnerReferences) == 0 && bindings[resource] == nil
}

// Refilled puts the contents of a revived object into a blank one that Kubernetes has made at its key
// since the plan. It returns nil if the live object is anything else.
func Refilled(resource stored.Resource, revived, live *stored.Object) *stored.Object {
	if !madeWhenMissing(resource, live) || live.Terminating() || !revived.Readable() {
		return nil
	}
	refilled, _ := reverted(Case{Location: stored.Location{Resource: resource}, Live: live}, revived, live, false) // The next plan gives the reason.
	return refilled
}

// identity is the first rule.
func identity(d *draft) string {
	const objection = "It was deleted and made again, so it is another object, which others may rely on."
	switch {
	case !d.madeAgain(), d.Past.Readable() && madeWhenMissing(d.Resource, d.Live):
		return ""
	case d.selectsOtherPods():
		d.Write = nil
		return "It was deleted and made again with another selector, which no update can change. Delete it with kubectl, and then run this again."
	case d.Remade && d.Past.Readable() && d.Live.Readable() && !isTiedToItsUID(d.Resource):
		return ""
	case (d.Forced || d.Remade) && (d.Past.Encrypted() || d.Live.Encrypted()):
		d.Write = nil
		return objection + " Its UID cannot be kept while it is encrypted. " + giveConfiguration
	default:
		return objection
	}
}

// selectsOtherPods reports whether the past's contents would make a workload abandon the Pods that it is running.
func (c Case) selectsOtherPods() bool {
	selector := func(object *stored.Object) stored.Map {
		return stored.Field[stored.Map](object.Fields(), "spec", "selector")
	}
	isWorkload := func(object *stored.Object) bool { return strings.HasPrefix(object.Meta().APIVersion, "apps/") }
	return isWorkload(c.Past) && isWorkload(c.Live) && !reflect.DeepEqual(selector(c.Past), selector(c.Live))
}

// isTiedToItsUID reports whether one object's contents may not fit another of the same name, as they refer to a UID, a disk or a machine.
func isTiedToItsUID(resource stored.Resource) bool {
	return bindings[resource] != nil || resource == stored.Jobs || resource == stored.ServiceAccounts || resource.ContainsObjects()
}

// keepsUID reports whether a resource's UIDs are recorded where a restore cannot change them: in a signed token, or with a volume's disk.
func keepsUID(resource stored.Resource) bool {
	return resource == stored.ServiceAccounts || resource == stored.Claims
}

// Prepare chooses the UID that an object will have, so that references to it can follow, and notes a Service's addresses.
//
// Until it restarts, the garbage collector remembers the UID of each deleted owner, and takes that
// owner for gone whenever it examines a dependent. So an owner comes back under a new UID.
func (j *Judge) Prepare(c Case) {
	if c.Resource == stored.Services {
		j.oldAddresses.Insert(addressesOf(c.Past)...)
	}
	past := c.Past.Meta().UID
	switch live := c.Live.Meta().UID; {
	case past == "":
	case c.Live != nil:
		if live != past && sameObject(live, past) {
			j.uids[KeptPart(past)] = live
		}
	case !c.Owner || j.Decide(c).Action != Revive:
	case j.KeepUIDs || keepsUID(c.Resource):
		j.uids[KeptPart(past)] = past
	default:
		j.uids[KeptPart(past)] = renewed(past)
		j.renews = true
	}
}

// withNewUIDs returns an object with the UIDs that it and those it refers to will have.
func (j *Judge) withNewUIDs(object *stored.Object) *stored.Object {
	if object == nil || len(j.uids) == 0 {
		return object
	}
	replaced, _ := object.WithUIDs(func(uid types.UID) types.UID { return j.uids[KeptPart(uid)] }) // What cannot be edited stays as it is.
	return cmp.Or(replaced, object)
}
