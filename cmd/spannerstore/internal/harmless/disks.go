package harmless

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// volumeProtection keeps a volume while it is bound. Its other finalizers wait for a driver to detach or delete the disk.
const volumeProtection = "kubernetes.io/pv-protection"

// remoteSources are the fields of a volume that name storage outside the Node, apart from csi.
var remoteSources = strings.Fields(`awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker gcePersistentDisk
	glusterfs iscsi nfs photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume`)

// disconnectVolume also takes the driver away, since Retain does not keep a disk from being attached, written or resized.
func disconnectVolume(u *unstructured.Unstructured) {
	stored.SetField(u, string(corev1.PersistentVolumeReclaimRetain), "spec", "persistentVolumeReclaimPolicy")
	keepFinalizers(u, volumeProtection)
	// These two tell a provisioner that the volume is its own to delete.
	unstructured.RemoveNestedField(u.Object, "metadata", "annotations", "pv.kubernetes.io/provisioned-by")
	unstructured.RemoveNestedField(u.Object, "metadata", "annotations", "pv.kubernetes.io/migrated-to")
	spec := stored.Field[stored.Map](u.Object, "spec")
	if csi := stored.Field[stored.Map](spec, "csi"); csi != nil {
		csi["driver"] = nobody
	}
	if source := remoteSourceOf(spec); source != "" {
		delete(spec, source)
		spec["csi"] = stored.Map{"driver": nobody, "volumeHandle": u.GetName()}
	}
}

func remoteSourceOf(volume stored.Map) string {
	for _, source := range remoteSources {
		if volume[source] != nil {
			return source
		}
	}
	return ""
}

// retainSnapshot leaves the driver, so that the copy can make disks of its own from the snapshot.
func retainSnapshot(u *unstructured.Unstructured) {
	stored.SetField(u, "Retain", "spec", "deletionPolicy")
}
