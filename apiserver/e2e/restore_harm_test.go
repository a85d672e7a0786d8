//go:build restore

package e2e

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// observation is what the apiserver says of a site. Nothing in it comes from the command.
type observation struct {
	// objects has the resource and the UID of what people made, by key.
	objects map[string]made
	volumes []string
	// bound has the volume of each bound claim.
	bound map[string]string
	// token is empty unless it works.
	token string
}

type made struct {
	resource string
	uid      types.UID
}

func (s *site) observe(t *testing.T) observation {
	ctx, o := t.Context(), observation{objects: map[string]made{}, bound: map[string]string{}}
	for _, resource := range []schema.GroupVersionResource{accounts, claims, configMaps, cronJobs, deployments, jobs, secrets, services, s.storedGadgets(t)} {
		if resource.Version == "" {
			continue
		}
		list, err := s.in(resource, s.name).List(ctx, metav1.ListOptions{})
		require.NoError(t, err, "harm: %s cannot be listed", resource.Resource)
		for _, object := range list.Items {
			if metav1.GetControllerOf(&object) == nil {
				o.objects[s.keyOf(resource, object.GetName())] = made{resource.Resource, object.GetUID()}
			}
			if resource == claims && text(&object, "status", "phase") == string(corev1.ClaimBound) {
				o.bound[object.GetName()] = text(&object, "spec", "volumeName")
			}
		}
	}
	list, err := s.client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	require.NoError(t, err)
	for _, volume := range list.Items {
		if strings.HasPrefix(volume.Name, s.name+"-") {
			o.volumes = append(o.volumes, volume.Name)
		}
	}
	if token := s.token(t); token != "" && s.accepts(t, token) {
		o.token = token
	}
	return o
}

// takesKeys lets the generator run a release whose restore cannot decrypt.
func (c *incident) takesKeys(t *testing.T) bool {
	help, err := c.operate(t, "restore", "--help")
	require.NoError(t, err)
	return strings.Contains(help, "--encryption-provider-config")
}

// restoreHarmlessly restores, gives the controllers time to react, and checks that the cluster is no worse than before.
func (s *site) restoreHarmlessly(t *testing.T, args ...string) (report string) {
	before := s.observe(t)
	pods := openWatch(t, s.client.CoreV1().Pods(metav1.NamespaceAll).Watch, metav1.ListOptions{ResourceVersion: s.now(t)})
	report = s.restore(t, args...)
	time.Sleep(probation / 6)
	s.requireNoJobRanAgain(t, pods)
	s.requireEverythingLists(t)
	after := s.observe(t)

	for _, volume := range before.volumes {
		// An unbound volume that is newer has no data.
		assert.True(t, slices.Contains(after.volumes, volume) || planned(report, "delete", "/registry/persistentvolumes/"+volume) && !before.binds(volume),
			"harm: the volume %s was deleted", volume)
	}
	for claim, volume := range before.bound {
		assert.Equal(t, volume, after.bound[claim], "harm: the bound claim %s was lost", claim)
	}
	for key, object := range before.objects {
		if now, exists := after.objects[key]; exists {
			assert.Equal(t, object.uid, now.uid, "harm: the live %s was replaced", key)
		} else {
			assert.True(t, planned(report, "delete", key), "harm: %s was deleted, and the plan did not show it", key)
		}
	}
	assert.True(t, before.token == "" || s.accepts(t, before.token), "harm: a working token was broken")
	assert.Equal(t, s.token(t), after.token, "harm: the Secret contains a dead token")
	s.requireClaimsBoundOrExplained(t, report)
	s.requireDistinctPorts(t)
	return report
}

// requireNoJobRanAgain reads a watch of all pods up to one that it creates.
func (s *site) requireNoJobRanAgain(t *testing.T, pods watch.Interface) {
	last := s.create(t, core("pods"), metav1.NamespaceDefault, `{kind: Pod, metadata: {generateName: last-}, spec: {`+podSpec+`}}`)
	for event := range pods.ResultChan() {
		pod := event.Object.(*corev1.Pod)
		if pod.UID == last.GetUID() {
			return
		}
		job, _, _ := strings.Cut(pod.Labels["job-name"], "-")
		if pod.Namespace == s.name && event.Type == watch.Added && pod.Status.Phase != corev1.PodSucceeded {
			assert.False(t, s.finished[job], "harm: the finished Job %s ran again", job)
		}
	}
	require.Fail(t, "the watch of pods ended early")
}

func (o observation) binds(volume string) bool {
	return slices.Contains(slices.Collect(maps.Values(o.bound)), volume)
}

func planned(report, action, key string) bool {
	return regexp.MustCompile(`(?m)^` + action + ` +` + regexp.QuoteMeta(key) + `\s`).MatchString(report)
}

// advice returns the command lines in a report that match a pattern.
func advice(report, pattern string) (lines []string) {
	for _, match := range regexp.MustCompile("`("+pattern+")`").FindAllStringSubmatch(report, -1) {
		lines = append(lines, match[1])
	}
	return slices.Compact(lines)
}

// requireClaimsBoundOrExplained runs the command that the plan gives for a claim's volume.
func (s *site) requireClaimsBoundOrExplained(t *testing.T, report string) {
	list, err := s.client.CoreV1().PersistentVolumeClaims(s.name).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	for _, claim := range list.Items {
		if claim.Status.Phase == corev1.ClaimBound {
			continue
		}
		commands := advice(report, "spannerstore restore [^`]*"+claim.Spec.VolumeName)
		if assert.NotEmpty(t, commands, "harm: the claim %s is %s, and the plan gave no command for its volume", claim.Name, claim.Status.Phase) {
			s.follow(t, commands[0])
			s.await(t, claims, claim.Name, "Bound", "status", "phase")
		}
	}
}

func (s *site) requireDistinctPorts(t *testing.T) {
	list, err := s.client.CoreV1().Services(s.name).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	holders := map[int32]string{}
	for _, service := range list.Items {
		port := service.Spec.Ports[0].NodePort
		assert.Empty(t, holders[port], "harm: two Services have the node port %d", port)
		holders[port] = service.Name
	}
}

// requireEverythingLists allows for the time that an apiserver takes to serve a definition that has returned.
func (c *incident) requireEverythingLists(t *testing.T) {
	ctx := t.Context()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		lists, err := c.client.ServerPreferredResources()
		require.NoError(t, err)
		for _, list := range lists {
			version, err := schema.ParseGroupVersion(list.GroupVersion)
			require.NoError(t, err)
			for _, resource := range list.APIResources {
				if slices.Contains(resource.Verbs, "watch") {
					_, err := c.dynamic.Resource(version.WithResource(resource.Name)).List(ctx, metav1.ListOptions{})
					require.NoError(t, err, "harm: %s cannot be listed", resource.Name)
				}
			}
		}
	}, probation/2, time.Second)
}

// requireBackOrNamed takes what existed then, and what did just before the restore.
func (s *site) requireBackOrNamed(t *testing.T, then, before observation, covers func(resource string) bool, report string) {
	after := s.observe(t)
	for key, object := range then.objects {
		_, survived := before.objects[key]
		_, back := after.objects[key]
		assert.True(t, survived || back || !covers(object.resource) || planned(report, "skip", key), "harm: %s is not back, and was not named", key)
	}
}

// requireHelmAgrees first runs what the plan says to.
func (s *site) requireHelmAgrees(t *testing.T, report string) {
	if commands := advice(report, "helm rollback store \\d+ -n "+s.name); len(commands) > 0 {
		s.follow(t, commands[0])
	} else if regexp.MustCompile(`(?m)^skip +/registry/secrets/` + s.name + `/sh\.helm\.`).MatchString(report) {
		return
	}
	var revisions []struct{ Status string }
	require.NoError(t, json.Unmarshal([]byte(s.helm(t, "history", "store", "-n", s.name, "-o", "json")), &revisions))
	deployed := slices.DeleteFunc(revisions, func(r struct{ Status string }) bool { return r.Status != "deployed" })
	assert.Len(t, deployed, 1, "harm: Helm does not have one deployed revision")
	s.helm(t, "upgrade", "store", chart, "-n", s.name, "--reuse-values")
	store, err := s.client.AppsV1().Deployments(s.name).Get(t.Context(), "store", metav1.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, "images.example.com/good", store.Spec.Template.Spec.Containers[0].Image, "harm: Helm brought the bad image back")
}
