package e2e

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

func (p pair) testNodePorts(t *testing.T) {
	ctx := t.Context()
	// Both servers update the allocator's one row at the same time.
	services := make([]*corev1.Service, 10)
	var creators sync.WaitGroup
	for i := range services {
		creators.Go(func() {
			var err error
			services[i], err = []*server{p.a, p.b}[i%2].createNodePort(ctx, fmt.Sprint("port-", i), 0)
			assert.NoError(t, err)
		})
	}
	creators.Wait()
	require.False(t, t.Failed())
	ports, addresses := sets.New[int32](), sets.New[string]()
	for _, service := range services {
		ports.Insert(service.Spec.Ports[0].NodePort)
		addresses.Insert(service.Spec.ClusterIP)
	}
	require.Len(t, ports, len(services))
	require.Len(t, addresses, len(services))

	port := services[0].Spec.Ports[0].NodePort
	_, err := p.b.createNodePort(ctx, "taken", port)
	require.ErrorContains(t, err, "already allocated")
	require.NoError(t, p.a.client.CoreV1().Services(namespace).Delete(ctx, services[0].Name, metav1.DeleteOptions{}))
	_, err = p.b.createNodePort(ctx, "released", port)
	require.NoError(t, err)
	require.NotEmpty(t, storedValue(t, p.database, pairPrefix+"/ranges/servicenodeports"))
}

func (p pair) testLeases(t *testing.T) {
	p.awaitEndpoints(t, addressA, addressB)
	endpoints := storedRows(t, p.database, pairPrefix+"/masterleases/")
	require.Len(t, endpoints, 2)
	for key, row := range endpoints {
		assert.Equal(t, 15*time.Second, row.TTL, key)
	}

	// A peer lease is named after the server's identity, which follows from the
	// host's name, so these two servers renew the same one.
	identities, err := p.a.client.CoordinationV1().Leases(metav1.NamespaceSystem).List(t.Context(), metav1.ListOptions{LabelSelector: "apiserver.kubernetes.io/identity=kube-apiserver"})
	require.NoError(t, err)
	require.NotEmpty(t, identities.Items)
	peers := storedRows(t, p.database, pairPrefix+"/peerserverleases/")
	for _, identity := range identities.Items {
		assert.Equal(t, 15*time.Second, peers[pairPrefix+"/peerserverleases/"+identity.Name].TTL, identity.Name)
	}
}

// awaitEndpoints waits until the kubernetes Service leads to exactly these addresses.
func (p pair) awaitEndpoints(t *testing.T, want ...string) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		slice, err := p.a.client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		require.NoError(t, err)
		var addresses []string
		for _, endpoint := range slice.Endpoints {
			addresses = append(addresses, endpoint.Addresses...)
		}
		assert.ElementsMatch(t, want, addresses)
	})
}
