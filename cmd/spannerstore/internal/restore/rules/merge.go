package rules

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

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

// merge returns past with what the cluster has set in latest, after finish has had its say.
func merge(resource stored.Resource, past, latest *stored.Object, finish func(*unstructured.Unstructured)) (*stored.Object, error) {
	if then, now := past.Meta(), latest.Meta(); then.APIVersion != now.APIVersion {
		if then.Generation == 0 || then.Generation != now.Generation {
			return nil, fmt.Errorf("it was stored as %s and is now stored as %s, and only an apiserver can convert it", then.APIVersion, now.APIVersion)
		}
		// The generation shows that only the metadata can differ.
		converted, err := latest.Edit(func(object *unstructured.Unstructured) { object.Object["metadata"] = past.Fields()["metadata"] })
		if err != nil {
			return nil, err
		}
		past = converted
	}
	clusterThen, peopleThen := past.Managers()
	clusterNow, peopleNow := latest.Managers()
	setters := setters{
		clusterThen: stored.FieldsOf(clusterThen...), peopleThen: stored.FieldsOf(peopleThen...),
		clusterNow: stored.FieldsOf(clusterNow...), peopleNow: stored.FieldsOf(peopleNow...),
		madeAgain: !sameObject(past.Meta().UID, latest.Meta().UID),
	}
	return past.Edit(func(object *unstructured.Unstructured) {
		now := runtime.DeepCopyJSON(latest.Fields())
		object.Object = setters.mergeMaps(object.Object, now)
		for _, path := range slices.Concat(clusterFields, bindings[resource]) {
			if field, found, _ := unstructured.NestedFieldNoCopy(now, path...); found {
				_ = unstructured.SetNestedField(object.Object, field, path...) // It fails only below what is not a map, and these are.
			} else {
				unstructured.RemoveNestedField(object.Object, path...)
			}
		}
		object.SetManagedFields(slices.Concat(peopleThen, clusterNow))
		// Controllers go by the generation to see that there is work.
		if generation := object.GetGeneration(); generation > 0 && !reflect.DeepEqual(without(object.Object, "metadata"), without(now, "metadata")) {
			object.SetGeneration(generation + 1)
		}
		finish(object)
	})
}

// setters are who had set a field and those below it then, and who has now.
type setters struct {
	clusterThen, peopleThen, clusterNow, peopleNow stored.FieldSet
	// madeAgain means that the cluster never saw what people had set, so its own values overrule none of that.
	madeAgain bool
}

func (s setters) of(name string) setters {
	below := setters{s.clusterThen.Field(name), s.peopleThen.Field(name), s.clusterNow.Field(name), s.peopleNow.Field(name), s.madeAgain}
	if name == "labels" {
		// A removal leaves no manager. Kubernetes sets labels, and it is people who remove them.
		below.peopleThen = below.clusterThen
	}
	return below
}

func (s setters) mergeMaps(then, now map[string]any) map[string]any {
	merged := map[string]any{}
	for _, side := range []map[string]any{then, now} {
		for name := range side {
			if _, done := merged[name]; !done {
				merged[name] = s.of(name).mergeField(then[name], now[name])
			}
		}
	}
	maps.DeleteFunc(merged, func(name string, field any) bool {
		old, existed := then[name]
		return field == nil && (!existed || old != nil)
	})
	return merged
}

// mergeField takes a list whole. Nil stands for a field that is absent.
func (s setters) mergeField(then, now any) any {
	thenMap, wasMap := then.(map[string]any)
	nowMap, isMap := now.(map[string]any)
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
	metadata := func(object *stored.Object) map[string]any {
		fields, _ := object.Fields()["metadata"].(map[string]any)
		return without(fields, "managedFields")
	}
	return reflect.DeepEqual(metadata(a), metadata(b)) && reflect.DeepEqual(without(a.Fields(), "metadata"), without(b.Fields(), "metadata"))
}

func without(fields map[string]any, name string) map[string]any {
	rest := maps.Clone(fields)
	delete(rest, name)
	return rest
}
