//go:build restore

package e2e

import (
	"bufio"
	"context"
	"io"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// probation is how long controllers get to undo a restore.
const probation = time.Minute

func TestRestoreUnderControllers(t *testing.T) {
	c := startIncident(t)
	defineWidgets(t, c.server)
	t.Run("kubectl's names", c.testNames)
	t.Run("a deleted namespace", c.testDeletedNamespace)
	t.Run("a deleted deployment", c.testDeletedDeployment)
	t.Run("an owner that is made again at the prompt", c.testOwnerMadeAgain)
	t.Run("a namespace that is still being deleted", c.testTerminatingNamespace)
	t.Run("the owner of an encrypted secret", c.testEncryptedDependent)
}

// testNames compares the command's table of built-in resources with discovery.
func (c *incident) testNames(t *testing.T) {
	lists, err := c.client.ServerPreferredResources()
	require.NoError(t, err)
	for _, list := range lists {
		for _, resource := range list.APIResources {
			if !slices.Contains(resource.Verbs, "watch") {
				continue
			}
			version, err := schema.ParseGroupVersion(list.GroupVersion)
			require.NoError(t, err)
			// The error names the key that the command looked for.
			want, _ := c.operate(t, "get", resource.Name+"."+version.Version+"."+version.Group, "absent", "-n", "here")
			require.Contains(t, want, "there is no object at")
			require.Equal(t, resource.Namespaced, strings.Contains(want, "/here/absent"), want)
			for _, name := range append(resource.ShortNames, resource.SingularName) {
				got, _ := c.operate(t, "get", name, "absent", "-n", "here")
				require.Equal(t, want, got, name)
			}
		}
	}
}

// openShop returns a revision at which a namespace's Deployment is available.
func (c *incident) openShop(t *testing.T, name string) (at string) {
	ctx, labels := t.Context(), map[string]string{"app": "web"}
	_, err := c.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: named(name)}, metav1.CreateOptions{})
	require.NoError(t, err)
	_, err = c.client.CoreV1().Secrets(name).Create(ctx, &corev1.Secret{ObjectMeta: named("login"), StringData: map[string]string{"password": "correct horse"}}, metav1.CreateOptions{})
	require.NoError(t, err)
	_, err = c.client.CoreV1().Services(name).Create(ctx, &corev1.Service{
		ObjectMeta: named("web"), Spec: corev1.ServiceSpec{Selector: labels, Ports: []corev1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	_, err = c.client.AppsV1().Deployments(name).Create(ctx, &appsv1.Deployment{ObjectMeta: named("web"), Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "web", Image: "images.example.com/web"}}},
		},
	}}, metav1.CreateOptions{})
	require.NoError(t, err)
	c.awaitShop(t, name, 2)
	return c.now(t)
}

// awaitShop waits until all that openShop made is there and works.
func (c *incident) awaitShop(t *testing.T, name string, replicas int) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		shop, err := c.client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, corev1.NamespaceActive, shop.Status.Phase)
		secret, err := c.client.CoreV1().Secrets(name).Get(ctx, "login", metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, "correct horse", string(secret.Data["password"]))
		deployment, err := c.client.AppsV1().Deployments(name).Get(ctx, "web", metav1.GetOptions{})
		require.NoError(t, err)
		require.EqualValues(t, replicas, deployment.Status.AvailableReplicas)
		pods, err := c.client.CoreV1().Pods(name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, pods.Items, replicas)
		service, err := c.client.CoreV1().Services(name).Get(ctx, "web", metav1.GetOptions{})
		require.NoError(t, err)
		address, err := c.client.NetworkingV1().IPAddresses().Get(ctx, service.Spec.ClusterIP, metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, name, address.Spec.ParentRef.Namespace)
		endpoints, err := c.client.DiscoveryV1().EndpointSlices(name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, endpoints.Items, 1)
		require.Len(t, endpoints.Items[0].Endpoints, replicas)
		require.True(t, metav1.IsControlledBy(&endpoints.Items[0], service))
	})
}

// scaleShop shows that an owner's new dependents survive too.
func (c *incident) scaleShop(t *testing.T, name string) {
	t.Helper()
	_, err := c.client.AppsV1().Deployments(name).Patch(t.Context(), "web", types.MergePatchType, []byte(`{"spec":{"replicas":3}}`), metav1.PatchOptions{})
	require.NoError(t, err)
	c.awaitShop(t, name, 3)
}

// keysIn returns the keys of a namespace's objects, but for Events.
func (c *incident) keysIn(t *testing.T, name string) (keys []string) {
	for key := range storedRows(t, c.database, "/registry/") {
		if strings.Contains(key+"/", "/"+name+"/") && !strings.HasPrefix(key, "/registry/events/") {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func ownedBy(name string, owner *corev1.ConfigMap) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID}}}
}

func awaitGone[Object any](t *testing.T, get func(context.Context, string, metav1.GetOptions) (Object, error), name string) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		_, err := get(ctx, name, metav1.GetOptions{})
		require.True(t, apierrors.IsNotFound(err), "%s: %v", name, err)
	})
}

func (c *incident) testDeletedNamespace(t *testing.T) {
	const shop = "shop"
	ctx, shopWidgets := t.Context(), c.dynamic.Resource(widgets).Namespace(shop)
	c.openShop(t, shop)
	widget, err := shopWidgets.Create(ctx, newWidget("gear", "teeth"), metav1.CreateOptions{})
	require.NoError(t, err)
	configMaps := c.client.CoreV1().ConfigMaps(shop)
	sponsor, err := configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: named("sponsor")}, metav1.CreateOptions{})
	require.NoError(t, err)
	manual := &corev1.ConfigMap{ObjectMeta: ownedBy("manual", sponsor)}
	manual.OwnerReferences = append(manual.OwnerReferences, *metav1.NewControllerRef(widget, widget.GroupVersionKind()))
	_, err = configMaps.Create(ctx, manual, metav1.CreateOptions{})
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(storedValue(t, c.database, "/registry/secrets/shop/login"), "k8s:enc:"))
	at, before := c.now(t), c.keysIn(t, shop)

	// An owner that goes before its dependents is one that the garbage collector remembers.
	require.NoError(t, c.client.AppsV1().Deployments(shop).Delete(ctx, "web", metav1.DeleteOptions{}))
	require.NoError(t, shopWidgets.Delete(ctx, "gear", metav1.DeleteOptions{}))
	require.NoError(t, c.client.CoreV1().Namespaces().Delete(ctx, shop, metav1.DeleteOptions{}))
	awaitGone(t, c.client.CoreV1().Namespaces().Get, shop)
	c.remove(t, definitions, "", widgets.GroupResource().String())
	require.Empty(t, c.keysIn(t, shop))

	secrets := openWatch(t, c.client.CoreV1().Secrets(shop).Watch, metav1.ListOptions{})
	report := c.restore(t, "--at", at, "-n", shop)
	restored := c.now(t)
	requireEvent(t, secrets, watch.Added, "login")
	time.Sleep(probation)
	require.Equal(t, before, c.keysIn(t, shop))
	since, err := c.operate(t, "history", "-n", shop, "--since", restored)
	require.NoError(t, err)
	require.NotRegexp(t, "DELETED|ADDED +/registry/(pods|replicasets)/", since)
	widget, err = shopWidgets.Get(ctx, "gear", metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, []string{"teeth"}, entriesOf(widget))

	// The loss of one owner makes the garbage collector consult its memory about the other.
	require.NoError(t, configMaps.Delete(ctx, "sponsor", metav1.DeleteOptions{}))
	eventually(t, func(t *assert.CollectT) {
		manual, err := configMaps.Get(ctx, "manual", metav1.GetOptions{})
		require.NoError(t, err)
		require.Len(t, manual.OwnerReferences, 1)
		require.True(t, metav1.IsControlledBy(manual, widget))
	})
	c.awaitShop(t, shop, 2)
	c.scaleShop(t, shop)

	beforeRestore := regexp.MustCompile(`To undo it, .* --since (\d+)`).FindStringSubmatch(report)[1]
	c.restore(t, "--at", beforeRestore, "--prune", "-n", shop)
	eventually(t, func(collect *assert.CollectT) { assert.Empty(collect, c.keysIn(t, shop)) })
}

func (c *incident) testDeletedDeployment(t *testing.T) {
	const shop = "kiosk"
	at := c.openShop(t, shop)
	require.NoError(t, c.client.AppsV1().Deployments(shop).Delete(t.Context(), "web", metav1.DeleteOptions{}))
	eventually(t, func(collect *assert.CollectT) {
		assert.NotRegexp(collect, "/(pods|replicasets)/", strings.Join(c.keysIn(t, shop), " "))
	})
	require.Contains(t, c.restore(t, "--at", at, "deploy", "web", "-n", shop), "(new UID)")
	c.awaitShop(t, shop, 2)
	c.scaleShop(t, shop)
}

func (c *incident) testOwnerMadeAgain(t *testing.T) {
	s := &site{incident: c, name: "booth"}
	s.create(t, namespaces, "", `{kind: Namespace, metadata: {name: booth}}`)
	s.makeDeployment(t)
	s.create(t, configMaps, s.name, `{kind: ConfigMap, metadata: {name: owned, ownerReferences: [`+reference(s.find(t, deployments, s.name, "web"))+`]}}`)
	s.awaitCollector(t)
	at := s.now(t)
	require.NoError(t, s.in(deployments, s.name).Delete(t.Context(), "web", metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}))
	awaitGone(t, s.client.AppsV1().Deployments(s.name).Get, "web")

	restore := exec.CommandContext(t.Context(), *commandPath, "restore", "--at", at, "-n", s.name, "--database="+s.database)
	answer, err := restore.StdinPipe()
	require.NoError(t, err)
	question, err := restore.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, restore.Start())
	_, err = bufio.NewReader(question).ReadString('?')
	require.NoError(t, err)
	s.makeDeployment(t)
	_, err = io.WriteString(answer, "y\n")
	require.NoError(t, err)
	require.Error(t, restore.Wait())

	s.awaitCollector(t)
	owned := s.find(t, configMaps, s.name, "owned")
	require.NotNil(t, owned)
	require.Empty(t, owned.GetOwnerReferences())
}

func (c *incident) testTerminatingNamespace(t *testing.T) {
	const shop = "stall"
	ctx := t.Context()
	c.openShop(t, shop)
	_, err := c.client.CoreV1().ConfigMaps(shop).Create(ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "stuck", Finalizers: []string{"example.com/never"}},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	c.patch(t, accounts, shop, "default", `{imagePullSecrets: [{name: registry}]}`)
	at := c.now(t)
	require.NoError(t, c.client.CoreV1().Namespaces().Delete(ctx, shop, metav1.DeleteOptions{}))
	eventually(t, func(collect *assert.CollectT) { assert.Len(collect, c.keysIn(t, shop), 2) })

	// As the namespace exists, its controllers race the restore, and make a blank ServiceAccount.
	c.restore(t, "--at", at, "-n", shop)
	c.awaitShop(t, shop, 2)
	pods, err := c.client.CoreV1().Pods(shop).List(ctx, metav1.ListOptions{})
	require.NoError(t, err)
	for _, pod := range pods.Items {
		require.Equal(t, []corev1.LocalObjectReference{{Name: "registry"}}, pod.Spec.ImagePullSecrets)
	}
	stuck, err := c.client.CoreV1().ConfigMaps(shop).Get(ctx, "stuck", metav1.GetOptions{})
	require.NoError(t, err)
	require.Nil(t, stuck.DeletionTimestamp)
}

func (c *incident) testEncryptedDependent(t *testing.T) {
	ctx, secrets := t.Context(), c.client.CoreV1().Secrets(namespace)
	owner := c.createConfigMap(t, "owner")
	secret := &corev1.Secret{ObjectMeta: ownedBy("owned", owner)}
	_, err := secrets.Create(ctx, secret, metav1.CreateOptions{})
	require.NoError(t, err)
	// A dependent that can be read gets the owner a new UID.
	_, err = c.client.CoreV1().ConfigMaps(namespace).Create(ctx, &corev1.ConfigMap{ObjectMeta: ownedBy("owned", owner)}, metav1.CreateOptions{})
	require.NoError(t, err)
	at := c.now(t)
	loseOwner := func() {
		c.remove(t, configMaps, namespace, "owner")
		awaitGone(t, secrets.Get, "owned")
		awaitGone(t, c.client.CoreV1().ConfigMaps(namespace).Get, "owned")
	}
	requireSecretStays := func() {
		c.awaitCollector(t)
		time.Sleep(probation / 6)
		require.Equal(t, c.find(t, configMaps, namespace, "owner").GetUID(), c.find(t, core("secrets"), namespace, "owned").GetOwnerReferences()[0].UID)
	}
	loseOwner()
	require.Contains(t, c.restore(t, "--at", at, "-n", namespace), "it will be deleted again. Give --encryption-provider-config")
	awaitGone(t, secrets.Get, "owned")
	c.restore(t, "--at", at, "-n", namespace, c.everyKey(t))
	requireSecretStays()

	loseOwner()
	c.controllers.Kill()
	c.restore(t, "--at", at, "-n", namespace, "--keep-uids")
	c.startControllers(context.WithoutCancel(ctx), t)
	requireSecretStays()
	require.Equal(t, owner.UID, c.find(t, configMaps, namespace, "owner").GetUID())
}
