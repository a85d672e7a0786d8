package harmless

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// volumeProtection keeps a volume while it is bound. Its other finalizers wait for a driver to detach or delete the disk.
const volumeProtection = "kubernetes.io/pv-protection"

// remoteSources are the fields of a volume that name storage outside the Node, apart from csi.
var remoteSources = strings.Fields(`awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker gcePersistentDisk
	glusterfs iscsi nfs photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume`)

// provisionerAnnotations tell a provisioner that a volume is its own to delete.
var provisionerAnnotations = []string{"pv.kubernetes.io/provisioned-by", "pv.kubernetes.io/migrated-to"}

func waitsOnlyForItsDisk(o object) bool {
	return o.Terminating() && !slices.Contains(o.Meta().Finalizers, volumeProtection)
}

// disconnectVolume also takes the driver away, since Retain does not keep a disk from being attached, written or resized.
func disconnectVolume(u *unstructured.Unstructured) {
	spec := specOf(u)
	spec["persistentVolumeReclaimPolicy"] = string(corev1.PersistentVolumeReclaimRetain)
	removeFinalizers(u, volumeProtection)
	removeAnnotations(u, func(name string) bool { return slices.Contains(provisionerAnnotations, name) })
	if csi := fieldsAt(spec, "csi"); csi != nil {
		csi["driver"] = nobody
	}
	if source := remoteSourceOf(spec); source != "" {
		delete(spec, source)
		spec["csi"] = fields{"driver": nobody, "volumeHandle": u.GetName()}
	}
}

func remoteSourceOf(volume fields) string {
	for _, source := range remoteSources {
		if volume[source] != nil {
			return source
		}
	}
	return ""
}

// retainSnapshot leaves the driver, so that the copy can make disks of its own from the snapshot.
func retainSnapshot(u *unstructured.Unstructured) { specOf(u)["deletionPolicy"] = "Retain" }
