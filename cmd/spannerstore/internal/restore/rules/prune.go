package rules

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

// decideNewer decides whether to delete an object that did not exist then.
func (j *Judge) decideNewer(c Case) Verdict {
	switch {
	case !j.Prune && c.Live.MadeByController() && !c.Created:
		return Verdict{}
	case !j.Prune:
		return Verdict{Action: Leave, Reason: "It is newer. --prune deletes what is newer."}
	}
	d := &draft{Case: c, Verdict: Verdict{Action: Delete}}
	objection := cmp.Or(standsForHardware(c), j.ownsWhatMustStay(d), j.neededByCluster(c), j.staysOccupied(c), j.helmCanForget(d))
	if !d.overrides(objection) {
		return Verdict{Action: Leave, Reason: objection}
	}
	for _, owner := range j.ownersOf(c.Location, c.Live) {
		if owner.action == Delete {
			d.follow(owner)
		}
	}
	if c.Resource == stored.Services {
		d.noteFreedPorts()
		d.MakesWay = j.oldAddresses.HasAny(addressesOf(c.Live)...)
	}
	return d.Verdict
}

func standsForHardware(c Case) string {
	switch {
	case c.Live.Encrypted() && c.Resource != stored.Secrets && c.Resource != stored.ConfigMaps:
		return "It is newer, but encrypted, so what depends on it cannot be told. " + giveConfiguration
	case c.Resource == stored.Nodes:
		return "It is newer, but stands for a machine. Drain it, and delete it with kubectl."
	case c.Resource == stored.Claims && volumeOf(c.Live).Name != "", c.Resource == stored.Volumes && isBound(c.Live):
		return "It is newer, but bound, and may contain data. If that can go, delete the claim with kubectl."
	}
	return ""
}

// adoption is a newer owner of an object that must not go with it.
type adoption struct {
	object stored.Location
	owner  types.UID
	// newer means that the object has no past, so the restore cannot free it.
	newer bool
}

// ownsWhatMustStay objects if a bound claim or an adopted object would go too, unless the restore frees that object first.
func (j *Judge) ownsWhatMustStay(d *draft) string {
	if j.adoptions == nil {
		j.adoptions = j.findAdoptions()
	}
	for _, adopted := range j.adoptions[d.Live.Meta().UID] {
		if adopted.newer || isOwnedBy(j.objectAfter(adopted.object), adopted.owner) {
			return fmt.Sprintf("It is newer, but owns %s, which stays and would be deleted with it. Delete it with `kubectl delete --cascade=orphan`.", adopted.object.Arguments())
		}
		d.Needs = append(d.Needs, adopted.object)
	}
	if j.claimOwnersIn(d.Namespace).Has(d.Live.Meta().UID) {
		return "It is newer, but owns a bound claim, which would be deleted with it. If that can go, delete it with kubectl."
	}
	return ""
}

// claimOwnersIn returns the owners of a namespace's bound claims, and all the owners above them.
func (j *Judge) claimOwnersIn(namespace string) sets.Set[types.UID] {
	if j.claimOwners[namespace] == nil {
		found := sets.New[types.UID]()
		for at, claim := range j.cluster.Live(stored.Claims.Key(namespace, "")) {
			if volumeOf(claim).Name != "" {
				// A Pod's claims are meant to go with it.
				j.addOwners(found, at.Namespace, claim.Meta().OwnerReferences, "Pod")
			}
		}
		j.claimOwners[namespace] = found
	}
	return j.claimOwners[namespace]
}

// findAdoptions lists each under its owner, and under all the owners above that.
func (j *Judge) findAdoptions() map[types.UID][]adoption {
	found := map[types.UID][]adoption{}
	for c := range j.cluster.Differing() {
		for _, owner := range c.Live.Meta().OwnerReferences {
			if !c.isAdoptedBy(owner.UID) {
				continue
			}
			above := sets.New[types.UID]()
			j.addOwners(above, c.Namespace, []metav1.OwnerReference{owner})
			for uid := range above {
				found[uid] = append(found[uid], adoption{c.Location, owner.UID, c.Past == nil})
			}
		}
	}
	return found
}

// isAdoptedBy is false of an object that may go with that owner.
func (c Case) isAdoptedBy(owner types.UID) bool {
	switch {
	case c.Past != nil && !c.madeAgain():
		return !isOwnedBy(c.Past, owner) || slices.Contains(c.NewerOwners, owner)
	case c.Resource.ContainsObjects(), c.Objection != "" && !c.Forced:
		return true
	default:
		pruned := c.Past == nil && c.Selected
		return !pruned && !c.Live.MadeByController()
	}
}

// addOwners adds the owners of an object in a namespace, and theirs. It does not go past an owner of the excepted kinds.
func (j *Judge) addOwners(found sets.Set[types.UID], namespace string, owners []metav1.OwnerReference, except ...string) {
	for _, owner := range owners {
		if slices.Contains(except, owner.Kind) || found.Has(owner.UID) {
			continue
		}
		found.Insert(owner.UID)
		if at, known := j.Catalog.LocateOwner(owner, namespace); known {
			j.addOwners(found, at.Namespace, j.cluster.Case(at).Live.Meta().OwnerReferences, except...)
		}
	}
}

// neededByCluster lets an object that a controller made go only with its owner or, if it has none, with its namespace.
func (j *Judge) neededByCluster(c Case) string {
	if !c.Live.MadeByController() || c.Created && !c.Live.MadeByCluster() {
		return ""
	}
	controllerGoes := slices.ContainsFunc(j.ownersOf(c.Location, c.Live), func(o owner) bool { return o.controls && o.gone })
	if controllerGoes || j.goesWithNamespace(c) && j.resultAt(c.NamespaceAndDefinition()[0]).action == Delete {
		return ""
	}
	return "It is newer, but a controller made it, and deletes it when it is no longer needed."
}

// goesWithNamespace reports whether Kubernetes has made an object for its namespace alone, as it does the default ServiceAccount.
func (j *Judge) goesWithNamespace(c Case) bool {
	controlled := func(o owner) bool { return o.controls }
	return c.Selected && c.Past == nil && c.Namespace != "" && c.Resource.Group() == "" && c.Live.MadeByCluster() &&
		standsForHardware(c) == "" && !slices.ContainsFunc(j.ownersOf(c.Location, c.Live), controlled)
}

// staysOccupied keeps a Namespace or a definition that is not left empty, since no controller would empty it.
func (j *Judge) staysOccupied(c Case) string {
	if !c.Resource.ContainsObjects() {
		return ""
	}
	if !j.searched.HasAny(c.Location, stored.Location{}) {
		j.findOccupants(c)
	}
	if occupant, found := j.occupied[c.Location]; found {
		return fmt.Sprintf("It is newer, but contains objects that stay, such as %s. If they can go, delete it with kubectl.", occupant.Arguments())
	}
	return ""
}

// findOccupants reads the whole cluster, once for all Namespaces and definitions. The undo of an action has few of those, and reads only theirs.
func (j *Judge) findOccupants(c Case) {
	searched, prefixes := c.Location, []string{kubekeys.Named(c.Name).Path + "/"}
	switch {
	case !c.Created:
		searched, prefixes = stored.Location{}, []string{""}
	case c.Resource == stored.Namespaces:
		prefixes = nil
		for _, name := range slices.Sorted(maps.Keys(j.Catalog)) {
			if defined := j.Catalog[name]; !defined.ClusterScoped && !defined.IsBookkeeping() {
				prefixes = append(prefixes, defined.Key(c.Name, ""))
			}
		}
	}
	j.searched.Insert(searched)
	for _, prefix := range prefixes {
		for other := range j.cluster.Cases(prefix) {
			if other.Live == nil || other.Resource.IsBookkeeping() || j.goesWithNamespace(other) || other.Past == nil && j.Decide(other).Action == Delete {
				continue
			}
			for _, at := range other.NamespaceAndDefinition() {
				// What a person made is the better example.
				if _, found := j.occupied[at]; !found || !other.Live.MadeByController() {
					j.occupied[at] = other.Location
				}
			}
		}
	}
}
