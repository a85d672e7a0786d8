package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	registration "k8s.io/kube-aggregator/pkg/client/clientset_generated/clientset/typed/apiregistration/v1"

	"github.com/spannerstore/spannerstore/internal/table"
)

func (p pair) testCustomResources(t *testing.T) {
	ctx := t.Context()
	changes := openWatch(t, p.b.widgets().Watch, metav1.ListOptions{})
	created, err := p.a.widgets().Create(ctx, newWidget("gear", "teeth"), metav1.CreateOptions{})
	require.NoError(t, err)
	require.Equal(t, created, requireEvent(t, changes, watch.Added, "gear"))
	require.Contains(t, storedValue(t, p.database, pairPrefix+"/example.com/widgets/default/gear"), `"entries":["teeth"]`)

	created.SetLabels(map[string]string{"updated": "on-b"})
	_, err = p.b.widgets().Update(ctx, created, metav1.UpdateOptions{})
	require.NoError(t, err)
	requireEvent(t, changes, watch.Modified, "gear")
	_, err = p.a.widgets().Update(ctx, created, metav1.UpdateOptions{})
	require.True(t, apierrors.IsConflict(err), "got %v", err)

	require.NoError(t, p.a.widgets().Delete(ctx, "gear", metav1.DeleteOptions{}))
	requireEvent(t, changes, watch.Deleted, "gear")
}

func (p pair) testSizeLimits(t *testing.T) {
	ctx := t.Context()
	const etcdsLimit = 3 << 19
	_, err := p.a.widgets().Create(ctx, newWidget("large", strings.Repeat("x", etcdsLimit)), metav1.CreateOptions{})
	require.NoError(t, err)
	require.NoError(t, p.b.widgets().Delete(ctx, "large", metav1.DeleteOptions{}))

	_, err = p.a.widgets().Create(ctx, newWidget("too-large", strings.Repeat("x", table.MaxValueBytes)), metav1.CreateOptions{})
	require.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
	// Few kinds allow so long a name.
	_, err = p.a.client.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: named(strings.Repeat("n", table.MaxKeyBytes))}, metav1.CreateOptions{})
	require.ErrorContains(t, err, fmt.Sprintf("limit of %d bytes", table.MaxKeyBytes))
	p.a.createConfigMap(t, "after-refusals")
}

func (p pair) testAggregation(t *testing.T) {
	const (
		group     = "aggregated.example.com"
		path      = "/apis/" + group + "/v1"
		discovery = `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"` + group + `/v1","resources":[]}`
	)
	ctx := t.Context()
	mux := http.NewServeMux()
	mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, discovery)
	})
	extension := httptest.NewTLSServer(mux)
	defer extension.Close()

	_, err := p.a.client.CoreV1().Services(namespace).Create(ctx, &corev1.Service{
		ObjectMeta: named("extension"),
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "127.0.0.1"},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	apiServices := registration.NewForConfigOrDie(p.a.RESTConfig()).APIServices()
	_, err = apiServices.Create(ctx, &registrationv1.APIService{
		ObjectMeta: named("v1." + group),
		Spec: registrationv1.APIServiceSpec{
			Group: group, Version: "v1", GroupPriorityMinimum: 1, VersionPriority: 1,
			InsecureSkipTLSVerify: true,
			Service:               &registrationv1.ServiceReference{Namespace: namespace, Name: "extension", Port: new(int32(extension.Listener.Addr().(*net.TCPAddr).Port))},
		},
	}, metav1.CreateOptions{})
	require.NoError(t, err)

	eventually(t, func(t *assert.CollectT) {
		body, err := p.b.get(ctx, path)
		require.NoError(t, err)
		assert.JSONEq(t, discovery, body)
	})
	require.NotEmpty(t, storedValue(t, p.database, pairPrefix+"/apiregistration.k8s.io/apiservices/v1."+group))
	require.NoError(t, apiServices.Delete(ctx, "v1."+group, metav1.DeleteOptions{}))
}
