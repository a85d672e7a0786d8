package harmless

import (
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// nobody is the name of a driver, a class and a scheduling gate that no controller answers to.
const nobody = "clone.spannerstore.invalid"

// rule is what happens to some objects. All that fit apply, unless one leaves the object out.
type rule struct {
	// kinds are patterns for "Kind.group", which is read from the value, so rules hold under any key prefix.
	kinds []string
	// when is nil if the rule is for every object of those kinds.
	when func(object) bool

	leaveOut, newUID bool
	edit             func(*unstructured.Unstructured)
	// change is for the report.
	change string
}

var (
	loadBalancerKinds = []string{"Service", "Ingress.networking.k8s.io", "Ingress.extensions", "Gateway.gateway.networking.k8s.io"}

	machineKinds = strings.Fields(`*.cluster.x-k8s.io *.cluster.k8s.io *.karpenter.sh *.karpenter.k8s.aws *.machine.openshift.io
		*.hive.openshift.io *.hypershift.openshift.io *.machine.sapcloud.io *.metal3.io *.tinkerbell.org
		*.provisioning.cattle.io *.rke.cattle.io *.rke-machine.cattle.io`)

	cloudKinds = strings.Fields(`TargetGroupBinding.elbv2.k8s.aws ServiceNetworkEndpointGroup.networking.gke.io
		ServiceAttachment.networking.gke.io ManagedCertificate.networking.gke.io *.objectstorage.k8s.io
		*.services.k8s.aws *.cnrm.cloud.google.com *.azure.com *.upbound.io *.aws.crossplane.io *.azure.crossplane.io *.gcp.crossplane.io
		*.app.terraform.io *.infra.contrib.fluxcd.io *.pulumi.com`)
)

var rules = []rule{
	{
		kinds:    []string{"Node", "CSINode.storage.k8s.io", "VolumeAttachment.storage.k8s.io", "ResourceSlice.resource.k8s.io"},
		leaveOut: true, change: "left out, with the original's machines",
	},
	{
		kinds: []string{"Lease.coordination.k8s.io"}, when: inNamespace(corev1.NamespaceNodeLease),
		leaveOut: true, change: "left out, with the original's machines",
	},
	{
		kinds: []string{"Pod"}, when: has("spec", "nodeName"),
		leaveOut: true, change: "left out, as bound to a Node",
	},
	{
		kinds:    slices.Concat(machineKinds, cloudKinds),
		leaveOut: true, change: "left out, as part of the original's infrastructure",
	},
	{
		// Controllers take this UID for the cluster's ID, and name or tag what they make with it.
		kinds: []string{"Namespace"}, when: keyEndsIn("/namespaces/kube-system"),
		newUID: true, change: "new UID",
	},
	{
		// Google's Ingress controller keeps another such ID here, and makes a new one if it is missing.
		kinds: []string{"ConfigMap"}, when: keyEndsIn("/configmaps/kube-system/ingress-uid"),
		leaveOut: true, change: "left out, as it holds the original's ID",
	},
	{
		kinds: []string{"PersistentVolume"}, when: waitsOnlyForItsDisk,
		leaveOut: true, change: "left out, as being deleted",
	},
	{
		kinds: []string{"PersistentVolume"},
		edit:  disconnectVolume, change: "policy Retain, and cut off from the original's disk",
	},
	{
		kinds: []string{"VolumeSnapshotContent.snapshot.storage.k8s.io", "VolumeGroupSnapshotContent.groupsnapshot.storage.k8s.io"},
		edit:  retainSnapshot, change: "policy Retain",
	},
	// A driver names a new disk or snapshot for the UID of the request, and returns the one that has that name already.
	{
		kinds: []string{"PersistentVolumeClaim"}, when: lacks("spec", "volumeName"),
		newUID: true, change: "new UID, as not yet bound",
	},
	{
		kinds: []string{"VolumeSnapshot.snapshot.storage.k8s.io"}, when: lacks("status", "boundVolumeSnapshotContentName"),
		newUID: true, change: "new UID, as not yet bound",
	},
	{
		kinds: []string{"VolumeGroupSnapshot.groupsnapshot.storage.k8s.io"}, when: lacks("status", "boundVolumeGroupSnapshotContentName"),
		newUID: true, change: "new UID, as not yet bound",
	},
	{
		// Without its finalizers, nothing would end its deletion.
		kinds: loadBalancerKinds, when: func(o object) bool { return o.Terminating() && mayHaveLoadBalancer(o) },
		leaveOut: true, change: "left out, as being deleted",
	},
	{
		kinds: loadBalancerKinds, when: mayHaveLoadBalancer,
		newUID: true, edit: disconnectLoadBalancer, change: "new UID, and cut off from the original's load balancer",
	},
	{
		kinds: slices.Collect(maps.Keys(podSpecs)), when: namesDisk,
		edit: disconnectInlineVolumes, change: "cut off from the disks that its Pods name",
	},
	{
		kinds: slices.Collect(maps.Keys(podSpecs)), when: runsCloudController,
		edit: holdPods, change: "Pods held by a scheduling gate, as they manage the original's infrastructure",
	},
}

func rulesFor(o object) (fitting []rule, err error) {
	for _, r := range rules {
		switch {
		case !matchesAny(r.kinds, o.kind):
		case r.when != nil && !o.Sealed() && o.Fields() == nil:
			return nil, o.refusal("this build cannot decode it", useNewerRelease)
		case r.when == nil || r.when(o):
			fitting = append(fitting, r)
		}
	}
	return fitting, nil
}

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // The patterns are constants.
		return matches
	})
}

func has(field ...string) func(object) bool {
	return func(o object) bool { return o.Text(field...) != "" }
}

func lacks(field ...string) func(object) bool {
	return func(o object) bool { return o.Text(field...) == "" }
}

func inNamespace(name string) func(object) bool {
	return func(o object) bool { return o.Meta().Namespace == name }
}

func keyEndsIn(suffix string) func(object) bool {
	return func(o object) bool { return strings.HasSuffix(o.key, suffix) }
}
