package rules

import (
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

const retain = string(corev1.PersistentVolumeReclaimRetain)

func volumeOf(claim *stored.Object) stored.Location {
	return stored.Location{Resource: stored.Volumes, Name: claim.Text("spec", "volumeName")}
}

func claimOf(volume *stored.Object) stored.Location {
	return stored.Location{Resource: stored.Claims, Namespace: volume.Text("spec", "claimRef", "namespace"), Name: volume.Text("spec", "claimRef", "name")}
}

func reclaimPolicy(volume *stored.Object) string {
	return volume.Text("spec", "persistentVolumeReclaimPolicy")
}

func isBound(object *stored.Object) bool {
	return object.Text("status", "phase") == string(corev1.VolumeBound)
}

// claimHasVolume lets a claim return without its volume: it holds the name, which a StatefulSet would give to an empty one.
func (j *Judge) claimHasVolume(d *draft) string {
	if d.Resource != stored.Claims || d.Action != Revive || volumeOf(d.Write).Name == "" {
		return ""
	}
	at := volumeOf(d.Write)
	volume := j.outcome(at)
	d.Needs = append(d.Needs, at)
	switch holder := volume.Text("spec", "claimRef", "uid"); {
	case holder != "" && holder != string(d.Write.Meta().UID):
		return fmt.Sprintf("Its volume %s now belongs to another claim, %s.", at, claimOf(volume).Arguments())
	case volume != nil && !volume.Terminating():
		if holder != "" && !isBound(volume) && reclaimPolicy(volume) != retain {
			d.note(fmt.Sprintf("Its volume %s is released, and its disk may be deleted at any moment. Set its reclaim policy to Retain with kubectl first.", at))
		}
	case j.fateOf(at).existed:
		d.note(j.volumeAdvice(at))
	default:
		d.note(fmt.Sprintf("Its volume %s was made later and deleted, and it is Lost until that is back. `spannerstore history %[1]s` shows when it existed.", at))
	}
	return ""
}

func (j *Judge) volumeAdvice(volume stored.Location) string {
	return fmt.Sprintf("Its volume was deleted, and it is Lost until that is back. If the disk still exists, run %s.", j.command(volume))
}

// stillLost is the verdict on an object with nothing to undo. A claim may lack its volume even so, as after an interrupted restore.
func (j *Judge) stillLost(c Case) Verdict {
	if c.Resource != stored.Claims || c.Live.Text("status", "phase") != string(corev1.ClaimLost) {
		return Verdict{}
	}
	if volume := j.fateOf(volumeOf(c.Live)); volume.exists || !volume.existed {
		return Verdict{}
	}
	return Verdict{Action: Leave, Reason: j.volumeAdvice(volumeOf(c.Live))}
}

// volumeKeepsDisk writes no policy that would act at once: a provisioner deletes the disk of a released volume.
func (j *Judge) volumeKeepsDisk(d *draft) string {
	if d.Resource != stored.Volumes || claimOf(d.Write).Name == "" {
		return ""
	}
	policy := reclaimPolicy(d.Write)
	if policy == retain || j.dropped && isBound(d.Write) || d.Live != nil && (isBound(d.Live) || reclaimPolicy(d.Live) == policy) {
		return ""
	}
	if d.Live != nil {
		return fmt.Sprintf("It has no claim now, so its old reclaim policy, %s, would destroy its data. Restore it once it is Bound.", policy)
	}
	retained, err := d.Write.Edit(func(volume *unstructured.Unstructured) {
		_ = unstructured.SetNestedField(volume.Object, retain, "spec", "persistentVolumeReclaimPolicy") // The spec is a map, as it has a claim.
	})
	if err != nil {
		return fmt.Sprintf("Its reclaim policy, %s, could destroy its data, and cannot be changed, as %v.", policy, err)
	}
	d.Write = retained
	d.note(fmt.Sprintf("Its reclaim policy was %s, so check that its disk still exists. It comes back with Retain, and a second run once it is Bound sets the old policy.", policy))
	return ""
}

// setKeepsClaims objects to scaling down a StatefulSet that deletes the claims of the replicas that go.
func setKeepsClaims(d *draft) string {
	replicas := func(set *stored.Object) int64 {
		count, _, _ := unstructured.NestedInt64(set.Fields(), "spec", "replicas") // A deleted set has none.
		return count
	}
	deletes := d.Write.Text("spec", "persistentVolumeClaimRetentionPolicy", "whenScaled") == string(appsv1.DeletePersistentVolumeClaimRetentionPolicyType)
	if deletes && replicas(d.Write) < replicas(d.Live) {
		return "It had fewer replicas, and would delete the claims of the others with their data."
	}
	return ""
}
