package stored

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
)

var (
	// itemNames are the fields by which Kubernetes' types tell the items of a list apart, the likeliest first.
	itemNames = []string{"name", "type", "containerPort", "port", "mountPath", "key", "ip", "host"}
	// looseMaps have entries that stand alone. Any other map that is added or removed is one difference, as a part of it may not be valid.
	looseMaps = sets.New("labels", "annotations", "data", "binaryData", "nodeSelector", "limits", "requests", "hard")
	// keptByApiserver are the parts of the metadata that nobody sets.
	keptByApiserver = sets.New("managedFields", "generation", "resourceVersion", "uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")
)

// Step leads from a map to its field Name or, if there is an Item, from a list to the item that has the same Name as that.
type Step struct {
	Name string
	Item Map
}

func (s Step) leadsTo(item any) bool {
	fields, _ := item.(Map)
	return reflect.DeepEqual(fields[s.Name], s.Item[s.Name])
}

// Path is the way to a field, from the top of an object.
type Path []Step

// String returns a path such as spec.containers[name=web].image.
func (p Path) String() string {
	var text strings.Builder
	for _, step := range p {
		if step.Item != nil {
			fmt.Fprintf(&text, "[%s=%v]", step.Name, step.Item[step.Name])
		} else {
			text.WriteString("." + step.Name)
		}
	}
	return strings.TrimPrefix(text.String(), ".")
}

// StartsWith reports whether the path begins with some fields.
func (p Path) StartsWith(names ...string) bool {
	return len(p) >= len(names) && slices.EqualFunc(p[:len(names)], names, func(step Step, name string) bool { return step.Name == name })
}

// Overlaps reports whether one path may lead to or through the other's field.
func (p Path) Overlaps(other Path) bool {
	for i, step := range p[:min(len(p), len(other))] {
		switch {
		case step.Name != other[i].Name:
			// Items that are told apart in two ways may be the same one.
			return step.Item != nil || other[i].Item != nil
		case step.Item != nil && !step.leadsTo(other[i].Item):
			return false
		}
	}
	return true
}

// In returns the field that the path leads to, or nil.
func (p Path) In(object Map) (field any) {
	field = object
	for _, step := range p {
		fields, _ := field.(Map)
		items, _ := field.([]any)
		field = fields[step.Name]
		if at := slices.IndexFunc(items, step.leadsTo); step.Item != nil && at >= 0 {
			field = items[at]
		}
	}
	return field
}

func (p Path) then(step Step) Path { return append(slices.Clip(p), step) }

// Difference is a field, or an item of a list, that two versions of an object do not have alike. Nil stands for one that is absent.
type Difference struct {
	Path          Path
	Before, After any
	// preceding has the items that came before one which was removed.
	preceding []any
}

// IsItem reports whether a whole item of a list was added or removed.
func (d Difference) IsItem() bool { return d.Path[len(d.Path)-1].Item != nil }

// Differences compares two objects, except for the metadata that the apiserver keeps. The result shares their fields.
func Differences(before, after *Object) []Difference {
	return slices.DeleteFunc(compareMaps(nil, before.Fields(), after.Fields()), func(d Difference) bool {
		return len(d.Path) > 1 && d.Path[0].Name == "metadata" && keptByApiserver.Has(d.Path[1].Name)
	})
}

func compareMaps(at Path, before, after Map) (found []Difference) {
	for name, old := range before {
		found = append(found, compare(at, Step{Name: name}, old, after[name])...)
	}
	for name, added := range after {
		if _, existed := before[name]; !existed {
			found = append(found, compare(at, Step{Name: name}, nil, added)...)
		}
	}
	slices.SortStableFunc(found, func(a, b Difference) int { return strings.Compare(a.Path[len(at)].Name, b.Path[len(at)].Name) })
	return found
}

func compare(parent Path, step Step, before, after any) []Difference {
	if step.Name == "managedFields" || reflect.DeepEqual(before, after) {
		return nil
	}
	at := parent.then(step)
	oldMap, wasMap := before.(Map)
	newMap, isMap := after.(Map)
	if wasMap && isMap || looseMaps.Has(step.Name) && (wasMap && after == nil || isMap && before == nil) {
		return compareMaps(at, oldMap, newMap)
	}
	oldList, wasList := before.([]any)
	newList, isList := after.([]any)
	if (wasList || before == nil) && (isList || after == nil) {
		for _, name := range itemNames {
			if found, ok := compareItems(at, name, oldList, newList); ok {
				return found
			}
		}
	}
	return []Difference{{Path: at, Before: before, After: after}}
}

// compareItems fails unless a field tells the items of both lists apart, and those in both are in the same order.
func compareItems(at Path, name string, before, after []any) (found []Difference, ok bool) {
	oldPlaces, newPlaces := placesBy(name, before), placesBy(name, after)
	if len(oldPlaces) < len(before) || len(newPlaces) < len(after) {
		return nil, false
	}
	last := -1
	for _, item := range after {
		step := Step{name, item.(Map)}
		switch place, existed := oldPlaces[step.Item[name]]; {
		case !existed:
			found = append(found, Difference{Path: at.then(step), After: item})
		case place < last:
			return nil, false
		default:
			found = append(found, compare(at, step, before[place], item)...)
			last = place
		}
	}
	for place, item := range before {
		step := Step{name, item.(Map)}
		if _, stays := newPlaces[step.Item[name]]; !stays {
			found = append(found, Difference{Path: at.then(step), Before: item, preceding: before[:place]})
		}
	}
	return found, true
}

// placesBy returns where each value of a field is in a list. It has fewer entries than the list if an item lacks the field, or repeats it.
func placesBy(name string, items []any) map[any]int {
	places := map[any]int{}
	for place, item := range items {
		fields, _ := item.(Map)
		switch fields[name].(type) {
		case string, int64:
			places[fields[name]] = place
		}
	}
	return places
}

// Revert gives the field its earlier value in an object. It does nothing if what contained the field is gone.
func (d Difference) Revert(object Map) { d.revertBelow(object, d.Path) }

// revertBelow returns what takes the place of a field, or nil if it goes.
func (d Difference) revertBelow(field any, rest Path) any {
	if len(rest) == 0 {
		return runtime.DeepCopyJSONValue(d.Before)
	}
	if rest[0].Item != nil {
		return d.revertItem(field, rest)
	}
	name := rest[0].Name
	fields, isMap := field.(Map)
	walked := d.Path[:len(d.Path)-len(rest)]
	loose := len(walked) > 0 && looseMaps.Has(walked[len(walked)-1].Name)
	switch {
	case field == nil && loose:
		fields = Map{}
	case !isMap:
		return field
	}
	if fields[name] = d.revertBelow(fields[name], rest[1:]); fields[name] == nil {
		delete(fields, name)
	}
	if loose && len(fields) == 0 {
		return nil
	}
	return fields
}

func (d Difference) revertItem(field any, rest Path) any {
	items, isList := field.([]any)
	place := slices.IndexFunc(items, rest[0].leadsTo)
	switch {
	case !isList && field != nil, place < 0 && (len(rest) > 1 || d.Before == nil):
		return field
	case place < 0:
		return slices.Insert(items, d.oldPlace(items, rest[0].Name), d.revertBelow(nil, nil))
	case len(rest) > 1 || d.Before != nil:
		items[place] = d.revertBelow(items[place], rest[1:])
		return items
	case len(items) == 1:
		return nil
	default:
		return slices.Delete(items, place, place+1)
	}
}

// oldPlace is after the nearest item that preceded a removed one, as the order of variables and of containers matters.
func (d Difference) oldPlace(items []any, name string) int {
	for _, earlier := range slices.Backward(d.preceding) {
		if place := slices.IndexFunc(items, Step{name, earlier.(Map)}.leadsTo); place >= 0 {
			return place + 1
		}
	}
	return 0
}
