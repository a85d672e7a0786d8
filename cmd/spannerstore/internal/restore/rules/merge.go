package rules

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// The fields that are the cluster's whatever managedFields says: those of every
// object, and those that tie one to a machine or a disk, which no update may take back.
var (
	clusterFields = [][]string{{"status"}, {"metadata", "creationTimestamp"}, {"metadata", "generation"}, {"metadata", "finalizers"}}
	bindings      = map[stored.Resource][][]string{
		stored.Pods: {
			{"spec", "nodeName"}, {"spec", "schedulingGates"}, {"spec", "ephemeralContainers"},
			{"metadata", "labels", corev1.LabelTopologyZone}, {"metadata", "labels", corev1.LabelTopologyRegion},
		},
		stored.Claims:  {{"spec"}},
		stored.Volumes: {{"spec", "claimRef"}, {"spec", "capacity"}},
		stored.Nodes:   {{"spec", "podCIDR"}, {"spec", "podCIDRs"}, {"spec", "providerID"}},
	}
)

// merge returns past with what the cluster has set in latest, and with the changes that finish makes.
func merge(resource stored.Resource, past, latest *stored.Object, who setters, finish func(*unstructured.Unstructured)) (*stored.Object, error) {
	if then, now := past.Meta(), latest.Meta(); then.APIVersion != now.APIVersion {
		if then.Generation == 0 || then.Generation != now.Generation {
			return nil, fmt.Errorf("it was stored as %s and is now stored as %s, and only an apiserver can convert it", then.APIVersion, now.APIVersion)
		}
		// The generation shows that only the metadata can differ.
		converted, err := latest.With(past.Fields()["metadata"], "metadata")
		if err != nil {
			return nil, err
		}
		past = converted
	}
	_, peopleThen := past.Managers()
	clusterNow, _ := latest.Managers()
	return past.Edit(func(object *unstructured.Unstructured) {
		now := runtime.DeepCopyJSON(latest.Fields())
		object.Object = who.mergeMaps(object.Object, now)
		for _, path := range slices.Concat(clusterFields, bindings[resource]) {
			if field, found, _ := unstructured.NestedFieldNoCopy(now, path...); found {
				stored.SetField(object, field, path...)
			} else {
				unstructured.RemoveNestedField(object.Object, path...)
			}
		}
		// An operator that has adopted the object since was a tool until then.
		peopleThen = slices.DeleteFunc(peopleThen, func(entry metav1.ManagedFieldsEntry) bool { return latest.IsManagedByItsController(entry.Manager) })
		object.SetManagedFields(slices.Concat(peopleThen, clusterNow))
		// A new generation tells controllers that there is work.
		if generation := object.GetGeneration(); generation > 0 && !reflect.DeepEqual(without(object.Object, "metadata"), without(now, "metadata")) {
			object.SetGeneration(generation + 1)
		}
		finish(object)
	})
}

// setters says who had set a field, and the fields below it, at each of the two times.
type setters struct {
	clusterThen, peopleThen, clusterNow, peopleNow stored.FieldSet
	// madeAgain means that the cluster never saw what people had set, so its own values overrule none of that.
	madeAgain bool
}

func settersOf(past, latest *stored.Object) setters {
	clusterThen, peopleThen := past.Managers()
	clusterNow, peopleNow := latest.Managers()
	return setters{
		clusterThen: stored.FieldsOf(clusterThen...), peopleThen: stored.FieldsOf(peopleThen...),
		clusterNow: stored.FieldsOf(clusterNow...), peopleNow: stored.FieldsOf(peopleNow...),
		madeAgain: !sameObject(past.Meta().UID, latest.Meta().UID),
	}
}

func (s setters) of(name string) setters {
	below := setters{s.clusterThen.Field(name), s.peopleThen.Field(name), s.clusterNow.Field(name), s.peopleNow.Field(name), s.madeAgain}
	if name == "labels" {
		// A removal leaves no manager. Kubernetes sets labels, and it is people who remove them.
		below.peopleThen = below.clusterThen
	}
	return below
}

func (s setters) mergeMaps(then, now stored.Map) stored.Map {
	merged := stored.Map{}
	for name := range sets.KeySet(then).Union(sets.KeySet(now)) {
		old, existed := then[name]
		latest, exists := now[name]
		null := existed && old == nil || existed && exists && latest == nil
		if field := s.of(name).mergeField(old, latest); field != nil || null {
			merged[name] = field
		}
	}
	return merged
}

// mergeField takes a list from one side, and does not merge its items. Nil stands for a field that is absent.
func (s setters) mergeField(then, now any) any {
	thenMap, wasMap := then.(stored.Map)
	nowMap, isMap := now.(stored.Map)
	hasParts := len(s.clusterThen)+len(s.clusterNow)+len(s.peopleThen)+len(s.peopleNow) > 0
	switch {
	case s.clusterThen == nil && s.clusterNow == nil:
		return then
	case hasParts && (wasMap || isMap):
		merged := s.mergeMaps(thenMap, nowMap)
		if len(merged) == 0 && (!wasMap || !isMap) {
			return nil
		}
		return merged
	case s.madeAgain && s.peopleThen != nil && s.clusterThen == nil:
		return then
	case s.clusterNow != nil && (len(s.clusterNow) == 0 || s.peopleNow == nil):
		return now
	case s.clusterThen != nil && s.peopleThen == nil && s.peopleNow == nil:
		// The cluster has removed what it had set.
		return now
	default:
		return then
	}
}

// sameIntent reports whether two objects differ at most in their managedFields.
func sameIntent(a, b *stored.Object) bool {
	rest := func(object *stored.Object) []stored.Map {
		return []stored.Map{without(object.Fields(), "metadata"), without(stored.Field[stored.Map](object.Fields(), "metadata"), "managedFields")}
	}
	return reflect.DeepEqual(rest(a), rest(b))
}

func without(fields stored.Map, name string) stored.Map {
	rest := maps.Clone(fields)
	delete(rest, name)
	return rest
}
