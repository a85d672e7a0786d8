package rules

import (
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

const retain = string(corev1.PersistentVolumeReclaimRetain)

func volumeOf(claim *stored.Object) stored.Location {
	return stored.Location{Resource: stored.Volumes, Name: claim.Text("spec", "volumeName")}
}

func reclaimPolicy(volume *stored.Object) string {
	return volume.Text("spec", "persistentVolumeReclaimPolicy")
}

func isBound(object *stored.Object) bool {
	return object.Text("status", "phase") == string(corev1.VolumeBound)
}

// claimHasVolume lets a claim return without its volume: otherwise a StatefulSet would make an empty claim of that name.
func (j *Judge) claimHasVolume(d *draft) string {
	if d.Resource != stored.Claims || d.Action != Revive || volumeOf(d.Write).Name == "" {
		return ""
	}
	at := volumeOf(d.Write)
	volume := j.objectAfter(at)
	d.Needs = append(d.Needs, at)
	switch claimUID := volume.Text("spec", "claimRef", "uid"); {
	case claimUID != "" && claimUID != string(d.Write.Meta().UID):
		return fmt.Sprintf("Its volume %s now belongs to another claim, %s.", at, volume.Claim().Arguments())
	case volume != nil && !volume.Terminating():
		if claimUID != "" && !isBound(volume) && reclaimPolicy(volume) != retain {
			d.note(fmt.Sprintf("Its volume %s is released, and its disk may be deleted at any moment. Set its reclaim policy to Retain with kubectl first.", at))
		}
	case j.resultAt(at).existed:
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
	if volume := j.resultAt(volumeOf(c.Live)); volume.exists || !volume.existed {
		return Verdict{}
	}
	return Verdict{Action: Leave, Reason: j.volumeAdvice(volumeOf(c.Live))}
}

// volumeKeepsDisk writes no policy that would act at once: a provisioner deletes the disk of a released volume.
func (j *Judge) volumeKeepsDisk(d *draft) string {
	if d.Resource != stored.Volumes || d.Write.Claim().Name == "" {
		return ""
	}
	policy := reclaimPolicy(d.Write)
	if policy == retain || j.wiped && isBound(d.Write) || d.Live != nil && (isBound(d.Live) || reclaimPolicy(d.Live) == policy) {
		return ""
	}
	if d.Live != nil {
		return fmt.Sprintf("It has no claim now, so its old reclaim policy, %s, would destroy its data. Restore it once it is Bound.", policy)
	}
	retained, err := d.Write.With(retain, "spec", "persistentVolumeReclaimPolicy")
	if err != nil {
		return fmt.Sprintf("Its reclaim policy, %s, could destroy its data, and cannot be changed, as %v.", policy, err)
	}
	d.Write = retained
	d.note(fmt.Sprintf("Its reclaim policy was %s, so check that its disk still exists. It comes back with Retain, and a second run once it is Bound sets the old policy.", policy))
	return ""
}

// setKeepsClaims objects to scaling down a StatefulSet that deletes the claims of the replicas that go.
func setKeepsClaims(d *draft) string {
	replicas := func(set *stored.Object) int64 { return stored.Field[int64](set.Fields(), "spec", "replicas") }
	deletes := d.Write.Text("spec", "persistentVolumeClaimRetentionPolicy", "whenScaled") == string(appsv1.DeletePersistentVolumeClaimRetentionPolicyType)
	if deletes && replicas(d.Write) < replicas(d.Live) {
		return "It had fewer replicas, and would delete the claims of the others with their data."
	}
	return ""
}
