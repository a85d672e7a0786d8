//go:build restore

package e2e

import (
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// TestRestoreOfKnownHazards has the situations in which writing the old bytes back does harm.
func TestRestoreOfKnownHazards(t *testing.T) {
	c := startIncident(t)
	for i, hazard := range []struct {
		name string
		test func(*site, *testing.T)
	}{
		{"a claim and an account were made again", (*site).testMadeAgain},
		{"a CronJob had its run, and a Service is newer", (*site).testClusterMovedOn},
		{"a namespace with owners that must keep their UIDs", (*site).testKeptUIDs},
		{"a namespace and its volume", (*site).testDeletedVolume},
		{"a restore that is killed", (*site).testKilled},
		{"a Helm upgrade", (*site).testHelmUpgrade},
		{"a version was dropped", (*site).testDroppedVersion},
		{"a key was removed", (*site).testRemovedKey},
	} {
		t.Run(hazard.name, func(t *testing.T) { hazard.test(c.openSite(t, fmt.Sprint("hazard", i)), t) })
	}
	c.restart(t)
	c.requireEverythingLists(t)
}

// undo restores the namespace, after something unrelated in it has been deleted too.
func (s *site) undo(t *testing.T, flags ...string) (report string) {
	s.remove(t, configMaps, s.name, "unrelated")
	report = s.restoreHarmlessly(t, append([]string{"--at", s.at, "-n", s.name}, flags...)...)
	require.NotNil(t, s.find(t, configMaps, s.name, "unrelated"))
	return report
}

func (s *site) testMadeAgain(t *testing.T) {
	mishaps["make a claim again"](t, s)
	mishaps["make the account again"](t, s)
	report := s.undo(t)
	for _, key := range []string{s.keyOf(claims, "scratch"), s.keyOf(accounts, "robot"), s.keyOf(secrets, "robot")} {
		require.Regexp(t, "skip +"+key+"\\s+It was deleted and made again", report)
	}
}

func (s *site) testClusterMovedOn(t *testing.T) {
	s.scheduleCronJob(t)
	s.finishJob(t)
	s.create(t, services, s.name, `{kind: Service, metadata: {name: newer}, spec: {type: NodePort, ports: [{port: 80, nodePort: 30080}]}}`)
	report := s.undo(t, "--prune")
	require.NotContains(t, report, "/cronjobs/")
	require.Contains(t, report, "frees node port 30080 only after up to nine minutes")
	require.Nil(t, s.find(t, services, s.name, "newer"))
}

func (s *site) testKeptUIDs(t *testing.T) {
	then := s.observe(t)
	// The garbage collector remembers an owner that goes before its dependents.
	s.removeClaim(t, "data")
	s.removeAccount(t)
	s.remove(t, namespaces, "", s.name)
	s.awaitReclaimed(t)
	s.undo(t)
	after := s.observe(t)
	require.Equal(t, then.bound, after.bound)
	require.Equal(t, then.token, after.token)
	require.NotEmpty(t, after.token)
	for key := range then.objects {
		require.Contains(t, after.objects, key)
	}
}

func (s *site) testDeletedVolume(t *testing.T) {
	volume := s.observe(t).bound["data"]
	s.remove(t, namespaces, "", s.name)
	s.awaitReclaimed(t)
	s.remove(t, volumes, "", volume)
	require.Contains(t, s.undo(t), "persistentvolumes/"+volume+"`")
	require.Equal(t, volume, s.observe(t).bound["data"])
}

func (s *site) testKilled(t *testing.T) {
	then := s.observe(t)
	s.remove(t, namespaces, "", s.name)
	s.awaitReclaimed(t)
	revivals := openWatch(t, s.client.AppsV1().Deployments(s.name).Watch, metav1.ListOptions{})
	restore := exec.CommandContext(t.Context(), *commandPath, "restore", "--yes", "--at", s.at, "-n", s.name, "--database="+s.database)
	require.NoError(t, restore.Start())
	<-revivals.ResultChan()
	require.NoError(t, restore.Process.Kill())
	require.Error(t, restore.Wait())
	require.Nil(t, s.find(t, namespaces, "", s.name))

	require.NotContains(t, s.undo(t), "made again")
	require.Subset(t, slices.Collect(maps.Keys(s.observe(t).objects)), slices.Collect(maps.Keys(then.objects)))
	ctx := t.Context()
	eventually(t, func(t *assert.CollectT) {
		pods, err := s.client.CoreV1().Pods(s.name).List(ctx, metav1.ListOptions{LabelSelector: "app=web", FieldSelector: "status.phase=Running"})
		require.NoError(t, err)
		require.Len(t, pods.Items, 1)
	})
	require.NotContains(t, s.restore(t, "--at", s.at, "-n", s.name), "revive ")
}

func (s *site) testHelmUpgrade(t *testing.T) {
	mishaps["upgrade the release"](t, s)
	s.requireHelmAgrees(t, s.undo(t))

	s.at = s.now(t)
	mishaps["upgrade the release"](t, s)
	report := s.undo(t, "--prune")
	require.NotContains(t, report, "helm rollback")
	s.requireHelmAgrees(t, report)
}

func (s *site) testDroppedVersion(t *testing.T) {
	mishaps["delete a custom resource"](t, s)
	mishaps["edit a custom resource, and add one"](t, s)
	s.migrateGadgets(t)
	s.undo(t)
	for _, name := range []string{"one", "two"} {
		require.Equal(t, "small", text(s.find(t, s.storedGadgets(t), s.name, name), "spec", "size"))
	}
	require.Contains(t, s.restoreHarmlessly(t, "--at", s.at, "crd", s.definition()), "in which its objects may be stored now")
}

func (s *site) testRemovedKey(t *testing.T) {
	mishaps["delete the Secret"](t, s)
	s.rotateKey(t)
	require.True(t, planned(s.undo(t), "skip", s.keyOf(secrets, "login")))
	report := s.undo(t, s.everyKey(t))
	require.NotContains(t, report, "/secrets/"+s.name+"/robot", "a new key is no change")
	require.Equal(t, "Y29ycmVjdCBob3JzZQ==", text(s.find(t, secrets, s.name, "login"), "data", "password"))
}

// TestRestoreFromASummary undoes four actions with the commands that their summary gives.
func TestRestoreFromASummary(t *testing.T) {
	c := startIncident(t)
	shop, blog := c.openSite(t, "shop"), c.openSite(t, "blog")
	c.awaitCollector(t)
	since := c.now(t)
	shop.patch(t, configMaps, shop.name, "unrelated", `{data: {colour: red}}`)
	mishaps["upgrade the release"](t, shop)
	mishaps["delete the Deployment"](t, shop)
	blog.remove(t, namespaces, "", blog.name)
	blog.awaitReclaimed(t)

	whole, err := c.operate(t, "history", "--since", since)
	require.NoError(t, err)
	plain, err := c.operate(t, "history", "--since", since, "--summary")
	require.NoError(t, err)
	audited, err := c.operate(t, "history", "--since", since, "--summary", "--audit-log", c.auditFile)
	require.NoError(t, err)
	t.Logf("%d lines of history, and in summary:\n%s\n%s", strings.Count(whole, "\n"), plain, audited)
	for _, summary := range []string{plain, audited} {
		require.Len(t, regexp.MustCompile(`(?m)^\d{4}-`).FindAllString(summary, -1), 4)
		require.Regexp(t, `configmaps/unrelated changed in shop.* kubectl-patch`, summary)
		require.Regexp(t, `release store in shop moved to revision 2.* helm`, summary)
		require.Regexp(t, `deployments/web deleted in shop, and 2 objects with it`, summary)
		require.Regexp(t, `namespace blog deleted, and \d\d objects with it`, summary)
	}
	require.Regexp(t, `namespace blog deleted.* by admin`, audited)

	for _, command := range regexp.MustCompile(`(?m)^ +undo: (.*)$`).FindAllStringSubmatch(plain, -1) {
		c.follow(t, command[1])
	}
	require.Equal(t, "blue", text(c.find(t, configMaps, shop.name, "unrelated"), "data", "colour"))
	require.NotNil(t, c.find(t, deployments, shop.name, "web"))
	shop.requireHelmAgrees(t, "")
	blog.requireHelmAgrees(t, "")
	blog.await(t, claims, "scratch", "Bound", "status", "phase")
}
