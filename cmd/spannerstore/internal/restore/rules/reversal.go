package rules

import (
	"bytes"
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// mostFieldsNamed keeps a note to a few lines.
const mostFieldsNamed = 10

// Change is one change to a key. Before and After are nil where the key is absent.
type Change struct {
	Before, After *stored.Object
	// Chosen means that it is to be undone, Direct that a person or a tool made it, and ByRestore that this tool was a restore.
	Chosen, Direct, ByRestore bool
	// By names its author, if that is known.
	By string
}

// Undo is what the rules know of a key when only some of its changes are undone. It is zero for any other restore.
type Undo struct {
	// FromLive means that the past is the live object with some fields reverted, so it lacks nothing that the cluster did.
	FromLive bool
	// Remade means that the chosen changes deleted the object and made the live one.
	Remade bool
	// Created means that a chosen change of a person or a tool made the live object.
	Created bool
	// Left says which fields stay, and why. Objection says why the whole object should.
	Left, Objection string
}

// Reversal works out what a key would contain without some of its changes. The rules then take that for its past.
// Give it the key's changes in order, from the first that is chosen.
//
// Invariant: at most one of edits, Created and whole is set. They say how the result differs from the live object.
type Reversal struct {
	// Forced reverts the fields that someone has changed since, too.
	Forced bool
	// Last is the object just before a chosen deletion, without the chosen edits, and Recreated means that another has been made since.
	Last      *stored.Object
	Recreated bool
	Undo

	live *stored.Object
	// edits are the chosen differences that still stand, and overtaken are those that do not. Both have the oldest first.
	edits, overtaken []edit
	// invalid has a sentence for each group of fields whose edits cannot be reverted, even by force.
	invalid []string
	// edited is the object before the first edit. shared means that someone else has edited it since.
	edited *stored.Object
	shared bool
	// whole is the object to put back, if it was deleted, or if its fields cannot be read.
	whole *stored.Object
	added int
}

type edit struct {
	stored.Difference
	// change numbers the change that made it, and by names whoever overtook it.
	change int
	by     string
}

// Add takes the key's next change.
func (r *Reversal) Add(c Change) {
	r.added++
	switch {
	case c.Before == nil:
		r.addCreation(c)
	case c.Before.Terminating():
		// The deletion goes on, or is called off.
	case c.After == nil || c.After.Terminating():
		r.addDeletion(c)
	case c.Chosen:
		r.addChosenEdit(c)
	default:
		r.addOtherEdit(c)
	}
	r.live = c.After
}

// Settled reports whether no later change matters, other than a chosen one or a restore's. JumpTo then stands for them all.
func (r *Reversal) Settled() bool { return !r.Created && r.whole == nil && len(r.edits) == 0 }

// JumpTo takes the live object, in place of the changes that lead to it.
func (r *Reversal) JumpTo(live *stored.Object) { r.live = live }

// isSame goes by the bytes where the UIDs cannot be read.
func isSame(a, b *stored.Object) bool {
	if a.Readable() && b.Readable() {
		return sameObject(a.Meta().UID, b.Meta().UID)
	}
	return a != nil && b != nil && bytes.Equal(a.Value, b.Value)
}

func (r *Reversal) addCreation(c Change) {
	switch {
	case r.whole != nil && r.Last != nil:
		r.Recreated = !isSame(r.whole, c.After)
		r.Remade = r.Recreated && c.Chosen
	case c.Chosen:
		r.forget()
		r.Created = true
	}
}

func (r *Reversal) addDeletion(c Change) {
	switch {
	case r.Created:
		r.forget()
	case c.Chosen && (r.whole == nil || r.Last == nil):
		r.Last = r.putBackWhole(c.Before)
	case c.Chosen, r.Recreated:
		// The key is free for the object that was deleted first.
		r.Objection, r.Recreated, r.Remade = "", false, false
	case r.whole != nil:
		r.Objection = since("deleted it", c.By)
	}
}

func (r *Reversal) addChosenEdit(c Change) {
	if r.Created || r.whole != nil {
		return
	}
	if !c.Before.FullyKnown() || !c.After.FullyKnown() {
		r.putBackWhole(c.Before)
		return
	}
	if !isSame(r.edited, c.Before) {
		r.forget()
		r.edited = c.Before
	}
	for _, difference := range differencesOf(c) {
		r.edits = append(r.edits, edit{Difference: difference, change: r.added})
	}
}

func (r *Reversal) addOtherEdit(c Change) {
	readable := c.Before.Fields() != nil && c.After.Fields() != nil
	differences := differencesOf(c)
	byPerson := !readable || c.Direct && len(differences) > 0
	switch {
	case byPerson && r.whole != nil && r.isPutBack(c.After):
		// An earlier restore has put it back, so what happens to it now is newer than that.
		r.forget()
	case byPerson && (r.Created || r.whole != nil || !readable && r.edits != nil):
		r.Objection = since("changed it", c.By)
	case isSame(r.edited, c.Before):
		r.shared = r.shared || byPerson
		r.overtake(differences, c.By)
		if c.ByRestore && !r.Forced {
			r.reinstate(differences, c.After)
		}
	}
}

// isPutBack reports whether an object is the one that was deleted, or has the contents that it is to get.
func (r *Reversal) isPutBack(live *stored.Object) bool {
	sameFields := live.Fields() != nil && len(differencesOf(Change{Before: r.whole, After: live})) == 0
	return r.Last != nil && isSame(r.whole, live) || sameFields || bytes.Equal(r.whole.Value, live.Value)
}

// differencesOf leaves out the fields that no restore changes.
func differencesOf(c Change) []stored.Difference {
	return slices.DeleteFunc(stored.Differences(c.Before, c.After), func(d stored.Difference) bool {
		return slices.ContainsFunc(clusterFields, func(path []string) bool { return d.Path.StartsWith(path...) })
	})
}

// overtake gives up the edits of the fields that have changed again.
func (r *Reversal) overtake(differences []stored.Difference, by string) {
	changed := touchedBy(differences, r.edits)
	r.edits = slices.DeleteFunc(r.edits, func(e edit) bool {
		if !slices.ContainsFunc(changed, e.goesWith) {
			return false
		}
		e.by = by
		r.overtaken = append(r.overtaken, e)
		return !r.Forced
	})
	slices.SortStableFunc(r.overtaken, byChange)
}

// reinstate takes up the edits whose values a restore has brought back, so that a field's changes can be undone one after another.
func (r *Reversal) reinstate(differences []stored.Difference, restored *stored.Object) {
	touched := touchedBy(differences, r.overtaken)
	// fields goes back in time with the edits, since an older one set the value that a newer one replaced.
	fields := runtime.DeepCopyJSON(restored.Fields())
	for _, change := range slices.Backward(slices.CompactFunc(slices.Clone(touched), func(a, b edit) bool { return a.change == b.change })) {
		differing := slices.DeleteFunc(slices.Clone(r.overtaken), func(e edit) bool { return reflect.DeepEqual(e.Path.In(fields), e.After) })
		r.overtaken = slices.DeleteFunc(r.overtaken, func(e edit) bool {
			if e.change != change.change || !slices.ContainsFunc(touched, e.goesWith) || slices.ContainsFunc(differing, e.goesWith) {
				return false
			}
			e.Revert(fields)
			r.edits = append(r.edits, e)
			return true
		})
	}
	slices.SortStableFunc(r.edits, byChange)
}

func touchedBy(differences []stored.Difference, edits []edit) []edit {
	return slices.DeleteFunc(slices.Clone(edits), func(e edit) bool {
		return !slices.ContainsFunc(differences, func(d stored.Difference) bool { return d.Path.Overlaps(e.Path) })
	})
}

func byChange(a, b edit) int { return a.change - b.change }

// goesWith also holds for an item that one change removed and another that it added to the same list, which may be one item renamed.
func (e edit) goesWith(other edit) bool {
	if e.change != other.change || len(e.Path) != len(other.Path) {
		return false
	}
	list := len(e.Path) - 1
	replaces := e.IsItem() && other.IsItem() && (e.Before == nil) != (other.Before == nil)
	return e.Path.Overlaps(other.Path) || replaces && e.Path[:list].Overlaps(other.Path[:list])
}

// putBackWhole returns the object without the edits.
func (r *Reversal) putBackWhole(before *stored.Object) *stored.Object {
	if isSame(r.edited, before) {
		before = r.reverted(before)
	}
	r.whole = cmp.Or(r.whole, before)
	r.edits = nil
	return before
}

func (r *Reversal) forget() { *r = Reversal{Forced: r.Forced, added: r.added} }

func since(did, by string) string {
	return fmt.Sprintf("%s has %s since.", cmp.Or(by, "Someone"), did)
}

// reverted returns an object without the edits that still stand.
func (r *Reversal) reverted(object *stored.Object) *stored.Object {
	if len(r.edits) == 0 {
		return object
	}
	reverted, err := object.Edit(func(edited *unstructured.Unstructured) {
		r.revertIn(edited.Object)
		for r.giveUpInvalidGroup(object, edited.Object) {
			edited.Object = runtime.DeepCopyJSON(object.Fields())
			r.revertIn(edited.Object)
		}
		if !r.shared && !reflect.DeepEqual(edited.Object, object.Fields()) {
			edited.SetManagedFields(r.edited.Meta().ManagedFields)
		}
	})
	if err != nil {
		r.Objection = fmt.Sprintf("It cannot be reverted, as %v.", err)
	}
	return cmp.Or(reverted, object)
}

func (r *Reversal) revertIn(fields stored.Map) {
	for _, e := range slices.Backward(r.edits) {
		e.Revert(fields)
	}
}

// giveUpInvalidGroup drops the edits of one group of fields that reverting has made invalid, and reports whether there was one.
func (r *Reversal) giveUpInvalidGroup(object *stored.Object, reverted stored.Map) bool {
	for _, e := range r.edits {
		for _, group := range groupsOf(object, e.Path) {
			if fault := group.newFault(object.Fields(), reverted); fault != "" {
				r.giveUp(group, fault)
				return true
			}
		}
	}
	return false
}

func (r *Reversal) giveUp(group fieldGroup, fault string) {
	names := sets.New[string]()
	r.edits = slices.DeleteFunc(r.edits, func(e edit) bool {
		if !group.has(e.Path) {
			return false
		}
		names.Insert(e.Path.String())
		return true
	})
	r.invalid = append(r.invalid, sayLeft(sets.List(names), fault)+" Undo the later change first, or use kubectl.")
}

// Past returns the object without the chosen changes, or nil if there would be none. It completes the Undo.
func (r *Reversal) Past() *stored.Object {
	switch {
	case r.Created:
		return nil
	case r.whole != nil:
		r.Left = r.leftIn(r.whole)
		return r.whole
	case len(r.edits)+len(r.overtaken) == 0:
		return r.live
	case r.live == nil || r.live.Terminating() || r.live.Readable() && !isSame(r.edited, r.live):
		r.Objection = since("deleted it", "")
		if r.live != nil && !r.live.Terminating() {
			r.Objection = since("deleted it and made it again", "")
		}
		return r.live
	default:
		past := r.reverted(r.live)
		r.FromLive, r.Left = true, r.leftIn(past)
		return past
	}
}

// leftIn names the overtaken fields that do not have their old values again, and the groups that would be invalid.
func (r *Reversal) leftIn(past *stored.Object) string {
	var names []string
	for i, e := range r.overtaken {
		repeated := slices.ContainsFunc(r.overtaken[:i], func(earlier edit) bool { return earlier.Path.Overlaps(e.Path) })
		// kubectl apply rewrites that annotation every time.
		copyOfAll := e.Path.StartsWith("metadata", "annotations", corev1.LastAppliedConfigAnnotation)
		if !repeated && !copyOfAll && !reflect.DeepEqual(e.Path.In(past.Fields()), e.Before) {
			names = append(names, strings.TrimSuffix(e.Path.String()+" (by "+e.by+")", " (by )"))
		}
	}
	sentences := slices.Clone(r.invalid)
	if names != nil {
		sentences = append(sentences, sayLeft(names, "it has changed again since"))
	}
	return strings.Join(sentences, " ")
}

func sayLeft(fields []string, reason string) string {
	if more := len(fields) - mostFieldsNamed; more > 0 {
		fields = append(fields[:mostFieldsNamed], fmt.Sprintf("%d more", more))
	}
	return fmt.Sprintf("Left, as %s: %s.", reason, english.WordSeries(fields, "and"))
}
