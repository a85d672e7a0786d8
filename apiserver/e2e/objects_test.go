package e2e

import (
	"context"
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensions "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset/typed/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"
)

// Test objects are in this namespace, unless a test needs an empty one.
const namespace = metav1.NamespaceDefault

// widgets is a custom resource that takes any fields. defineWidgets adds it.
var widgets = schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "widgets"}

// defineWidgets creates the CRD through the first server, and waits for all.
func defineWidgets(t *testing.T, servers ...*server) {
	t.Helper()
	_, err := apiextensions.NewForConfigOrDie(servers[0].RESTConfig()).CustomResourceDefinitions().Create(t.Context(), &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: named(widgets.GroupResource().String()),
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: widgets.Group,
			Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Plural: widgets.Resource, Kind: "Widget"},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
				Name: widgets.Version, Served: true, Storage: true,
				Schema: &apiextensionsv1.CustomResourceValidation{
					OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)},
				},
			}},
		},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	ctx := t.Context()
	for _, s := range servers {
		eventually(t, func(t *assert.CollectT) {
			_, err := s.widgets().List(ctx, metav1.ListOptions{})
			assert.NoError(t, err)
		})
	}
}

func (s *server) widgets() dynamic.ResourceInterface {
	return s.dynamic.Resource(widgets).Namespace(namespace)
}

// newWidget returns a widget whose "entries" field lists entries.
func newWidget(name string, entries ...string) *unstructured.Unstructured {
	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(widgets.GroupVersion().WithKind("Widget"))
	widget.SetName(name)
	_ = unstructured.SetNestedStringSlice(widget.Object, entries, "entries") // Fails only below a non-map.
	return widget
}

func entriesOf(widget *unstructured.Unstructured) []string {
	entries, _, _ := unstructured.NestedStringSlice(widget.Object, "entries")
	return entries
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func (s *server) createConfigMap(t *testing.T, name string) *corev1.ConfigMap {
	t.Helper()
	created, err := s.client.CoreV1().ConfigMaps(namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: named(name)}, metav1.CreateOptions{})
	require.NoError(t, err)
	return created
}

func (s *server) createSecret(t *testing.T, name, password string) {
	t.Helper()
	secret := &corev1.Secret{ObjectMeta: named(name), StringData: map[string]string{"password": password}}
	_, err := s.client.CoreV1().Secrets(namespace).Create(t.Context(), secret, metav1.CreateOptions{})
	require.NoError(t, err)
}

func (s *server) createEvent(t *testing.T, name string) *corev1.Event {
	t.Helper()
	event := &corev1.Event{ObjectMeta: named(name), InvolvedObject: corev1.ObjectReference{Namespace: namespace}}
	created, err := s.client.CoreV1().Events(namespace).Create(t.Context(), event, metav1.CreateOptions{})
	require.NoError(t, err)
	return created
}

// createNodePort lets the server choose if nodePort is 0.
func (s *server) createNodePort(ctx context.Context, name string, nodePort int32) (*corev1.Service, error) {
	return s.client.CoreV1().Services(namespace).Create(ctx, &corev1.Service{
		ObjectMeta: named(name),
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort, Ports: []corev1.ServicePort{{Port: 80, NodePort: nodePort}}},
	}, metav1.CreateOptions{})
}

// ciphertextPrefix starts every Secret that is stored under encryptSecretsFlag.
const ciphertextPrefix = "k8s:enc:aesgcm:v1:test:"

// encryptSecretsFlag uses AES-GCM, which authenticates the storage key as well.
func encryptSecretsFlag(t *testing.T) string {
	t.Helper()
	return "--encryption-provider-config=" + writeFile(t, fmt.Sprintf(`
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aesgcm: {keys: [{name: test, secret: %q}]}
`, base64.StdEncoding.EncodeToString([]byte("a test key of exactly 32 bytes.."))))
}

// runInformer runs informer until the test ends, and waits for its first list.
func runInformer(t *testing.T, informer cache.SharedInformer) {
	t.Helper()
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		informer.RunWithContext(t.Context())
	}()
	t.Cleanup(func() { <-stopped })
	eventually(t, func(t *assert.CollectT) { assert.True(t, informer.HasSynced()) })
}
