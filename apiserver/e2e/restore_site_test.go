//go:build restore

package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// site is a namespace with some of everything, and a custom resource of its own.
type site struct {
	*incident
	name string
	// at is a revision at which it was whole.
	at string
	// finished has the Jobs, and the CronJobs, that have had their run.
	finished map[string]bool
}

const podSpec = `containers: [{name: main, image: images.example.com/good}], automountServiceAccountToken: false`

var chart = filepath.Join("testdata", "chart")

func (c *incident) openSite(t *testing.T, name string) *site {
	s := &site{incident: c, name: name, finished: map[string]bool{}}
	s.create(t, namespaces, "", `{kind: Namespace, metadata: {name: `+name+`}}`)
	s.create(t, definitions, "", fmt.Sprintf(`{kind: CustomResourceDefinition, metadata: {name: %s},
		spec: {group: %s, scope: Namespaced, names: {plural: gadgets, kind: Gadget}, versions: [%s]}}`, s.definition(), s.gadgets("").Group, version("v1", true)))
	s.create(t, configMaps, name, `{kind: ConfigMap, metadata: {name: unrelated}, data: {colour: blue}}`)
	s.create(t, secrets, name, `{kind: Secret, metadata: {name: login}, stringData: {password: correct horse}}`)
	s.create(t, services, name, `{kind: Service, metadata: {name: web}, spec: {type: NodePort, selector: {app: web}, ports: [{port: 80}]}}`)
	s.makeDeployment(t)
	s.makeAccount(t)
	s.makeClaim(t, "scratch", "Delete")
	s.create(t, configMaps, name, `{kind: ConfigMap, metadata: {name: layout, ownerReferences: [`+reference(s.makeClaim(t, "data", "Retain"))+`]}}`)
	s.create(t, jobs, name, `{kind: Job, metadata: {name: migrate}, spec: {template: {spec: {restartPolicy: Never, schedulingGates: [{name: example.com/wait}], `+podSpec+`}}}}`)
	s.create(t, cronJobs, name, `{kind: CronJob, metadata: {name: daily}, spec: {schedule: "0 0 29 2 *", timeZone: UTC, successfulJobsHistoryLimit: 0,
		jobTemplate: {spec: {template: {spec: {restartPolicy: Never, `+podSpec+`}}}}}}`)
	s.helm(t, "install", "store", chart, "-n", name)
	s.makeGadget(t, "one")
	s.makeGadget(t, "two")
	s.at = s.now(t)
	return s
}

func reference(owner *unstructured.Unstructured) string {
	return fmt.Sprintf("{apiVersion: %s, kind: %s, name: %s, uid: %s}", owner.GetAPIVersion(), owner.GetKind(), owner.GetName(), owner.GetUID())
}

func text(object *unstructured.Unstructured, path ...string) string {
	if object == nil {
		return ""
	}
	found, _, _ := unstructured.NestedString(object.Object, path...) // The caller compares it.
	return found
}

// find returns nil for an object that does not exist.
func (c *incident) find(t *testing.T, resource schema.GroupVersionResource, namespace, name string) *unstructured.Unstructured {
	t.Helper()
	object, err := c.in(resource, namespace).Get(t.Context(), name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	require.NoError(t, err)
	return object
}

// await returns an object once it has a value at a path.
func (s *site) await(t *testing.T, resource schema.GroupVersionResource, name, want string, path ...string) (object *unstructured.Unstructured) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		var err error
		object, err = s.in(resource, s.name).Get(ctx, name, metav1.GetOptions{})
		require.NoError(t, err)
		require.Regexp(t, want, text(object, path...), name)
	})
	return object
}

func (s *site) makeDeployment(t *testing.T) {
	s.create(t, deployments, s.name, `{kind: Deployment, metadata: {name: web},
		spec: {replicas: 1, selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: {`+podSpec+`}}}}`)
}

// makeAccount makes a ServiceAccount that owns the Secret of its token, and a ConfigMap.
func (s *site) makeAccount(t *testing.T) {
	owner := reference(s.create(t, accounts, s.name, `{kind: ServiceAccount, metadata: {name: robot}}`))
	s.create(t, configMaps, s.name, `{kind: ConfigMap, metadata: {name: robot, ownerReferences: [`+owner+`]}}`)
	s.create(t, secrets, s.name, `{kind: Secret, type: kubernetes.io/service-account-token,
		metadata: {name: robot, annotations: {kubernetes.io/service-account.name: robot}, ownerReferences: [`+owner+`]}}`)
	s.await(t, secrets, "robot", ".", "data", "token")
}

func (s *site) removeAccount(t *testing.T) {
	s.remove(t, accounts, s.name, "robot")
	awaitGone(t, s.client.CoreV1().Secrets(s.name).Get, "robot")
	awaitGone(t, s.client.CoreV1().ConfigMaps(s.name).Get, "robot")
}

// token returns the token in the account's Secret, if there is one.
func (s *site) token(t *testing.T) string {
	token, err := base64.StdEncoding.DecodeString(text(s.find(t, secrets, s.name, "robot"), "data", "token"))
	require.NoError(t, err)
	return string(token)
}

func (s *site) accepts(t *testing.T, token string) bool {
	// The apiserver remembers an answer for ten seconds, but only for the same audiences.
	review, err := s.client.AuthenticationV1().TokenReviews().Create(t.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{"https://kubernetes.default.svc", rand.Text()}},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	return review.Status.Authenticated
}

// makeClaim binds a claim to a new volume. The controller manager itself deletes a host path under /tmp, and this one does not exist.
func (s *site) makeClaim(t *testing.T, name, policy string) *unstructured.Unstructured {
	volume := s.name + "-" + name + "-" + strings.ToLower(rand.Text()[:8])
	s.create(t, volumes, "", fmt.Sprintf(`{kind: PersistentVolume, metadata: {name: %s}, spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce],
		storageClassName: %[1]s, persistentVolumeReclaimPolicy: %s, hostPath: {path: /tmp/spannerstore-absent-%[1]s}}}`, volume, policy))
	s.create(t, claims, s.name, fmt.Sprintf(`{kind: PersistentVolumeClaim, metadata: {name: %s},
		spec: {storageClassName: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`, name, volume))
	return s.await(t, claims, name, "Bound", "status", "phase")
}

// removeClaim waits too for what the controllers delete with the claim, and returns the name of its volume.
func (s *site) removeClaim(t *testing.T, name string) string {
	volume := text(s.find(t, claims, s.name, name), "spec", "volumeName")
	s.remove(t, claims, s.name, name)
	if name == "data" {
		awaitGone(t, s.client.CoreV1().ConfigMaps(s.name).Get, "layout")
	}
	s.awaitReclaimed(t)
	return volume
}

// awaitReclaimed waits until the site's volumes that have lost their claims are released or deleted.
func (s *site) awaitReclaimed(t *testing.T) {
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		list, err := s.client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		for _, volume := range list.Items {
			if held := volume.Spec.ClaimRef; held != nil && held.Namespace == s.name {
				claim, err := s.client.CoreV1().PersistentVolumeClaims(s.name).Get(ctx, held.Name, metav1.GetOptions{})
				retained := volume.Status.Phase == "Released" && volume.Spec.PersistentVolumeReclaimPolicy == "Retain"
				require.True(t, retained || err == nil && claim.UID == held.UID, volume.Name)
			}
		}
	})
}

func (s *site) gadgets(version string) schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: s.name + ".example.com", Version: version, Resource: "gadgets"}
}

func (s *site) definition() string { return s.gadgets("").GroupResource().String() }

// storedGadgets returns the resource in its storage version, which is empty without the definition.
func (s *site) storedGadgets(t *testing.T) schema.GroupVersionResource {
	definition := s.find(t, definitions, "", s.definition())
	if definition == nil {
		return s.gadgets("")
	}
	versions, _, err := unstructured.NestedSlice(definition.Object, "spec", "versions")
	require.NoError(t, err)
	return s.gadgets(versions[len(versions)-1].(map[string]any)["name"].(string))
}

func version(name string, storage bool) string {
	return fmt.Sprintf("{name: %s, served: true, storage: %t, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}", name, storage)
}

func (s *site) makeGadget(t *testing.T, name string) {
	ctx, resource := t.Context(), s.storedGadgets(t)
	eventually(t, func(t *assert.CollectT) {
		_, err := s.in(resource, s.name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
	})
	s.create(t, resource, s.name, `{kind: Gadget, metadata: {name: `+name+`}, spec: {size: small}}`)
}

// migrateGadgets stores every gadget in a new version, and drops the old one.
func (s *site) migrateGadgets(t *testing.T) {
	old := s.storedGadgets(t).Version
	next, ctx := old+"0", t.Context()
	s.patch(t, definitions, "", s.definition(), `{spec: {versions: [`+version(old, false)+`, `+version(next, true)+`]}}`)
	eventually(t, func(collect *assert.CollectT) {
		list, err := s.in(s.gadgets(next), s.name).List(ctx, metav1.ListOptions{})
		require.NoError(collect, err)
		for _, gadget := range list.Items {
			_, err := s.in(s.gadgets(next), s.name).Update(ctx, &gadget, metav1.UpdateOptions{})
			require.NoError(collect, err)
			require.Contains(collect, storedValue(t, s.database, s.keyOf(s.gadgets(next), gadget.GetName())), `{"apiVersion":"`+gadget.GetAPIVersion()+`"`)
		}
	})
	s.patch(t, definitions, "", s.definition(), `{status: {storedVersions: [`+next+`]}}`, "status")
	s.patch(t, definitions, "", s.definition(), `{spec: {versions: [`+version(next, true)+`]}}`)
}

func (s *site) keyOf(resource schema.GroupVersionResource, name string) string {
	path := resource.Resource
	switch {
	case resource == services:
		path = "services/specs"
	case resource.Resource == "gadgets":
		path = resource.Group + "/gadgets"
	}
	return "/registry/" + path + "/" + s.name + "/" + name
}

// finishJob lets the Job's pod be scheduled, and waits until the Job is complete.
func (s *site) finishJob(t *testing.T) {
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		pods, err := s.client.CoreV1().Pods(s.name).List(ctx, metav1.ListOptions{LabelSelector: "job-name=migrate"})
		require.NoError(t, err)
		require.NotEmpty(t, pods.Items)
		pods.Items[0].Spec.SchedulingGates = nil
		_, err = s.client.CoreV1().Pods(s.name).Update(ctx, &pods.Items[0], metav1.UpdateOptions{})
		require.NoError(t, err)
	})
	s.await(t, jobs, "migrate", ".", "status", "completionTime")
	s.finished["migrate"] = true
}

// scheduleCronJob gives the CronJob a run today that is overdue, and moves the site's time to just before the run.
func (s *site) scheduleCronJob(t *testing.T) {
	due := time.Now().UTC().Add(-time.Hour)
	s.patch(t, cronJobs, s.name, "daily", fmt.Sprintf(`{spec: {schedule: "%d %d * * *"}}`, due.Minute(), due.Hour()))
	s.at = s.patch(t, cronJobs, s.name, "daily", fmt.Sprintf(`{status: {lastScheduleTime: %q}}`, due.Add(-time.Hour).Format(time.RFC3339)), "status").GetResourceVersion()
	s.await(t, cronJobs, "daily", ".", "status", "lastSuccessfulTime")
	s.finished["daily"] = true
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		list, err := s.in(jobs, s.name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, list.Items, 1, "the run is cleared away")
	})
}
