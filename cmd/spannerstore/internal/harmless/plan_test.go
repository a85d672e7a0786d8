package harmless

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/table"
)

// cluster has values by their keys, less the prefix.
type cluster map[string][]byte

func (c cluster) plan(t *testing.T) (Result, error) {
	return Plan(t.Context(), func(yield func(table.Row, error) bool) {
		for _, key := range slices.Sorted(maps.Keys(c)) {
			if !yield(table.Row{Key: "/registry/" + key, Value: c[key]}, nil) {
				return
			}
		}
	}, Options{Copy: "staging", EtcdPrefix: "/registry"})
}

func (c cluster) copied(t *testing.T) cluster {
	t.Helper()
	result, err := c.plan(t)
	require.NoError(t, err)
	copied := cluster{}
	for key, value := range c {
		if changed, found := result.Values["/registry/"+key]; found {
			value = changed
		}
		if !result.LeftOut["/registry/"+key] {
			copied[key] = value
		}
	}
	return copied
}

func TestWhatBecomesOfEachKind(t *testing.T) {
	const (
		same, leftOut = "{}", ""
		deleted       = `deletionTimestamp: "2026-03-01T09:30:00Z"`
		cutOff        = `{driver: ` + nobody + `}`
		gated         = `schedulingGates: [{name: ` + nobody + `}]`
	)
	for name, c := range map[string]struct {
		kind, before string
		// change is a merge patch.
		change string
		newUID bool
	}{
		"node":          {kind: "v1 Node", before: `{}`, change: leftOut},
		"CSI node":      {kind: "storage.k8s.io/v1 CSINode", before: `{}`, change: leftOut},
		"attachment":    {kind: "storage.k8s.io/v1 VolumeAttachment", before: `{}`, change: leftOut},
		"node's lease":  {kind: "coordination.k8s.io/v1 Lease", before: `{metadata: {namespace: kube-node-lease}}`, change: leftOut},
		"other lease":   {kind: "coordination.k8s.io/v1 Lease", before: `{metadata: {namespace: kube-system}}`, change: same},
		"bound pod":     {kind: "v1 Pod", before: `{spec: {nodeName: worker}}`, change: leftOut},
		"pending pod":   {kind: "v1 Pod", before: `{spec: {containers: [{image: "nginx:1"}]}}`, change: same},
		"machine":       {kind: "cluster.x-k8s.io/v1beta2 Machine", before: `{}`, change: leftOut},
		"its instance":  {kind: "infrastructure.cluster.x-k8s.io/v1beta2 AWSMachine", before: `{}`, change: leftOut},
		"node claim":    {kind: "karpenter.sh/v1 NodeClaim", before: `{}`, change: leftOut},
		"target group":  {kind: "elbv2.k8s.aws/v1beta1 TargetGroupBinding", before: `{}`, change: leftOut},
		"another Node":  {kind: "example.com/v1 Node", before: `{}`, change: same},
		"bound claim":   {kind: "v1 PersistentVolumeClaim", before: `{spec: {volumeName: disk}}`, change: same},
		"pending claim": {kind: "v1 PersistentVolumeClaim", before: `{}`, change: same, newUID: true},
		"CSI volume": {
			kind: "v1 PersistentVolume",
			before: `{metadata: {` + deleted + `, annotations: {pv.kubernetes.io/provisioned-by: ebs, team: a},
				finalizers: [external-provisioner.volume.kubernetes.io/finalizer, kubernetes.io/pv-protection, external-attacher/ebs]},
				spec: {persistentVolumeReclaimPolicy: Delete, csi: {driver: ebs, volumeHandle: vol-1}}}`,
			change: `{metadata: {annotations: {pv.kubernetes.io/provisioned-by: null}, finalizers: [kubernetes.io/pv-protection]},
				spec: {persistentVolumeReclaimPolicy: Retain, csi: ` + cutOff + `}}`,
		},
		"NFS volume": {
			kind: "v1 PersistentVolume", before: `{spec: {persistentVolumeReclaimPolicy: Recycle, nfs: {server: filer, path: /}}}`,
			change: `{spec: {persistentVolumeReclaimPolicy: Retain, nfs: null, csi: {driver: ` + nobody + `, volumeHandle: one}}}`,
		},
		"volume about to go": {kind: "v1 PersistentVolume", before: `{metadata: {` + deleted + `, finalizers: [kubernetes.io/pv-controller]}}`, change: leftOut},
		"snapshot content": {
			kind: "snapshot.storage.k8s.io/v1 VolumeSnapshotContent", before: `{spec: {deletionPolicy: Delete}}`, change: `{spec: {deletionPolicy: Retain}}`,
		},
		"pending snapshot": {kind: "snapshot.storage.k8s.io/v1 VolumeSnapshot", before: `{}`, change: same, newUID: true},
		"plain service":    {kind: "v1 Service", before: `{spec: {type: ClusterIP}}`, change: same},
		"load balancer": {
			kind: "v1 Service", newUID: true,
			before: `{metadata: {finalizers: [service.kubernetes.io/load-balancer-cleanup], annotations: {kubernetes.digitalocean.com/load-balancer-id: "7",
				service.beta.kubernetes.io/aws-load-balancer-scheme: internal, external-dns.alpha.kubernetes.io/hostname: shop.example.com}},
				spec: {type: LoadBalancer, loadBalancerIP: 192.0.2.1}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}}`,
			change: `{metadata: {finalizers: null, annotations: {kubernetes.digitalocean.com/load-balancer-id: null, external-dns.alpha.kubernetes.io/hostname: null}},
				spec: {loadBalancerIP: null, loadBalancerClass: ` + nobody + `}, status: null}`,
		},
		"former load balancer": {
			kind: "v1 Service", newUID: true,
			before: `{metadata: {finalizers: [service.k8s.aws/resources]}, spec: {type: ClusterIP}}`, change: `{metadata: {finalizers: null}}`,
		},
		"load balancer about to go": {kind: "v1 Service", before: `{metadata: {` + deleted + `}, spec: {type: LoadBalancer}}`, change: leftOut},
		"ingress": {
			kind: "networking.k8s.io/v1 Ingress", newUID: true,
			before: `{metadata: {annotations: {kubernetes.io/ingress.class: gce, ingress.kubernetes.io/url-map: k8s2-um}}}`,
			change: `{metadata: {annotations: null}, spec: {ingressClassName: ` + nobody + `}}`,
		},
		"gateway": {
			kind: "gateway.networking.k8s.io/v1 Gateway", newUID: true,
			before: `{spec: {gatewayClassName: gke, addresses: [{value: shop}]}, status: {addresses: [{value: 192.0.2.1}]}}`,
			change: `{spec: {gatewayClassName: ` + nobody + `, addresses: null}, status: null}`,
		},
		"inline disk": {
			kind:   "apps/v1 Deployment",
			before: `{spec: {template: {spec: {volumes: [{name: a, nfs: {server: filer}}, {name: b, emptyDir: {}}]}}}}`,
			change: `{spec: {template: {spec: {volumes: [{name: a, csi: ` + cutOff + `}, {name: b, emptyDir: {}}]}}}}`,
		},
		"autoscaler": {
			kind:   "apps/v1 Deployment",
			before: `{spec: {template: {spec: {containers: [{image: "mirror:5000/karpenter/controller:1.5@sha256:00"}]}}}}`,
			change: `{spec: {template: {spec: {` + gated + `}}}}`,
		},
		"revision of a cloud's controller": {
			kind:   "apps/v1 ControllerRevision",
			before: `{data: {spec: {template: {spec: {containers: [{image: openstack-cloud-controller-manager}]}}}}}`,
			change: `{data: {spec: {template: {spec: {` + gated + `}}}}}`,
		},
		"other controller": {kind: "apps/v1 Deployment", before: `{spec: {template: {spec: {containers: [{image: ingress-nginx/controller}]}}}}`, change: same},
	} {
		t.Run(name, func(t *testing.T) {
			original := storedtest.New(c.kind, "one", "1").Set(c.before)
			copied := cluster{"things/one": original.Value()}.copied(t)
			if c.change == leftOut {
				require.Empty(t, copied)
				return
			}
			for range 2 {
				found := stored.NewObject(copied["things/one"])
				require.Equal(t, c.newUID, found.Meta().UID != storedtest.UID("1"))
				require.Equal(t, original.Set(c.change).Set(fmt.Sprintf("{metadata: {uid: %s}}", found.Meta().UID)).Stored().Fields(), found.Fields())
				// A copy of the copy needs no more changes.
				copied = copied.copied(t)
			}
		})
	}
}

func TestDependentsGoWithTheirOwners(t *testing.T) {
	ownedBy := func(kind, digit string, owners ...string) []byte {
		var references []string
		for _, owner := range owners {
			references = append(references, fmt.Sprintf("{uid: %s}", storedtest.UID(owner)))
		}
		return storedtest.New(kind, "one", digit).Set("{metadata: {ownerReferences: [" + strings.Join(references, ",") + "]}}").Value()
	}
	require.Equal(t, cluster{
		"configmaps/a/shared": ownedBy("v1 ConfigMap", "4", "9"),
		"namespaces/a":        ownedBy("v1 Namespace", "5"),
	}, cluster{
		"minions/one":                        ownedBy("v1 Node", "1"),
		"example.com/interfaces/one":         ownedBy("example.com/v1 Interface", "2", "1"),
		"example.com/addresses/a/one":        ownedBy("example.com/v1 Address", "3", "2"),
		"configmaps/a/shared":                ownedBy("v1 ConfigMap", "4", "1", "9"),
		"pods/a/sorted-after-its-owner":      ownedBy("v1 Pod", "6", "3"),
		"namespaces/a":                       ownedBy("v1 Namespace", "5", "1"),
		"configmaps/kube-system/ingress-uid": []byte("k8s:enc:aescbc:v1:key:"),
	}.copied(t))
}

func TestReferencesFollowAndNamesStay(t *testing.T) {
	old := storedtest.UID("1")
	copied := cluster{
		"namespaces/kube-system": storedtest.New("v1 Namespace", "kube-system", "1").Value(),
		"configmaps/a/id":        storedtest.New("v1 ConfigMap", string(old), "2").Set(fmt.Sprintf("{data: {cluster: %s}}", old)).Value(),
	}.copied(t)
	renewed, referrer := stored.NewObject(copied["namespaces/kube-system"]).Meta().UID, stored.NewObject(copied["configmaps/a/id"])
	require.NotEqual(t, old[:8], renewed[:8])
	require.EqualValues(t, renewed, referrer.Text("data", "cluster"))
	require.EqualValues(t, old, referrer.Meta().Name)
}

func TestAUIDThatIsNoUUIDIsReplacedToo(t *testing.T) {
	copied := cluster{"namespaces/kube-system": storedtest.New("v1 Namespace", "kube-system", "1").Set(`{metadata: {uid: short}}`).Value()}.copied(t)
	require.Len(t, stored.NewObject(copied["namespaces/kube-system"]).Meta().UID, len(storedtest.UID("1")))
}

func TestTheSameClusterGetsTheSamePlan(t *testing.T) {
	original := cluster{
		"minions/one":            storedtest.New("v1 Node", "one", "1").Value(),
		"namespaces/kube-system": storedtest.New("v1 Namespace", "kube-system", "2").Value(),
		"services/specs/a/shop":  storedtest.New("v1 Service", "shop", "3").Set(`{spec: {type: LoadBalancer, selector: {a: b, c: d}}}`).Value(),
	}
	first, err := original.plan(t)
	require.NoError(t, err)
	require.Len(t, first.Values, 2)
	second, err := original.plan(t)
	require.NoError(t, err)
	require.Equal(t, first, second)
}

func TestEncryptedSecretIsRefusedOnlyWhereItsOwnerMayGetANewUID(t *testing.T) {
	secret := []byte("k8s:enc:aescbc:v1:key:")
	original := cluster{
		"services/specs/a/shop": storedtest.New("v1 Service", "shop", "1").Set(`{spec: {type: LoadBalancer}}`).Value(),
		"secrets/b/login":       secret,
	}
	require.Equal(t, secret, original.copied(t)["secrets/b/login"])
	original["secrets/a/certificate"] = secret
	_, err := original.plan(t)
	require.ErrorContains(t, err, "/registry/secrets/a/certificate")
}

func TestWhatCannotBeChangedIsRefused(t *testing.T) {
	for message, value := range map[string][]byte{
		"fields that this build of spannerstore does not know": storedtest.New("v1 PersistentVolume", "one", "1").WithUnknownField("new").Value,
		"cannot decode it": bytes.Replace(storedtest.New("v1 PersistentVolumeClaim", "one", "1").Value(), []byte("v1"), []byte("v9"), 1),
		"give the apiservers' --encryption-provider-config": []byte("k8s:enc:aescbc:v1:key:"),
	} {
		_, err := cluster{"persistentvolumes/one": value}.plan(t)
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, "/registry/persistentvolumes/one")
	}
}
