package harmless

import (
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// podSpecs are where each kind has a Pod's spec. A controller and its revisions get the same edit, so they still match.
var podSpecs = map[string][]string{
	"Pod":                     {"spec"},
	"ReplicationController":   {"spec", "template", "spec"},
	"Deployment.apps":         {"spec", "template", "spec"},
	"ReplicaSet.apps":         {"spec", "template", "spec"},
	"StatefulSet.apps":        {"spec", "template", "spec"},
	"DaemonSet.apps":          {"spec", "template", "spec"},
	"ControllerRevision.apps": {"data", "spec", "template", "spec"},
	"Job.batch":               {"spec", "template", "spec"},
	"CronJob.batch":           {"spec", "jobTemplate", "spec", "template", "spec"},
}

// sharedStorageDrivers mount remote storage that a Pod names itself. Other inline drivers serve secrets or scratch space.
var sharedStorageDrivers = []string{"nfs.csi.k8s.io", "smb.csi.k8s.io", "file.csi.azure.com", "blob.csi.azure.com", "gcsfuse.csi.storage.gke.io"}

// cloudControllers are patterns for the end of an image's repository. These controllers find cloud
// resources by a name in their own configuration, and most delete those that no object stands for.
var cloudControllers = strings.Fields(`karpenter karpenter/controller karpenter-* cluster-autoscaler* *cloud-controller-manager*
	machine-controller-manager* aws-load-balancer-controller aws-alb-ingress-controller kube-ingress-aws-controller
	ingress-gce-glbc* azure-application-gateway/kubernetes-ingress external-dns crossplane velero`)

func podSpecOf(u *unstructured.Unstructured) fields {
	return fieldsAt(u.Object, podSpecs[u.GroupVersionKind().GroupKind().String()]...)
}

func (o object) podSpec() fields { return fieldsAt(o.Fields(), podSpecs[o.kind]...) }

func isRemote(volume fields) bool {
	driver, _ := fieldsAt(volume, "csi")["driver"].(string)
	return remoteSourceOf(volume) != "" || slices.Contains(sharedStorageDrivers, driver)
}

func namesDisk(o object) bool { return slices.ContainsFunc(itemsOf(o.podSpec(), "volumes"), isRemote) }

func disconnectInlineVolumes(u *unstructured.Unstructured) {
	for _, volume := range itemsOf(podSpecOf(u), "volumes") {
		if isRemote(volume) {
			delete(volume, remoteSourceOf(volume))
			volume["csi"] = fields{"driver": nobody}
		}
	}
}

func runsCloudController(o object) bool {
	return slices.ContainsFunc(itemsOf(o.podSpec(), "containers"), func(container fields) bool {
		image, _ := container["image"].(string)
		directory, name := path.Split(image)
		name, _, _ = strings.Cut(name, "@")
		name, _, _ = strings.Cut(name, ":")
		return matchesAny(cloudControllers, name) || matchesAny(cloudControllers, path.Base(directory)+"/"+name)
	})
}

// holdPods uses a gate, which fits every kind, and which applying the same manifest again leaves in place.
func holdPods(u *unstructured.Unstructured) {
	spec := podSpecOf(u)
	if !slices.ContainsFunc(itemsOf(spec, "schedulingGates"), func(gate fields) bool { return gate["name"] == nobody }) {
		gates, _ := spec["schedulingGates"].([]any)
		spec["schedulingGates"] = append(gates, fields{"name": nobody})
	}
}
