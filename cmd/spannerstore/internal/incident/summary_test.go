package incident

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

const controller = "kube-controller-manager"

var object = storedtest.New

// story is a cluster whose changes go into a summary, in virtual time.
type story struct {
	*Summary
	objects map[string]*stored.Object
	log     *AuditLog
}

func tell(t *testing.T, test func(t *testing.T, s *story)) {
	testkit.InVirtualTime(t, func(t *testing.T) { test(t, &story{Summary: NewSummary(), objects: map[string]*stored.Object{}}) })
}

func (s *story) write(key string, after *stored.Object) Author {
	c := Change{Location: stored.Locate(key), Revision: revision.FromTime(time.Now()).Last(), Before: s.objects[key], After: after}
	author := AuthorOf(c, s.log)
	s.Add(c, author)
	s.objects[key] = after
	time.Sleep(10 * time.Millisecond)
	return author
}

func (s *story) put(key string, o storedtest.Object) storedtest.Object {
	s.write(key, o.Stored())
	return o
}

func (s *story) delete(keys ...string) {
	for _, key := range keys {
		s.write(key, nil)
	}
}

// begin forgets what has been told, and lets an hour pass.
func (s *story) begin() {
	s.Summary = NewSummary()
	time.Sleep(time.Hour)
}

func (s *story) lines() (lines []string) {
	for _, action := range s.Actions {
		line := fmt.Sprintf("%s | %s", action, action.Author)
		if command, latest := action.HelmUndo(); command != "" {
			line += fmt.Sprintf(" | %s, latest: %t", command, latest)
		}
		lines = append(lines, line)
	}
	return lines
}

func (s *story) deploy(namespace, manager, metadata string) (deployment, replicaSet storedtest.Object) {
	deployment = s.put("deployments/"+namespace+"/web", object("apps/v1 Deployment", "web", "1").By(manager, `{metadata: {`+metadata+`}, spec: {replicas: 1}}`))
	replicaSet = s.put("replicasets/"+namespace+"/web", object("apps/v1 ReplicaSet", "web", "2").OwnedBy(controller, deployment))
	pod := s.put("pods/"+namespace+"/web", object("v1 Pod", "web", "3").OwnedBy(controller, replicaSet))
	s.put("pods/"+namespace+"/web", pod.Set(`{spec: {nodeName: worker}}`))
	s.put("events/"+namespace+"/web", object("v1 Event", "web", "4"))
	return deployment, replicaSet
}

func TestConsequencesAreFoldedUnderTheirAction(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		shop := s.put("namespaces/shop", object("v1 Namespace", "shop", "0").By("kubectl-create", `{metadata: {labels: {a: b}}}`))
		s.put("configmaps/shop/ca", object("v1 ConfigMap", "ca", "5").By(controller, `{data: {a: b}}`))
		time.Sleep(time.Minute)
		deployment, replicaSet := s.deploy("shop", "kubectl-create", "")
		time.Sleep(time.Minute)
		s.put("deployments/shop/web", deployment.By("kubectl-patch", `{spec: {replicas: 2}}`))
		s.put("replicasets/shop/web", replicaSet.By(controller, `{spec: {replicas: 2}}`))
		s.put("pods/shop/second", object("v1 Pod", "second", "6").OwnedBy(controller, replicaSet))
		time.Sleep(time.Minute)
		s.delete("pods/shop/second")
		time.Sleep(time.Minute)
		s.delete("deployments/shop/web", "replicasets/shop/web", "pods/shop/web")
		s.put("namespaces/shop", shop.Terminating())
		time.Sleep(time.Hour)
		s.delete("configmaps/shop/ca", "events/shop/web", "namespaces/shop")
		require.Equal(t, []string{
			"namespace shop created (then 1 created) | kubectl-create",
			"deployments/web created in shop (then 2 created) | kubectl-create",
			"deployments/web changed in shop (then 1 created, 1 changed) | kubectl-patch",
			"pods/second deleted in shop | ",
			"deployments/web deleted in shop, and 2 objects with it | ",
			"namespace shop deleted, and 1 object with it | ",
		}, s.lines())
		require.Equal(t, 2, s.Routine)
	})
}

func TestWhatTheClusterDoesByItselfIsNoAction(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		deployment, replicaSet := s.deploy("shop", "kubectl-create", "")
		node := s.put("minions/worker", object("v1 Node", "worker", "8").By("kubeadm", `{metadata: {labels: {a: b}}}`).Set(`{spec: {taints: [{key: not-ready}]}}`))
		s.begin()
		s.put("minions/worker", node.By(controller, `{spec: {taints: null}}`))
		s.put("serviceaccounts/new/default", object("v1 ServiceAccount", "default", "9"))
		s.put("deployments/shop/web", deployment.By(controller, `{spec: {replicas: 0}}`))
		s.put("replicasets/shop/web", replicaSet.By(controller, `{spec: {replicas: 0}}`))
		s.delete("pods/shop/web")
		job := s.put("jobs/shop/daily-1", object("batch/v1 Job", "daily-1", "5").OwnedBy(controller, object("batch/v1 CronJob", "daily", "6")))
		s.put("pods/shop/daily-1", object("v1 Pod", "daily-1", "7").OwnedBy(controller, job))
		s.put("jobs/shop/daily-1", job.By(controller, `{status: {completionTime: "2026-03-01T00:00:00Z"}}`))
		time.Sleep(time.Hour)
		s.delete("jobs/shop/daily-1", "pods/shop/daily-1")
		require.Empty(t, s.lines())
		require.Equal(t, 10, s.Routine)
	})
}

func TestOneCommandIsOneAction(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		var keys []string
		for i := range 5 {
			keys = append(keys, fmt.Sprint("configmaps/shop/", i))
			s.put(keys[i], object("v1 ConfigMap", "a", fmt.Sprint(i)).By("argocd", `{data: {a: b}}`))
		}
		time.Sleep(time.Minute)
		s.delete(keys[:2]...)
		s.write("configmaps/other/by-hand", nil)
		require.Equal(t, []string{
			"configmaps/0, configmaps/1 and 3 more created in shop | argocd",
			"configmaps/0 and configmaps/1 deleted in shop | ",
			"configmaps/by-hand edited with SQL in other | ",
		}, s.lines())
	})
}

func TestARunOfHelmIsOneActionThoughItsRecordsAreEncrypted(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		record := func(revision int) string {
			key := fmt.Sprint("secrets/shop/sh.helm.release.v1.store.v", revision)
			s.write(key, stored.NewObject([]byte("k8s:enc:aesgcm:v1:key:")))
			return key
		}
		record(1)
		deployment, _ := s.deploy("shop", helm, `annotations: {meta.helm.sh/release-name: store, meta.helm.sh/release-namespace: shop}`)
		record(1)
		record(2)
		s.put("deployments/shop/web", deployment.By(helm, `{spec: {replicas: 2}}`))
		time.Sleep(3 * time.Minute)
		first, second := record(1), record(2)
		time.Sleep(time.Minute)
		record(2)
		s.delete("deployments/shop/web", "replicasets/shop/web", "pods/shop/web", first, second)
		require.Equal(t, []string{
			"release store in shop installed: deployments/web created (then 2 created) | helm | helm uninstall store -n shop, latest: false",
			"release store in shop moved to revision 2: deployments/web changed | helm | helm rollback store 1 -n shop, latest: false",
			"release store in shop uninstalled: deployments/web deleted, and 2 objects with it | helm",
		}, s.lines())
	})
}

func TestTheManagerIsWhoeverSetWhatChanged(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		const key = "configmaps/shop/settings"
		first := object("v1 ConfigMap", "settings", "1").By("first", `{data: {a: "1", b: "1"}}`)
		settings := first
		s.write(key, settings.Stored())
		for i, step := range [][2]string{{"second", "b"}, {"first", "a"}, {"second", "b"}, {"second", "a"}} {
			settings = settings.By(step[0], fmt.Sprintf(`{data: {%s: changed%d}}`, step[1], i))
			require.Equal(t, step[0], s.write(key, settings.Stored()).Manager, i)
		}
		time.Sleep(time.Hour)
		require.Equal(t, "first", s.write(key, settings.By("first", `{data: {a: later}}`).Stored()).Manager)
		s.delete(key)
		require.Equal(t, ownName, s.write(key, first.Set(`{metadata: {creationTimestamp: "1999-01-01T00:00:00Z"}}`).Stored()).Manager)

		scaled := `{spec: {replicas: %d}, metadata: {managedFields: [{manager: kubectl, subresource: scale, fieldsV1: {"f:spec": {"f:replicas": {}}}}]}}`
		for replicas := range 3 {
			author := s.write("deployments/shop/web", object("apps/v1 Deployment", "web", "2").Set(fmt.Sprintf(scaled, replicas)).Stored())
			require.Equal(t, "kubectl", author.Manager)
		}
	})
}

func TestDeletingAYoungDefinitionIsAnAction(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		const key = "apiextensions.k8s.io/customresourcedefinitions/widgets.example.com"
		definition := s.put(key, object("apiextensions.k8s.io/v1 CustomResourceDefinition", "widgets.example.com", "1").By("kubectl-create", `{spec: {scope: Cluster}}`))
		definition = s.put(key, definition.By("kube-apiserver", `{status: {conditions: [{type: Established}]}}`))
		s.put("example.com/widgets/one", object("example.com/v1 Widget", "one", "2").By("maker", `{size: 1}`))
		time.Sleep(12 * time.Second)
		s.put(key, definition.Terminating().Set(`{status: {conditions: [{type: Established}, {type: Terminating}]}}`))
		s.delete("example.com/widgets/one", key)
		require.Equal(t, "crd/widgets.example.com deleted, and 1 object with it | ", s.lines()[2])
	})
}

func TestWhatAnOperatorWritesToItsOwnObjectsIsRoutine(t *testing.T) {
	tell(t, func(t *testing.T, s *story) {
		owned := object("v1 ConfigMap", "owned", "2").OwnedBy("operator", object("example.com/v1 Widget", "one", "1"))
		for i := range 5 {
			owned = s.put("configmaps/shop/owned", owned.By("operator", fmt.Sprintf(`{data: {round: "%d"}}`, i)))
			time.Sleep(time.Minute)
		}
		s.put("configmaps/shop/owned", owned.By("k9s", `{data: {mine: "yes"}}`))
		require.Equal(t, []string{"configmaps/owned changed in shop | k9s"}, s.lines())
		require.Equal(t, 5, s.Routine)
	})
}
