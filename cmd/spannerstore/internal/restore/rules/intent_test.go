package rules

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhatTheClusterDidIsNoChange(t *testing.T) {
	cronJob := object("batch/v1 CronJob", "daily", "a").By(person, `{spec: {schedule: "0 0 * * *"}}`)
	pending := object("v1 PersistentVolumeClaim", "data", "6").By(person, `{spec: {storageClassName: fast}}`)
	tracked := pod.By(controller, `{metadata: {finalizers: [batch.kubernetes.io/job-tracking]}}`)
	node := object("v1 Node", "worker", "b").By("kubelet", `{metadata: {labels: {a: b}}}`).By(controller, `{spec: {taints: [{key: not-ready, effect: NoSchedule}]}}`)
	slice := object("discovery.k8s.io/v1 EndpointSlice", "web", "c").By(controller, `{metadata: {generation: 1}, endpoints: [{addresses: [10.0.0.1]}]}`)
	require.Empty(t, cases{
		"cronjobs/shop/daily":              changed(cronJob, cronJob.Set(`{status: {lastScheduleTime: "2026-03-01T00:00:00Z"}}`)),
		"deployments/shop/web":             changed(deployment, deployment.By(controller, `{metadata: {generation: 2, annotations: {revision: "2"}}, spec: {replicas: 9}}`)),
		"replicasets/shop/web":             changed(replicaSet, replicaSet.By(controller, `{spec: {replicas: 9}}`)),
		"pods/shop/web":                    changed(tracked, tracked.By(controller, `{metadata: {finalizers: null}}`).Set(`{spec: {nodeName: worker}}`)),
		"pods/shop/newer":                  added(pod),
		"persistentvolumeclaims/shop/data": changed(pending, pending.By(controller, `{spec: {volumeName: disk}, metadata: {annotations: {bound: "yes"}}}`)),
		"endpointslices/shop/web":          changed(slice, slice.By(controller, `{endpoints: null, metadata: {generation: 2}}`)),
		"minions/worker":                   changed(node, node.By(controller, `{spec: {taints: null, podCIDR: 10.0.0.0/24}}`)),
	}.judge(Options{}))
}

func TestARevertKeepsWhatTheClusterDid(t *testing.T) {
	live := deployment.By(person, `{spec: {paused: null, minReadySeconds: 5}}`).By(controller, `{spec: {replicas: 9}}`).
		Set(`{metadata: {generation: 3}, status: {replicas: 9, observedGeneration: 3}}`)
	written := cases{"deployments/shop/web": changed(deployment, live)}.judge(Options{}).requireWritten(t, "deployments/shop/web", Revert)
	require.Equal(t, true, field(written, "spec", "paused"))
	require.Nil(t, field(written, "spec", "minReadySeconds"))
	require.EqualValues(t, 9, field(written, "spec", "replicas"))
	require.Equal(t, field(live.Stored(), "status"), field(written, "status"))
	require.EqualValues(t, 4, written.Meta().Generation)
	require.Empty(t, cases{"deployments/shop/web": {Past: deployment.Stored(), Live: written}}.judge(Options{}))
}

func TestAPersonsChangeToWhatTheClusterSetIsReverted(t *testing.T) {
	node := object("v1 Node", "worker", "b").By("kubelet", `{metadata: {labels: {zone: a, rack: b}}}`)
	live := node.By(person, `{metadata: {labels: {zone: null, rack: c}}, spec: {unschedulable: true}}`)
	written := cases{"minions/worker": changed(node, live)}.judge(Options{}).requireWritten(t, "minions/worker", Revert)
	require.Equal(t, map[string]string{"zone": "a", "rack": "b"}, written.Meta().Labels)
	require.Nil(t, field(written, "spec", "unschedulable"))
}

func TestAJobReturnsAsFinishedAsItWasLeft(t *testing.T) {
	job := object("batch/v1 Job", "migrate", "a").By(person, `{metadata: {labels: {step: one}}}`)
	last := job.By(person, `{metadata: {labels: {step: two}}}`).Set(`{status: {succeeded: 1, completionTime: "2026-03-01T00:00:00Z"}}`)
	v := cases{"jobs/shop/migrate": deletedAs(job, last), "jobs/shop/unknown": {Past: job.Stored()}}.judge(Options{})
	written := v.requireWritten(t, "jobs/shop/migrate", Revive)
	require.EqualValues(t, 1, field(written, "status", "succeeded"))
	require.Equal(t, "one", written.Meta().Labels["step"])
	v.requireSkipped(t, "jobs/shop/unknown", "might run twice")
}

func TestADeletionThatHasBegunIsCalledOff(t *testing.T) {
	shop := object("v1 Namespace", "shop", "0").Set(`{spec: {finalizers: [kubernetes]}, status: {phase: Active}}`)
	leaving := changed(shop, shop.Terminating().Set(`{status: {phase: Terminating}}`))
	leaving.Last = shop.Stored()
	v := cases{
		"namespaces/shop": leaving, "pods/shop/web": changed(pod, pod.Terminating()), "configmaps/shop/settings": deleted(settings.Terminating()),
	}.judge(Options{})
	require.Equal(t, shop.Value(), v.requireWritten(t, "namespaces/shop", Revert).Value)
	v.requireSkipped(t, "pods/shop/web", "kubelet is stopping it")
	v.requireSkipped(t, "configmaps/shop/settings", "earlier --at")
}

func TestOnlyWhatKubernetesMakesAgainIsLeftToIt(t *testing.T) {
	v := cases{
		"replicasets/shop/web": unchanged(replicaSet), "pods/shop/web": deleted(pod), "outside persistentvolumes/disk": unchanged(volume),
		"configmaps/shop/settings":         deleted(settings.OwnedBy("operator", replicaSet)),
		"persistentvolumeclaims/shop/data": deleted(claim.OwnedBy(controller, replicaSet)),
	}.judge(Options{})
	v.requireSkipped(t, "pods/shop/web", "replicasets/web, which makes what it needs")
	v.requireWritten(t, "configmaps/shop/settings", Revive)
	v.requireWritten(t, "persistentvolumeclaims/shop/data", Revive)

	v = cases{"deployments/shop/web": deleted(deployment).owning(), "replicasets/shop/web": deleted(replicaSet)}.judge(Options{})
	v.requireSkipped(t, "replicasets/shop/web", "deployments/web, which makes what it needs")

	interrupted := cases{"namespaces/shop": deleted(object("v1 Namespace", "shop", "0")), "deployments/shop/web": unchanged(deployment), "replicasets/shop/web": deleted(replicaSet)}
	interrupted.judge(Options{}).requireWritten(t, "replicasets/shop/web", Revive)
}

func TestFieldsOfANewerKubernetesAreNeverLost(t *testing.T) {
	newer, edited := settings.WithUnknownField("precious"), settings.By(person, `{data: {colour: red}}`)
	v := cases{
		"configmaps/shop/gone":   {Past: newer, Last: edited.WithUnknownField("precious")},
		"configmaps/shop/edited": Case{Past: settings.Stored(), Live: edited.WithUnknownField("precious")}.forced(),
		"configmaps/shop/empty":  {Past: settings.WithUnknownField(""), Live: edited.WithUnknownField("")},
	}.judge(Options{})
	require.Equal(t, newer.Value, v.requireWritten(t, "configmaps/shop/gone", Revive).Value)
	v.requireSkipped(t, "configmaps/shop/edited", "as new as the apiserver")
	v.requireWritten(t, "configmaps/shop/empty", Revert)
}
