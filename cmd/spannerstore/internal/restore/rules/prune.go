package rules

import (
	"cmp"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// decideNewer holds the rules against the deletion of an object that did not exist then.
func (j *Judge) decideNewer(c Case) Verdict {
	switch {
	case !j.Prune && c.Live.MadeByCluster():
		return Verdict{}
	case !j.Prune:
		return Verdict{Action: Leave, Reason: "It is newer. --prune deletes what is newer."}
	}
	d := &draft{Case: c, Verdict: Verdict{Action: Delete}}
	objection := cmp.Or(standsForHardware(c), j.ownsData(c), j.ownsOlderObjects(d), j.neededByCluster(c), j.holdsObjects(c), j.helmCanForget(d))
	if objection != "" && !c.Forced {
		return Verdict{Action: Leave, Reason: objection}
	}
	if objection != "" {
		d.note("Overridden: " + objection)
	}
	for _, owner := range j.ownersOf(c.Location, c.Live) {
		if owner.action == Delete {
			d.follow(owner)
		}
	}
	if c.Resource == stored.Services {
		d.note(portsNote(c.Live, nil))
		d.MakesWay = j.oldAddresses.HasAny(addressesOf(c.Live)...)
	}
	return d.Verdict
}

func standsForHardware(c Case) string {
	switch {
	case c.Live.Sealed() && c.Resource != stored.Secrets && c.Resource != stored.ConfigMaps:
		return "It is newer, but encrypted, so what depends on it cannot be told. " + giveConfiguration
	case c.Resource == stored.Nodes:
		return "It is newer, but stands for a machine. Drain it, and delete it with kubectl."
	case c.Resource == stored.Claims && volumeOf(c.Live).Name != "", c.Resource == stored.Volumes && isBound(c.Live):
		return "It is newer, but bound, and may hold data. If that can go, delete the claim with kubectl."
	}
	return ""
}

// ownsData keeps the garbage collector from doing what standsForHardware refuses. A Pod's claims are meant to go with it.
func (j *Judge) ownsData(c Case) string {
	if j.claimOwners == nil {
		j.claimOwners = sets.New[types.UID]()
		for at, claim := range j.cluster.Live(stored.Claims.Path + "/") {
			if volumeOf(claim).Name != "" {
				j.addOwners(j.claimOwners, at.Namespace, claim.Meta().OwnerReferences, "Pod")
			}
		}
	}
	if j.claimOwners.Has(c.Live.Meta().UID) {
		return "It is newer, but owns a bound claim, which would be deleted with it. If that can go, delete it with kubectl."
	}
	return ""
}

// adoption is an owner that an object has been given since.
type adoption struct {
	object stored.Location
	owner  types.UID
}

// ownsOlderObjects keeps the garbage collector from deleting what existed then. The restore has to free that from its new owner first.
func (j *Judge) ownsOlderObjects(d *draft) string {
	if j.adoptions == nil {
		j.findAdoptions()
	}
	for _, adopted := range j.adoptions[d.Live.Meta().UID] {
		if isOwnedBy(j.outcome(adopted.object), adopted.owner) {
			return fmt.Sprintf("It is newer, but owns %s, which is older and would be deleted with it. Delete it with `kubectl delete --cascade=orphan`.", adopted.object.Arguments())
		}
		d.Needs = append(d.Needs, adopted.object)
	}
	return ""
}

// findAdoptions files each adoption under the new owner, and under all the owners above that.
func (j *Judge) findAdoptions() {
	j.adoptions = map[types.UID][]adoption{}
	for c := range j.cluster.Cases("") {
		if c.Past == nil || c.sameBytes() || c.madeAgain() {
			continue
		}
		for _, owner := range c.Live.Meta().OwnerReferences {
			if isOwnedBy(c.Past, owner.UID) {
				continue
			}
			above := sets.New[types.UID]()
			j.addOwners(above, c.Namespace, []metav1.OwnerReference{owner})
			for uid := range above {
				j.adoptions[uid] = append(j.adoptions[uid], adoption{c.Location, owner.UID})
			}
		}
	}
}

// addOwners adds the owners of an object in a namespace, and theirs. It does not go past an owner of the excepted kinds.
func (j *Judge) addOwners(found sets.Set[types.UID], namespace string, owners []metav1.OwnerReference, except ...string) {
	for _, owner := range owners {
		if slices.Contains(except, owner.Kind) || found.Has(owner.UID) {
			continue
		}
		found.Insert(owner.UID)
		if key, known := j.Catalog.KeyOfOwner(owner, namespace); known {
			above := j.cluster.Case(stored.Locate(key))
			j.addOwners(found, above.Namespace, above.Live.Meta().OwnerReferences, except...)
		}
	}
}

// neededByCluster lets what Kubernetes made go only with what it was made for.
func (j *Judge) neededByCluster(c Case) string {
	if !c.Live.MadeByCluster() {
		return ""
	}
	owners := j.ownersOf(c.Location, c.Live)
	if i := slices.IndexFunc(owners, func(o owner) bool { return o.controls }); i >= 0 {
		if owners[i].gone {
			return ""
		}
	} else if c.Namespace != "" {
		if namespace := j.cluster.Case(c.Holders()[0]); namespace.Past == nil && namespace.Selected {
			return ""
		}
	}
	return "It is newer, but Kubernetes made it, and deletes it when it is no longer needed."
}

// holdsObjects keeps a Namespace or a definition that is not left empty, since no controller would empty it.
func (j *Judge) holdsObjects(c Case) string {
	if !c.Resource.HoldsObjects() {
		return ""
	}
	if j.occupied == nil {
		j.occupied = map[stored.Location]stored.Location{}
		for other := range j.cluster.Cases("") {
			if other.Live == nil || other.Resource.IsBookkeeping() || other.Past == nil && j.Decide(other).Action == Delete {
				continue
			}
			for _, holder := range other.Holders() {
				j.occupied[holder] = other.Location
			}
		}
	}
	if occupant, found := j.occupied[c.Location]; found {
		return fmt.Sprintf("It is newer, but holds objects that stay, such as %s. If they can go, delete it with kubectl.", occupant.Arguments())
	}
	return ""
}
