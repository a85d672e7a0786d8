package rules

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

func (c Case) sameBytes() bool { return c.Live != nil && bytes.Equal(c.Past.Value, c.Live.Value) }

// untouched reports whether an object is as it was, and refers to nothing that gets a new UID.
func (j *Judge) untouched(c Case) bool { return c.sameBytes() && j.withNewUIDs(c.Live) == c.Live }

// intent is the second rule. The object to write has what people and tools had set
// then, and what the cluster has done since, up to the beginning of its deletion.
func (j *Judge) intent(d *draft) string {
	if !d.Past.Readable() || d.Live != nil && !d.Live.Readable() {
		return ""
	}
	owners := j.ownersOf(d.Location, d.Past)
	past := j.converted(d.Case, j.withNewUIDs(d.Past))
	d.Write = past
	if d.Live == nil {
		d.Write = revived(d.Resource, past, j.converted(d.Case, j.withNewUIDs(d.Last)))
		return cmp.Or(alreadyLeaving(d.Case), mayRunAgain(d.Case), j.leftToController(d.Case, owners))
	}
	latest := j.withNewUIDs(d.Live)
	if d.Live.Terminating() && !d.Past.Terminating() {
		latest = cmp.Or(j.converted(d.Case, j.withNewUIDs(d.Last)), past)
	}
	reverted, err := reverted(d.Case, past, latest, anyGone(owners))
	switch {
	case errors.Is(err, stored.ErrUnknownFields):
		d.Write = nil
		return "It has fields that this build does not know, so it cannot tell what people changed. Use a spannerstore as new as the apiserver."
	case err != nil:
		d.Write = nil
		return fmt.Sprintf("It cannot be reverted, as %v. Take what you need from `spannerstore get --at`, and apply it with kubectl.", err)
	case sameIntent(reverted, d.Live):
		d.Action = None
		return ""
	}
	d.Write = reverted
	if d.Resource == stored.Pods && d.Live.Terminating() {
		return "Its kubelet is stopping it, which cannot be called off. Restore it once it is gone."
	}
	return alreadyLeaving(d.Case)
}

// revived keeps the past's bytes unless the cluster did something before the deletion, such as finishing a Job.
func revived(resource stored.Resource, past, last *stored.Object) *stored.Object {
	// A definition's status describes its objects, which come back as they were.
	if last == nil || resource == stored.CustomResourceDefinitions || bytes.Equal(last.Value, past.Value) {
		return past
	}
	merged, err := merge(resource, past, last, settersOf(past, last), func(object *unstructured.Unstructured) { object.SetUID(past.Meta().UID) })
	if err != nil || sameIntent(merged, past) {
		return past
	}
	return merged
}

// reverted merges past with latest. That is the live object or, if its deletion has begun, the version before that.
func reverted(c Case, past, latest *stored.Object, ownerGone bool) (*stored.Object, error) {
	if !latest.FullyKnown() {
		return nil, stored.ErrUnknownFields
	}
	live, who := c.Live, settersOf(past, latest)
	if c.FromLive {
		who = setters{}
	}
	return merge(c.Resource, past, latest, who, func(object *unstructured.Unstructured) {
		object.SetUID(live.Meta().UID)
		if live.Terminating() && !past.Terminating() && live.Meta().Generation > 0 {
			object.SetGeneration(live.Meta().Generation + 1)
		}
		if ownerGone {
			// A reference to it would have the garbage collector delete a live object.
			object.SetOwnerReferences(latest.Meta().OwnerReferences)
		}
	})
}

func alreadyLeaving(c Case) string {
	if c.Past.Terminating() && !c.Live.Terminating() {
		return "It was already being deleted then. Choose an earlier --at."
	}
	return ""
}

func mayRunAgain(c Case) string {
	if c.Resource == stored.Jobs && c.Last == nil && c.Past.Text("status", "completionTime") == "" {
		return "It had not completed then, and history does not tell whether it did later, so it might run twice."
	}
	return ""
}

// leftToController keeps old Pods and the like from racing or displacing those that a controller makes.
// A claim has data, so it always returns.
func (j *Judge) leftToController(c Case, owners []owner) string {
	if c.Resource == stored.Claims || !c.Past.MadeByCluster() {
		return ""
	}
	// A controller can make nothing in a namespace that has yet to return, and soon stops trying.
	if c.Namespace != "" && j.resultAt(c.NamespaceAndDefinition()[0]).action == Revive {
		return ""
	}
	for _, owner := range owners {
		// With KeepUIDs the controllers are stopped, so there is no race.
		if owner.controls && !owner.gone && (owner.action != Revive || !j.KeepUIDs) {
			return fmt.Sprintf("Kubernetes made it for %s, which makes what it needs.", owner.at)
		}
	}
	return ""
}
