//go:build restore

package e2e

import (
	"context"
	"encoding/base64"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

var commandPath = flag.String("spannerstore", filepath.Join(checkout, "bin", "spannerstore"), "the `path` of the command whose restores are tested")

// incident is a whole cluster, and its operator.
type incident struct {
	*server
	database    string
	controllers *local.Components
	// The files are the apiserver's encryption configuration, its audit log, and the administrator's kubeconfig.
	encryptionFile, auditFile, kubeconfig string
	// key numbers the current encryption key.
	key int
}

// startIncident returns a cluster with encrypted Secrets, upstream's controllers and two simulated nodes.
func startIncident(t *testing.T) *incident {
	dir := t.TempDir()
	c := &incident{
		database: spannertest.NewDatabase(t), key: 1,
		encryptionFile: filepath.Join(dir, "encryption.yaml"), auditFile: filepath.Join(dir, "audit.log"), kubeconfig: filepath.Join(dir, "kubeconfig"),
	}
	writeKeys(t, c.encryptionFile, c.key)
	policy := writeFile(t, `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]}]}`)
	c.server = startServer(t, local.SpannerFlags(c.database, "--encryption-provider-config="+c.encryptionFile, "--audit-policy-file="+policy, "--audit-log-path="+c.auditFile)...)
	require.NoError(t, c.WriteKubeconfig(c.kubeconfig))

	nodes := local.NewComponents(t.Context())
	t.Cleanup(nodes.Kill)
	c.startControllers(t.Context(), t)
	t.Cleanup(func() { c.controllers.Kill() })
	require.NoError(t, nodes.StartScheduler(&c.APIServer))
	require.NoError(t, nodes.StartKWOK(&c.APIServer))
	require.NoError(t, nodes.AddNodes(&c.APIServer, 2))
	// It stands for the Secrets that any real cluster has.
	c.create(t, secrets, metav1.NamespaceSystem, `{kind: Secret, metadata: {name: bystander}}`)
	return c
}

func (c *incident) startControllers(ctx context.Context, t *testing.T) {
	c.controllers = local.NewComponents(ctx)
	require.NoError(t, c.controllers.StartControllerManager(&c.APIServer, "--kube-api-qps=200", "--kube-api-burst=400", "--pvclaimbinder-sync-period=2s"))
}

// writeKeys writes an encryption configuration whose first key is the current one.
func writeKeys(t *testing.T, path string, numbers ...int) {
	var keys []string
	for _, number := range numbers {
		keys = append(keys, fmt.Sprintf("{name: key%d, secret: %q}", number, base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%032d", number))))
	}
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, `
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{aesgcm: {keys: [%s]}}]}]`, strings.Join(keys, ", ")), 0o600))
}

// everyKey returns the flag for a configuration that has the current key and all earlier ones.
func (c *incident) everyKey(t *testing.T) string {
	var numbers []int
	for number := c.key; number > 0; number-- {
		numbers = append(numbers, number)
	}
	path := filepath.Join(t.TempDir(), "keys.yaml")
	writeKeys(t, path, numbers...)
	return "--encryption-provider-config=" + path
}

// rotateKey rewrites every Secret under a new key, and removes the old one.
func (c *incident) rotateKey(t *testing.T) {
	c.key++
	writeKeys(t, c.encryptionFile, c.key, c.key-1)
	c.restart(t)
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		list, err := c.dynamic.Resource(secrets).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		for _, secret := range list.Items {
			_, err := c.in(secrets, secret.GetNamespace()).Update(ctx, &secret, metav1.UpdateOptions{})
			require.NoError(t, err)
		}
	})
	writeKeys(t, c.encryptionFile, c.key)
	c.restart(t)
}

// restart returns once the apiserver is ready, and the controllers, which start afresh, are at work.
func (c *incident) restart(t *testing.T) {
	c.controllers.Kill()
	c.process.Kill()
	start(t, c.server)
	c.startControllers(context.WithoutCancel(t.Context()), t)
	c.awaitCollector(t)
}

// awaitCollector waits until the garbage collector has deleted an object whose owner never existed.
func (c *incident) awaitCollector(t *testing.T) {
	c.create(t, configMaps, metav1.NamespaceSystem, `{kind: ConfigMap, metadata: {name: dangling, ownerReferences: [{apiVersion: v1, kind: ConfigMap, name: none, uid: none}]}}`)
	awaitGone(t, c.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get, "dangling")
}

// operate returns all that the command prints.
func (c *incident) operate(t *testing.T, args ...string) (string, error) {
	output, err := exec.CommandContext(t.Context(), *commandPath, append(args, "--database="+c.database)...).CombinedOutput()
	return string(output), err
}

// restore follows the command's advice to run it again where controllers write the same objects.
func (c *incident) restore(t *testing.T, args ...string) (reports string) {
	t.Helper()
	for run := 1; ; run++ {
		report, err := c.operate(t, append([]string{"restore", "--yes"}, args...)...)
		t.Logf("restore %s\n%s", strings.Join(args, " "), report)
		reports += report
		if err == nil {
			return reports
		}
		require.Contains(t, report, "changed after the plan; to restore that too, run it again")
		require.Less(t, run, 5)
	}
}

// follow runs a command line that was given as advice.
func (c *incident) follow(t *testing.T, line string) {
	t.Helper()
	words := strings.Fields(line)
	if words[0] == "helm" {
		c.helm(t, words[1:]...)
		return
	}
	require.Equal(t, []string{"spannerstore", "restore"}, words[:2])
	c.restore(t, words[2:]...)
}

func (c *incident) helm(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), filepath.Join(checkout, "bin", "stock", "helm", "bin", "helm"), args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.kubeconfig, "HOME="+filepath.Dir(c.kubeconfig))
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "helm %v: %s", args, output)
	return string(output)
}

// now returns the current revision, as the emulator's clock is not this machine's.
func (c *incident) now(t *testing.T) string {
	return c.patch(t, namespaces, "", metav1.NamespacePublic, fmt.Sprintf(`{metadata: {annotations: {mark: %q}}}`, metav1.NowMicro().String())).GetResourceVersion()
}

func core(resource string) schema.GroupVersionResource {
	return schema.GroupVersionResource{Version: "v1", Resource: resource}
}

var (
	accounts, claims, configMaps = core("serviceaccounts"), core("persistentvolumeclaims"), core("configmaps")
	namespaces, secrets          = core("namespaces"), core("secrets")
	services, volumes            = core("services"), core("persistentvolumes")

	cronJobs    = schema.GroupVersionResource{Group: "batch", Version: "v1", Resource: "cronjobs"}
	jobs        = schema.GroupVersionResource{Group: "batch", Version: "v1", Resource: "jobs"}
	deployments = schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "deployments"}
	definitions = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
)

func (c *incident) in(resource schema.GroupVersionResource, namespace string) dynamic.ResourceInterface {
	return c.dynamic.Resource(resource).Namespace(namespace)
}

// create takes YAML without its apiVersion.
func (c *incident) create(t *testing.T, resource schema.GroupVersionResource, namespace, manifest string) *unstructured.Unstructured {
	t.Helper()
	object := &unstructured.Unstructured{}
	require.NoError(t, yaml.Unmarshal([]byte(manifest), &object.Object))
	object.SetAPIVersion(resource.GroupVersion().String())
	created, err := c.in(resource, namespace).Create(t.Context(), object, metav1.CreateOptions{})
	require.NoError(t, err)
	return created
}

func (c *incident) patch(t *testing.T, resource schema.GroupVersionResource, namespace, name, patch string, subresource ...string) *unstructured.Unstructured {
	t.Helper()
	encoded, err := yaml.YAMLToJSON([]byte(patch))
	require.NoError(t, err)
	patched, err := c.in(resource, namespace).Patch(t.Context(), name, types.MergePatchType, encoded, metav1.PatchOptions{FieldManager: "kubectl-patch"}, subresource...)
	require.NoError(t, err)
	return patched
}

// remove deletes an object, if there is one, and waits until it is gone.
func (c *incident) remove(t *testing.T, resource schema.GroupVersionResource, namespace, name string) {
	t.Helper()
	if c.find(t, resource, namespace, name) == nil {
		return
	}
	require.NoError(t, c.in(resource, namespace).Delete(t.Context(), name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}))
	awaitGone(t, func(ctx context.Context, name string, options metav1.GetOptions) (metav1.Object, error) {
		return c.in(resource, namespace).Get(ctx, name, options)
	}, name)
}
