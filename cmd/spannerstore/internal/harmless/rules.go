package harmless

import (
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// nobody is the name of a driver, a class and a scheduling gate that no controller answers to.
const nobody = "clone.spannerstore.invalid"

// Kinds are written as patterns for "Kind.group". They are read from the value, so the rules work under any prefix.
var (
	loadBalancerKinds = []string{"Service", "Ingress.networking.k8s.io", "Ingress.extensions", "Gateway.gateway.networking.k8s.io"}

	machineKinds = strings.Fields(`*.cluster.x-k8s.io *.cluster.k8s.io *.karpenter.sh *.karpenter.k8s.aws *.machine.openshift.io
		*.hive.openshift.io *.hypershift.openshift.io *.machine.sapcloud.io *.metal3.io *.tinkerbell.org
		*.provisioning.cattle.io *.rke.cattle.io *.rke-machine.cattle.io`)

	cloudKinds = strings.Fields(`TargetGroupBinding.elbv2.k8s.aws ServiceNetworkEndpointGroup.networking.gke.io
		ServiceAttachment.networking.gke.io ManagedCertificate.networking.gke.io *.objectstorage.k8s.io
		*.services.k8s.aws *.cnrm.cloud.google.com *.azure.com *.upbound.io *.aws.crossplane.io *.azure.crossplane.io *.gcp.crossplane.io
		*.app.terraform.io *.infra.contrib.fluxcd.io *.pulumi.com`)

	// decodedKinds are the built-in kinds of which the rules read more than the metadata.
	decodedKinds = slices.Concat(loadBalancerKinds, slices.Collect(maps.Keys(podSpecs)), []string{"PersistentVolumeClaim"})
)

// object is a row of the original.
type object struct {
	*stored.Object
	stored.Location
	key string
	// kind is "Kind.group", or empty if the value is no Kubernetes object.
	kind string
}

func (o object) is(kinds ...string) bool { return matchesAny(kinds, o.kind) }

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // The patterns are constants.
		return matches
	})
}

// whyLeftOut returns the words for the report, or none if the object is copied.
func whyLeftOut(o object) string {
	switch {
	case o.is("Node", "CSINode.storage.k8s.io", "VolumeAttachment.storage.k8s.io", "ResourceSlice.resource.k8s.io"),
		o.is("Lease.coordination.k8s.io") && o.Meta().Namespace == corev1.NamespaceNodeLease:
		return "left out, with the original's machines"
	case o.is("Pod") && o.Text("spec", "nodeName") != "":
		return "left out, as bound to a Node"
	case o.is(machineKinds...), o.is(cloudKinds...):
		return "left out, as part of the original's infrastructure"
	case o.is("ConfigMap") && strings.HasSuffix(o.key, "/configmaps/kube-system/ingress-uid"):
		// Google's Ingress controller keeps an ID of the cluster here, and makes a new one if it is missing.
		return "left out, as it has the original's ID"
	case o.Terminating() && o.is("PersistentVolume") && !slices.Contains(o.Meta().Finalizers, volumeProtection),
		o.Terminating() && mayHaveLoadBalancer(o):
		// The copy would lose the finalizers that it waits for, and then nothing would end its deletion.
		return "left out, as being deleted"
	}
	return ""
}

// change is made to an object that is copied.
type change struct {
	newUID bool
	// edit may be nil.
	edit func(*unstructured.Unstructured)
	// words are for the report.
	words string
}

func changesTo(o object) (changes []change) {
	switch {
	case o.is("Namespace") && strings.HasSuffix(o.key, "/namespaces/kube-system"):
		// Controllers take this UID for the cluster's ID, and name or tag what they make with it.
		return []change{{newUID: true, words: "new UID"}}
	case o.is("PersistentVolume"):
		return []change{{edit: disconnectVolume, words: "policy Retain, and cut off from the original's disk"}}
	case o.is("VolumeSnapshotContent.snapshot.storage.k8s.io", "VolumeGroupSnapshotContent.groupsnapshot.storage.k8s.io"):
		return []change{{edit: retainSnapshot, words: "policy Retain"}}
	case o.is("PersistentVolumeClaim") && o.Text("spec", "volumeName") == "",
		o.is("VolumeSnapshot.snapshot.storage.k8s.io") && o.Text("status", "boundVolumeSnapshotContentName") == "",
		o.is("VolumeGroupSnapshot.groupsnapshot.storage.k8s.io") && o.Text("status", "boundVolumeGroupSnapshotContentName") == "":
		// A driver names a new disk or snapshot for the UID of the request, and returns the one that has that name already.
		return []change{{newUID: true, words: "new UID, as not yet bound"}}
	case mayHaveLoadBalancer(o):
		return []change{{newUID: true, edit: disconnectLoadBalancer, words: "new UID, and cut off from the original's load balancer"}}
	}
	if slices.ContainsFunc(o.podItems("volumes"), isRemote) {
		changes = append(changes, change{edit: disconnectInlineVolumes, words: "cut off from the disks that its Pods name"})
	}
	if slices.ContainsFunc(o.podItems("containers"), isCloudController) {
		changes = append(changes, change{edit: gatePods, words: "Pods held by a scheduling gate, as they manage the original's infrastructure"})
	}
	return changes
}

// keepFinalizers removes all but those that are named, and the garbage collector's.
func keepFinalizers(u *unstructured.Unstructured, kept ...string) {
	kept = append(kept, metav1.FinalizerOrphanDependents, metav1.FinalizerDeleteDependents)
	left := slices.DeleteFunc(u.GetFinalizers(), func(name string) bool { return !slices.Contains(kept, name) })
	if len(left) == 0 {
		left = nil
	}
	u.SetFinalizers(left)
}
