//go:build restore

package e2e

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

// betweenCommands is longer than the pause that a summary allows within one action.
const betweenCommands = 2500 * time.Millisecond

// TestRestoreOfOneAction has incidents in which the mistake is not the last thing that was done.
func TestRestoreOfOneAction(t *testing.T) {
	c := startIncident(t)
	for i, incident := range []struct {
		name string
		test func(*site, *testing.T)
	}{
		{"a bad apply of five objects and fixes since", (*site).testBadApply},
		{"several actions on one Deployment", (*site).testRandomActions},
		{"several actions on one Service", (*site).testServiceStaysValid},
		{"actions that depend on each other", (*site).testDeploymentStaysValid},
		{"a custom resource and what it owned", (*site).testDeletedOwner},
		{"a StatefulSet that deletes its claims", (*site).testScaledAway},
		{"a young definition", (*site).testYoungDefinition},
		{"an operator that floods and two that fight", (*site).testOperator},
		{"what does not work alone", (*site).testAlone},
		{"objects from a backup", (*site).testFromFile},
	} {
		t.Run(incident.name, func(t *testing.T) { incident.test(c.openSite(t, fmt.Sprint("undo", i)), t) })
	}
	c.restart(t)
	c.requireEverythingLists(t)
}

func (s *site) kubectl(t *testing.T, args ...string) {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "kubectl", append([]string{"--kubeconfig", s.kubeconfig, "--cache-dir", t.TempDir(), "-n", s.name}, args...)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// patchAs sends a strategic merge patch in YAML.
func (s *site) patchAs(t *testing.T, manager string, resource schema.GroupVersionResource, name, patch string) {
	t.Helper()
	encoded, err := yaml.YAMLToJSON([]byte(patch))
	require.NoError(t, err)
	_, err = s.in(resource, s.name).Patch(t.Context(), name, types.StrategicMergePatchType, encoded, metav1.PatchOptions{FieldManager: manager})
	require.NoError(t, err)
}

// undoOf returns the one command that a summary gives for an action.
func (s *site) undoOf(t *testing.T, since, action string) string {
	t.Helper()
	summary, err := s.operate(t, "history", "--since", since, "--summary", s.everyKey(t))
	require.NoError(t, err)
	t.Log(summary)
	found := regexp.MustCompile(`(?m)^\d{4}-.*`+action+`.*\n +undo: (.*)$`).FindAllStringSubmatch(summary, -1)
	require.Len(t, found, 1)
	return found[0][1]
}

func (s *site) awaitPods(t *testing.T, app, image string, count int) {
	t.Helper()
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		pods, err := s.client.CoreV1().Pods(s.name).List(ctx, metav1.ListOptions{LabelSelector: "app=" + app})
		require.NoError(t, err)
		require.Len(t, pods.Items, count)
		for _, pod := range pods.Items {
			require.Equal(t, image+" Running", pod.Spec.Containers[0].Image+" "+string(pod.Status.Phase))
		}
	})
}

func (s *site) testBadApply(t *testing.T) {
	manifests := func(version, more string) string {
		return writeFile(t, strings.ReplaceAll(`# As a comment comes first, it is read as YAML.
{apiVersion: v1, kind: ConfigMap, metadata: {name: one}, data: {version: VERSION, other: VERSION}}
---
{apiVersion: v1, kind: Secret, metadata: {name: two}, stringData: {version: VERSION}}
---
{apiVersion: v1, kind: Service, metadata: {name: api}, spec: {selector: {app: VERSION}, ports: [{port: 80}]}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: api}, spec: {selector: {matchLabels: {app: api}},
  template: {metadata: {labels: {app: api}}, spec: {containers: [{name: main, image: images.example.com/VERSION}]}}}}
`, "VERSION", version)+more)
	}
	s.kubectl(t, "apply", "-f", manifests("good", ""))
	time.Sleep(betweenCommands)
	since, bad := s.now(t), manifests("bad", "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: five}}")
	s.kubectl(t, "apply", "-f", bad)
	until := s.now(t)
	s.awaitPods(t, "api", "images.example.com/bad", 1)
	s.kubectl(t, "scale", "deployment/api", "--replicas=2")
	s.kubectl(t, "set", "env", "deployment/api", "FIX=yes")
	s.kubectl(t, "patch", "configmap/one", "-p", `{"data":{"other":"fixed"}}`)
	s.patch(t, configMaps, s.name, "unrelated", `{data: {colour: red}}`)

	byManifests, err := s.operate(t, "restore", "--at", since, "--until", until, "-f", bad, "-n", s.name, "--prune", "--dry-run", s.everyKey(t))
	require.NoError(t, err)
	require.Contains(t, byManifests, "0 to revive, 4 to revert and 1 to delete")
	require.Contains(t, byManifests, "data.other (by kubectl-patch)")
	s.follow(t, s.undoOf(t, since, "kubectl-client-side-apply"))

	s.awaitPods(t, "api", "images.example.com/good", 2)
	api, err := s.client.AppsV1().Deployments(s.name).Get(t.Context(), "api", metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, "FIX", api.Spec.Template.Spec.Containers[0].Env[0].Name)
	require.Equal(t, map[string]any{"version": "good", "other": "fixed"}, s.find(t, configMaps, s.name, "one").Object["data"])
	require.Equal(t, "Z29vZA==", text(s.find(t, secrets, s.name, "two"), "data", "version"))
	require.Equal(t, "good", text(s.find(t, services, s.name, "api"), "spec", "selector", "app"))
	require.Equal(t, "red", text(s.find(t, configMaps, s.name, "unrelated"), "data", "colour"))
	require.Nil(t, s.find(t, configMaps, s.name, "five"))
	s.kubectl(t, "apply", "-f", manifests("better", ""))
	s.awaitPods(t, "api", "images.example.com/better", 2)
}

// testRandomActions has tools set variables of one container, with no pause between, so that only managedFields tells them apart.
func (s *site) testRandomActions(t *testing.T) {
	variables := func() map[string]string {
		web, err := s.client.AppsV1().Deployments(s.name).Get(t.Context(), "web", metav1.GetOptions{})
		require.NoError(t, err)
		found := map[string]string{}
		for _, variable := range web.Spec.Template.Spec.Containers[0].Env {
			found[variable.Name] = variable.Value
		}
		return found
	}
	for seed := *firstIncident; seed < *firstIncident+6; seed++ {
		const actions = 6
		random, since := rand.New(rand.NewPCG(seed, 1)), s.now(t)
		// want is what the variables would be if that tool had done nothing.
		undone, want := fmt.Sprint("tool", seed, "x", random.IntN(2)), variables()
		for action := range actions {
			tool, name, value := fmt.Sprint("tool", seed, "x", random.IntN(3)), fmt.Sprint("V", random.IntN(4)), fmt.Sprint("s", seed, "a", action)
			s.patchAs(t, tool, deployments, "web", fmt.Sprintf(`{spec: {template: {spec: {containers: [{name: main, env: [{name: %s, value: %s}]}]}}}}`, name, value))
			if tool != undone {
				want[name] = value
			}
		}
		s.restore(t, "--at", since, "--manager", undone, "deploy/web", "-n", s.name)
		require.Equal(t, want, variables(), "seed %d", seed)
	}
	s.awaitPods(t, "web", "images.example.com/good", 1)
}

func (s *site) testServiceStaysValid(t *testing.T) {
	s.requireValidUndos(t, services, `{kind: Service, metadata: {name: NAME}, spec: {ports: [{name: a, port: 80}, {name: b, port: 81}]}}`, []string{
		`"type": "ClusterIP"`, `"type": "NodePort"`, `"type": "LoadBalancer"`, `"type": "ExternalName", "externalName": "example.com"`,
		`"ports": [{"name": "b", "port": 81}]`, `"ports": [{"name": "c", "port": 82}]`, `"ports": [{"port": 80, "targetPort": 8080}]`,
		`"ports": [{"port": 80, "$patch": "delete"}]`, `"ports": [{"port": 81, "$patch": "delete"}]`,
		`"externalTrafficPolicy": "Local"`, `"externalTrafficPolicy": "Cluster"`, `"sessionAffinity": "ClientIP"`, `"sessionAffinity": "None"`,
		`"loadBalancerSourceRanges": ["10.0.0.0/8"]`, `"loadBalancerSourceRanges": null`, `"externalName": null`,
	})
}

func (s *site) testDeploymentStaysValid(t *testing.T) {
	pod := func(fields string) string { return `template: {spec: {` + fields + `}}` }
	main := func(fields string) string { return pod(`containers: [{name: main, ` + fields + `}]`) }
	const manifest = `{kind: Deployment, metadata: {name: NAME}, spec: {paused: true, selector: {matchLabels: {app: NAME}},
  template: {metadata: {labels: {app: NAME}}, spec: {initContainers: [{name: first, image: a}],
    containers: [{name: main, image: a, resources: {limits: {cpu: 1}}, env: [{name: A}], livenessProbe: {httpGet: {port: 1}}}]}}}}`
	// Changes from one list are likely to depend on each other.
	for name, patches := range map[string][]string{
		"mounts": {
			pod(`volumes: [{name: a, emptyDir: {}, $retainKeys: [name, emptyDir]}]`), pod(`volumes: [{name: a, secret: {secretName: a}, $retainKeys: [name, secret]}]`),
			pod(`volumes: [{name: a, configMap: {name: a}, $retainKeys: [name, configMap]}]`), pod(`volumes: [{name: b, emptyDir: {}}]`), pod(`volumes: null`),
			main(`volumeMounts: [{name: a, mountPath: /a}]`), main(`volumeMounts: [{name: b, mountPath: /a}]`), main(`volumeMounts: null`),
			pod(`containers: [{name: side, image: a, volumeMounts: [{name: a, mountPath: /a}]}]`), pod(`containers: [{name: side, $patch: delete}]`),
			pod(`initContainers: [{name: side, image: a}]`), pod(`containers: [{name: main, $patch: delete}]`), main(`image: a`),
		},
		"sources": {
			main(`env: [{name: A, value: a, valueFrom: null}]`), main(`env: [{name: A, value: null, valueFrom: null}]`),
			main(`env: [{name: A, value: null, valueFrom: {$patch: replace, secretKeyRef: {name: a, key: a}}}]`),
			main(`env: [{name: A, value: null, valueFrom: {$patch: replace, configMapKeyRef: {name: a, key: a}}}]`),
			main(`env: [{name: A, value: null, valueFrom: {$patch: replace, fieldRef: {fieldPath: metadata.name}}}]`),
			main(`livenessProbe: {$patch: replace, exec: {command: [a]}}`), main(`livenessProbe: {$patch: replace, grpc: {port: 1}}`),
			main(`livenessProbe: {$patch: replace, tcpSocket: {port: 1}}`),
		},
		"hooks": {
			pod(`terminationGracePeriodSeconds: 30`), pod(`terminationGracePeriodSeconds: 120`), main(`lifecycle: {preStop: {sleep: {seconds: 60}}}`), main(`lifecycle: null`),
			pod(`initContainers: [{name: first, restartPolicy: Always}]`), pod(`initContainers: [{name: first, restartPolicy: null}]`),
			pod(`initContainers: [{name: first, startupProbe: {grpc: {port: 1}}}]`), `progressDeadlineSeconds: 1200`, `minReadySeconds: 700`,
		},
		"host": {
			pod(`dnsConfig: {nameservers: [10.0.0.1]}`), pod(`dnsConfig: null`), pod(`dnsPolicy: None`), pod(`dnsPolicy: Default`),
			pod(`hostPID: true`), pod(`hostPID: null`), pod(`shareProcessNamespace: true`), pod(`hostUsers: false`),
			pod(`tolerations: [{key: a, operator: Exists}]`), pod(`tolerations: [{key: a, value: b}]`), pod(`tolerations: [{key: a, value: c}]`),
		},
		"limits": {
			main(`resources: {limits: {cpu: 1}}`), main(`resources: {limits: {cpu: 3}}`), main(`resources: {requests: {cpu: 1}}`), main(`resources: {requests: {cpu: 2}}`),
			`strategy: {rollingUpdate: {maxSurge: 0}}`, `strategy: {rollingUpdate: {maxSurge: 1}}`, `strategy: {rollingUpdate: {maxUnavailable: 0}}`,
			main(`securityContext: {allowPrivilegeEscalation: false}`), main(`securityContext: {allowPrivilegeEscalation: null}`), main(`securityContext: {privileged: true}`),
		},
	} {
		t.Run(name, func(t *testing.T) {
			s.requireValidUndos(t, deployments, strings.ReplaceAll(manifest, "NAME", name+"-NAME"), patches)
		})
	}
}

// requireValidUndos undoes random patches of a spec in a random order, and has the apiserver validate each result.
func (s *site) requireValidUndos(t *testing.T, resource schema.GroupVersionResource, manifest string, patches []string) {
	reverted, invalid := 0, 0
	for seed := *firstIncident; seed < *firstIncident+12; seed++ {
		random := rand.New(rand.NewPCG(seed, 2))
		created := s.create(t, resource, s.name, strings.ReplaceAll(manifest, "NAME", fmt.Sprint("varied", seed)))
		patch := func(body string, options metav1.PatchOptions) (*unstructured.Unstructured, error) {
			encoded, err := yaml.YAMLToJSON([]byte(body))
			require.NoError(t, err)
			return s.in(resource, s.name).Patch(t.Context(), created.GetName(), types.StrategicMergePatchType, encoded, options)
		}
		times, spec := []string{created.GetResourceVersion()}, created.Object["spec"]
		for len(times) <= 6 {
			patched, err := patch(`{spec: {`+patches[random.IntN(len(patches))]+`}}`, metav1.PatchOptions{FieldManager: "tool"})
			if apierrors.IsInvalid(err) {
				continue
			}
			require.NoError(t, err)
			if !reflect.DeepEqual(spec, patched.Object["spec"]) {
				times, spec = append(times, patched.GetResourceVersion()), patched.Object["spec"]
			}
		}
		for _, undone := range random.Perm(len(times) - 1) {
			object := resource.Resource + "/" + created.GetName()
			output := s.restore(t, "--at", times[undone], "--until", times[undone+1], object, "-n", s.name, fmt.Sprint("--force=", seed%2 == 0))
			reverted += strings.Count(output, "reverted 1")
			invalid += strings.Count(output, "Undo the later change first")
			_, err := patch(`{metadata: {labels: {checked: "yes"}}}`, metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
			require.NoError(t, err, "seed %d, after %s", seed, output)
		}
	}
	t.Logf("%d undos were written, and %d would have been invalid", reverted, invalid)
	require.Positive(t, min(reverted, invalid))
}

func (s *site) makeOwned(t *testing.T) {
	owner := strings.TrimSuffix(reference(s.find(t, s.storedGadgets(t), s.name, "one")), "}") + ", controller: true}"
	s.create(t, configMaps, s.name, `{kind: ConfigMap, metadata: {name: owned}, data: {size: none}}`)
	s.patchAs(t, "gadget-operator", configMaps, "owned", `{metadata: {ownerReferences: [`+owner+`]}, data: {size: small}}`)
}

func (s *site) testDeletedOwner(t *testing.T) {
	s.makeOwned(t)
	since := s.now(t)
	s.remove(t, s.storedGadgets(t), s.name, "one")
	awaitGone(t, s.client.CoreV1().ConfigMaps(s.name).Get, "owned")
	s.follow(t, s.undoOf(t, since, "deleted"))
	s.awaitCollector(t)
	require.True(t, metav1.IsControlledBy(s.find(t, configMaps, s.name, "owned"), s.find(t, s.storedGadgets(t), s.name, "one")))
}

// testScaledAway scales a StatefulSet down with each of the policies for its deletion, as they give the claims different owners.
func (s *site) testScaledAway(t *testing.T) {
	for _, whenDeleted := range []string{"Retain", "Delete"} {
		name := strings.ToLower(whenDeleted)
		claim := s.makeClaim(t, "disk-"+name+"-0", "Retain")
		s.kubectl(t, "apply", "-f", writeFile(t, fmt.Sprintf(`# A comment makes it YAML.
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: %s}, spec: {selector: {matchLabels: {app: %[1]s}},
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: %s},
  volumeClaimTemplates: [{metadata: {name: disk}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}],
  template: {metadata: {labels: {app: %[1]s}}, spec: {containers: [{name: main, image: images.example.com/db}]}}}}`, name, whenDeleted)))
		s.awaitPods(t, name, "images.example.com/db", 1)
		since := s.now(t)
		s.kubectl(t, "scale", "statefulset/"+name, "--replicas=0")
		awaitGone(t, s.client.CoreV1().PersistentVolumeClaims(s.name).Get, claim.GetName())
		s.awaitReclaimed(t)

		s.follow(t, s.undoOf(t, since, "statefulsets/"+name+" changed"))
		s.awaitPods(t, name, "images.example.com/db", 1)
		s.awaitCollector(t)
		require.Equal(t, claim.GetUID(), s.await(t, claims, claim.GetName(), "Bound", "status", "phase").GetUID())
	}
}

func (s *site) testYoungDefinition(t *testing.T) {
	resource := s.storedGadgets(t)
	s.remove(t, definitions, "", s.definition())
	undo := s.undoOf(t, s.at, " deleted")
	require.Contains(t, undo, "crd/"+s.definition())
	s.follow(t, undo)
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		gadgets, err := s.in(resource, s.name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		require.Len(t, gadgets.Items, 2)
	})
}

func (s *site) testOperator(t *testing.T) {
	s.makeOwned(t)
	since := s.now(t)
	for range 250 {
		s.patchAs(t, "gadget-operator", configMaps, "owned", fmt.Sprintf(`{data: {seen: %q}}`, time.Now().Format(time.RFC3339Nano)))
	}
	for turn := range 6 {
		s.patchAs(t, []string{"autoscaler", "argocd"}[turn%2], deployments, "web", fmt.Sprintf(`{spec: {replicas: %d}}`, 2-turn%2))
	}
	output, err := s.operate(t, "top", "--since", since, "-o", "json")
	require.NoError(t, err)
	var report struct {
		By map[string][]struct {
			Name           string
			Writes         int
			OnlyTimestamps float64
		}
		Fights []struct {
			Object, Field string
			Managers      []string
		}
	}
	require.NoError(t, json.Unmarshal([]byte(output), &report))
	require.Equal(t, "{configmaps/"+s.name+"/owned 250 0.996} {gadget-operator 250 0.996}", fmt.Sprint(report.By["object"][0], report.By["manager"][0]))
	require.Equal(t, "[{deployments/"+s.name+"/web spec.replicas [argocd autoscaler]}]", fmt.Sprint(report.Fights))

	s.patchAs(t, "k9s", configMaps, "owned", `{data: {mine: "yes"}}`)
	s.restore(t, "--at", since, "-n", s.name)
	owned := s.find(t, configMaps, s.name, "owned")
	require.Empty(t, text(owned, "data", "mine"))
	require.NotEmpty(t, text(owned, "data", "seen"))
	s.restore(t, "--at", since, "-n", s.name, "--manager", "gadget-operator")
	require.Equal(t, map[string]any{"size": "small"}, s.find(t, configMaps, s.name, "owned").Object["data"])
}

// testAlone follows the plan's notes, after which the objects work.
func (s *site) testAlone(t *testing.T) {
	advice := func(report string) string {
		return regexp.MustCompile("`((kubectl|spannerstore restore) [^`]*)`").FindStringSubmatch(report)[1]
	}
	s.create(t, services, s.name, `{kind: Service, metadata: {name: database}, spec: {ports: [{port: 5432}]}}`)
	s.create(t, core("endpoints"), s.name, `{kind: Endpoints, metadata: {name: database}, subsets: [{addresses: [{ip: 192.0.2.1}], ports: [{port: 5432}]}]}`)
	at := s.now(t)
	s.remove(t, services, s.name, "database")
	awaitGone(t, s.client.CoreV1().Endpoints(s.name).Get, "database")
	report := s.restore(t, "--at", at, "svc/database", "-n", s.name)
	require.Contains(t, report, "no selector and no Endpoints")
	s.follow(t, advice(report))
	require.NotNil(t, s.find(t, core("endpoints"), s.name, "database"))

	hooks := schema.GroupVersionResource{Group: "admissionregistration.k8s.io", Version: "v1", Resource: "validatingwebhookconfigurations"}
	s.awaitPods(t, "web", "images.example.com/good", 1)
	at = s.now(t)
	s.remove(t, deployments, s.name, "web")
	s.awaitPods(t, "web", "", 0)
	s.create(t, hooks, "", fmt.Sprintf(`{kind: ValidatingWebhookConfiguration, metadata: {name: gate}, webhooks: [{name: gate.example.com, timeoutSeconds: 1,
		sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {namespace: %s, name: web, port: 80}},
		namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}, rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]}]}`, s.name))
	defer s.remove(t, hooks, "", "gate")
	report = s.restore(t, "--at", at, "deploy/web", "-n", s.name)
	require.Contains(t, report, "Its Pods serve the webhook gate.example.com")
	s.kubectl(t, strings.Fields(strings.ReplaceAll(advice(report), "'", ""))[1:]...)
	s.awaitPods(t, "web", "images.example.com/good", 1)
}

func (s *site) testFromFile(t *testing.T) {
	backup := filepath.Join(t.TempDir(), "backup.db.gz")
	output, err := s.operate(t, "export", backup)
	require.NoError(t, err, output)
	output, err = s.operate(t, "verify", backup, s.everyKey(t))
	require.NoError(t, err, output)
	require.Regexp(t, `aesgcm:v1:key1 +(\d+) +\d+\n\nNo problems found\.`, output)
	output, err = s.operate(t, "get", "secret/login", "-n", s.name, "--from", backup, s.everyKey(t))
	require.NoError(t, err, output)
	require.Contains(t, output, "password: Y29ycmVjdCBob3JzZQ==")

	// This file does not say when it was taken, so no history leads from it.
	old := etcdtest.WriteSnapshot(t, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, backup), "/"))
	for _, file := range []string{backup, old} {
		mishaps["delete the Deployment"](t, s)
		mishaps["delete the Secret"](t, s)
		s.awaitPods(t, "web", "", 0)
		s.patch(t, s.storedGadgets(t), s.name, "two", `{spec: {size: large}}`)
		s.restore(t, "--from", file, "deploy/web", "secret/login", s.definition()+"/two", "-n", s.name, s.everyKey(t))
		s.awaitCollector(t)
		s.awaitPods(t, "web", "images.example.com/good", 1)
		require.Equal(t, "Y29ycmVjdCBob3JzZQ==", text(s.find(t, secrets, s.name, "login"), "data", "password"))
		require.Equal(t, "small", text(s.find(t, s.storedGadgets(t), s.name, "two"), "spec", "size"))
	}
}
