package harmless

import (
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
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

func podSpecOf(u *unstructured.Unstructured) stored.Map {
	return stored.Field[stored.Map](u.Object, podSpecs[u.GroupVersionKind().GroupKind().String()]...)
}

// podItems returns a list in the spec of the object's Pods, if it has any.
func (o object) podItems(name string) []stored.Map {
	if podSpecs[o.kind] == nil {
		return nil
	}
	return stored.Items(stored.Field[stored.Map](o.Fields(), podSpecs[o.kind]...), name)
}

func isRemote(volume stored.Map) bool {
	return remoteSourceOf(volume) != "" || slices.Contains(sharedStorageDrivers, stored.Field[string](volume, "csi", "driver"))
}

func disconnectInlineVolumes(u *unstructured.Unstructured) {
	for _, volume := range stored.Items(podSpecOf(u), "volumes") {
		if isRemote(volume) {
			delete(volume, remoteSourceOf(volume))
			volume["csi"] = stored.Map{"driver": nobody}
		}
	}
}

func isCloudController(container stored.Map) bool {
	directory, name := path.Split(stored.Field[string](container, "image"))
	name, _, _ = strings.Cut(name, "@")
	name, _, _ = strings.Cut(name, ":")
	return matchesAny(cloudControllers, name) || matchesAny(cloudControllers, path.Base(directory)+"/"+name)
}

// gatePods keeps Pods from starting. A gate fits every kind, and stays if the same manifest is applied again.
func gatePods(u *unstructured.Unstructured) {
	spec := podSpecOf(u)
	if !slices.ContainsFunc(stored.Items(spec, "schedulingGates"), func(gate stored.Map) bool { return gate["name"] == nobody }) {
		spec["schedulingGates"] = append(stored.Field[[]any](spec, "schedulingGates"), stored.Map{"name": nobody})
	}
}
