package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

const clonedNodes = 12

// cloudCluster is what the tenant blue holds, as its apiservers see it.
type cloudCluster struct {
	host
	prefix  string
	keyring *stored.Keyring
}

func (c cloudCluster) fill() {
	service := storedtest.New("v1 Service", "shop", "1").Set(`{spec: {type: LoadBalancer}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}}`)
	objects := map[string]storedtest.Object{
		"namespaces/kube-system":      storedtest.New("v1 Namespace", "kube-system", "2"),
		"services/specs/default/shop": service,
		"endpointslices/default/shop": storedtest.New("discovery.k8s.io/v1 EndpointSlice", "shop", "3").OwnedBy("controller", service),
		"secrets/team/login":          storedtest.New("v1 Secret", "login", "4"),
		"volumeattachments/disk":      storedtest.New("storage.k8s.io/v1 VolumeAttachment", "disk", "5"),
		"persistentvolumes/disk": storedtest.New("v1 PersistentVolume", "disk", "6").
			Set(`{spec: {persistentVolumeReclaimPolicy: Delete, csi: {driver: ebs, volumeHandle: vol-1}}}`),
	}
	for i := range clonedNodes {
		name := fmt.Sprintf("worker-%02d", i)
		objects["minions/"+name] = storedtest.New("v1 Node", name, "7")
	}
	client := c.client("blue")
	for key, object := range objects {
		value, err := c.keyring.Seal(c.t.Context(), kubekeys.ResourceOf(key), c.prefix+key, object.Stored())
		require.NoError(c.t, err)
		_, err = client.Put(c.t.Context(), c.prefix+key, string(value))
		require.NoError(c.t, err)
	}
}

func newCloudCluster(t *testing.T, prefix, encryptionFile string) cloudCluster {
	c := cloudCluster{host: newHost(t), prefix: prefix}
	if !strings.HasPrefix(prefix, "/blue/") {
		c.run("tenant", "add", "blue", "--own-keys")
	}
	if encryptionFile != "" {
		var err error
		c.keyring, err = stored.LoadKeyring(t.Context(), encryptionFile)
		require.NoError(t, err)
	}
	c.fill()
	return c
}

func (c cloudCluster) valuesOf(tenant string) map[string]string {
	return contentsOf(c.t, c.client(tenant), c.prefix)
}

func (c cloudCluster) requireHarmless(tenant string) {
	t, values := c.t, c.valuesOf(tenant)
	objects := map[string]*stored.Object{}
	for key, value := range values {
		relative := strings.TrimPrefix(key, c.prefix)
		objects[relative] = c.keyring.Open(t.Context(), kubekeys.ResourceOf(relative), key, []byte(value))
		require.True(t, objects[relative].Readable(), key)
	}
	require.Equal(t, []string{"endpointslices/default/shop", "namespaces/kube-system", "persistentvolumes/disk", "secrets/team/login", "services/specs/default/shop"},
		slices.Sorted(maps.Keys(objects)))
	service, volume := objects["services/specs/default/shop"], objects["persistentvolumes/disk"]
	require.Equal(t, "Retain", volume.Text("spec", "persistentVolumeReclaimPolicy"))
	require.NotEqual(t, "ebs", volume.Text("spec", "csi", "driver"))
	require.NotEqual(t, storedtest.UID("1"), service.Meta().UID)
	require.Empty(t, service.List("status", "loadBalancer", "ingress"))
	require.Equal(t, service.Meta().UID, objects["endpointslices/default/shop"].Meta().OwnerReferences[0].UID)
	require.NotEqual(t, storedtest.UID("2"), objects["namespaces/kube-system"].Meta().UID)
	require.Equal(t, c.valuesOf("blue")[c.prefix+"secrets/team/login"], values[c.prefix+"secrets/team/login"])
}

func TestCloneIsHarmlessUnlessExact(t *testing.T) {
	c := newCloudCluster(t, "/registry/", storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "key"))
	original := c.valuesOf("blue")

	text := c.run("tenant", "clone", "blue", "staging")
	c.requireHarmless("staging")
	require.Regexp(t, `Node \(12\): left out.*\n(  /registry/minions/worker-0\d\n){10}  and 2 more\n`, text)

	type change struct {
		Kind string
		Keys []string
	}
	counts := map[string]int{}
	for _, entry := range parse[struct{ Changes []change }](t, c.run("tenant", "clone", "blue", "testing", "-o", "json")).Changes {
		counts[entry.Kind] += len(entry.Keys)
	}
	require.Equal(t, map[string]int{
		"Node": clonedNodes, "VolumeAttachment.storage.k8s.io": 1, "PersistentVolume": 1, "Service": 1, "EndpointSlice.discovery.k8s.io": 1, "Namespace": 1,
	}, counts)
	const system = "/registry/namespaces/kube-system"
	require.NotEqual(t, c.valuesOf("staging")[system], c.valuesOf("testing")[system])

	require.Contains(t, c.run("tenant", "clone", "blue", "twin", "--exact", "-o", "json"), `"exact":true,"changes":[]`)
	require.Equal(t, original, c.valuesOf("twin"))
	require.Equal(t, original, c.valuesOf("blue"))
}

func TestCloneChangesEncryptedValuesOrWritesNothing(t *testing.T) {
	for _, prefix := range []string{"/registry/", "/blue/registry/"} {
		keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", `"*.*"`, "key")
		c := newCloudCluster(t, prefix, keys)
		c.fails("give the apiservers' --encryption-provider-config", "tenant", "clone", "blue", "staging")
		c.fails("under a key that was not given", "tenant", "clone", "blue", "staging", "--"+encryptionFlag, storedtest.WriteKeys(t.TempDir(), "aesgcm", `"*.*"`, "other"))
		require.NotContains(t, c.run("tenant", "ls"), "staging")

		c.run("tenant", "clone", "blue", "staging", "--"+encryptionFlag, keys)
		c.requireHarmless("staging")
		for key, value := range c.valuesOf("staging") {
			require.Equal(t, stored.Encrypted, stored.EncodingOf([]byte(value)), key)
		}
	}
}
