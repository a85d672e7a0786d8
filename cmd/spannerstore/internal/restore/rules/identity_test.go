package rules

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

var (
	deployment = object("apps/v1 Deployment", "web", "1").By(person, `{metadata: {generation: 1}, spec: {replicas: 2, paused: true}}`)
	replicaSet = object("apps/v1 ReplicaSet", "web", "2").OwnedBy(controller, deployment).By(controller, `{spec: {replicas: 2}}`)
	pod        = object("v1 Pod", "web", "3").OwnedBy(controller, replicaSet)
	account    = object("v1 ServiceAccount", "robot", "4")
	token      = object("v1 Secret", "robot", "5").By(person, `{type: kubernetes.io/service-account-token,
		metadata: {annotations: {kubernetes.io/service-account.name: robot, kubernetes.io/service-account.uid: `+string(uid("4"))+`}}}`)
	claim  = object("v1 PersistentVolumeClaim", "data", "6").Set(`{spec: {volumeName: disk}, status: {phase: Bound}}`)
	volume = object("v1 PersistentVolume", "disk", "7").By(person, `{spec: {persistentVolumeReclaimPolicy: Delete}}`).
		Set(`{spec: {claimRef: {namespace: shop, name: data, uid: ` + string(uid("6")) + `}}, status: {phase: Bound}}`)
	settings = object("v1 ConfigMap", "settings", "8").By(person, `{data: {colour: blue}}`)
)

func madeAgain(past storedtest.Object) Case {
	return changed(past, past.Set(`{metadata: {uid: `+string(uid("a"))+`}}`))
}

func TestAnObjectThatWasMadeAgainStays(t *testing.T) {
	v := cases{
		"persistentvolumeclaims/shop/data": madeAgain(claim),
		"serviceaccounts/shop/robot":       madeAgain(account),
		"secrets/shop/robot":               deleted(token),
		"deployments/shop/web":             madeAgain(deployment).owning(),
		"replicasets/shop/web":             deleted(replicaSet),
		"secrets/shop/replaced":            {Past: sealed("k", "old"), Live: sealed("k", "new"), Recreated: true},
		"secrets/shop/plain":               unchanged(token),
		"secrets/shop/edited":              {Past: sealed("k", "old"), Live: sealed("k", "new")},
	}.judge(Options{KeepUIDs: true})
	for _, key := range []string{"persistentvolumeclaims/shop/data", "serviceaccounts/shop/robot", "deployments/shop/web", "secrets/shop/replaced"} {
		v.requireSkipped(t, key, "made again")
	}
	v.requireSkipped(t, "secrets/shop/robot", "an earlier serviceaccounts/robot")
	v.requireSkipped(t, "replicasets/shop/web", "an earlier deployments/web")
	v.requireWritten(t, "secrets/shop/edited", Revert)
}

func TestForceWritesTheOldContentsUnderTheLiveUID(t *testing.T) {
	again := object("v1 ConfigMap", "settings", "a").By(person, `{data: {colour: red}}`)
	v := cases{"configmaps/shop/settings": changed(settings, again).forced()}.judge(Options{})
	written := v.requireWritten(t, "configmaps/shop/settings", Revert)
	require.Equal(t, uid("a"), written.Meta().UID)
	require.Equal(t, "blue", written.Text("data", "colour"))
	require.Contains(t, v.notes("configmaps/shop/settings"), "Overridden: It was deleted and made again")

	v = cases{"secrets/shop/login": {Past: sealed("k", "old"), Live: sealed("k", "new"), Recreated: true, Forced: true}}.judge(Options{})
	v.requireSkipped(t, "secrets/shop/login", "Its UID cannot be kept")
}

func TestOwnersReturnUnderUIDsThatASecondRunKnows(t *testing.T) {
	all := cases{
		"namespaces/shop": deleted(object("v1 Namespace", "shop", "0")), "deployments/shop/web": deleted(deployment).owning(),
		"replicasets/shop/web": deleted(replicaSet).owning(), "pods/shop/web": deleted(pod),
	}
	v := all.judge(Options{})
	owner, dependent := v.requireWritten(t, "deployments/shop/web", Revive), v.requireWritten(t, "replicasets/shop/web", Revive)
	require.NotEqual(t, uid("1"), owner.Meta().UID)
	require.Equal(t, owner.Meta().UID, dependent.Meta().OwnerReferences[0].UID)
	require.Equal(t, uid("3"), v["pods/shop/web"].Write.Meta().UID)
	require.Equal(t, 2, v["pods/shop/web"].Depth)
	require.NotEqual(t, owner.Meta().UID, all.judge(Options{})["deployments/shop/web"].Write.Meta().UID, "the collector may remember this one too")
	require.Equal(t, deployment.Value(), all.judge(Options{KeepUIDs: true})["deployments/shop/web"].Write.Value)

	for key, c := range all {
		c.Live = v[key].Write
		all[key] = c
	}
	require.Empty(t, all.judge(Options{}))

	later := cases{"outside deployments/shop/web": all["deployments/shop/web"], "configmaps/shop/settings": deleted(settings.OwnedBy(person, deployment))}
	require.Equal(t, owner.Meta().UID, later.judge(Options{}).requireWritten(t, "configmaps/shop/settings", Revive).Meta().OwnerReferences[0].UID)
}

func TestClaimsAndAccountsKeepTheirUIDs(t *testing.T) {
	v := cases{
		"persistentvolumeclaims/shop/data": deleted(claim).owning(), "outside persistentvolumes/disk": unchanged(volume),
		"serviceaccounts/shop/robot": deleted(account).owning(), "secrets/shop/robot": deleted(token.OwnedBy(person, account)),
	}.judge(Options{})
	require.Equal(t, claim.Value(), v.requireWritten(t, "persistentvolumeclaims/shop/data", Revive).Value)
	require.Equal(t, account.Value(), v.requireWritten(t, "serviceaccounts/shop/robot", Revive).Value)
	require.Equal(t, 1, v["secrets/shop/robot"].Depth)
}

func TestASurvivingDependentFollowsItsOwner(t *testing.T) {
	v := cases{"deployments/shop/web": deleted(deployment).owning(), "replicasets/shop/web": unchanged(replicaSet)}.judge(Options{})
	require.Equal(t, v["deployments/shop/web"].Write.Meta().UID, v.requireWritten(t, "replicasets/shop/web", Revert).Meta().OwnerReferences[0].UID)
}

func TestAnObjectThatIsNamedForItsOwnerKeepsItsName(t *testing.T) {
	name := string(uid("1"))
	v := cases{
		"deployments/shop/web":    deleted(deployment).owning(),
		"configmaps/shop/" + name: deleted(object("v1 ConfigMap", name, "9").OwnedBy(person, deployment)),
	}.judge(Options{})
	written := v.requireWritten(t, "configmaps/shop/"+name, Revive)
	require.Equal(t, name, written.Meta().Name)
	require.Equal(t, v["deployments/shop/web"].Write.Meta().UID, written.Meta().OwnerReferences[0].UID)
}

func TestObjectsThatOwnEachOtherReturnTogether(t *testing.T) {
	other := object("v1 ConfigMap", "other", "9")
	v := cases{
		"configmaps/shop/settings": deleted(settings.OwnedBy(person, other)).owning(), "configmaps/shop/other": deleted(other.OwnedBy(person, settings)).owning(),
	}.judge(Options{})
	require.Equal(t, v.requireWritten(t, "configmaps/shop/other", Revive).Meta().UID, v.requireWritten(t, "configmaps/shop/settings", Revive).Meta().OwnerReferences[0].UID)
}

func TestWhatKubernetesMakesAgainGetsItsOldContents(t *testing.T) {
	const again = `{metadata: {uid: aaaaaaaa-aaaa-4aaa-8aaa-aaaaaaaaaaaa}}`
	blank := object("v1 ServiceAccount", "default", "1")
	authority := object("v1 ConfigMap", "kube-root-ca.crt", "2").By(controller, `{data: {ca.crt: old}}`)
	schema := object("flowcontrol.apiserver.k8s.io/v1 FlowSchema", "probes", "3").By("api-priority-and-fairness-config-producer-v1", `{spec: {matchingPrecedence: 2}}`)
	node := object("v1 Node", "worker", "4").By("kubelet", `{metadata: {labels: {a: b}}}`)
	setsClaim := claim.By(controller, `{metadata: {labels: {a: b}}}`)
	all := cases{
		"serviceaccounts/shop/default":     changed(blank.By(person, `{imagePullSecrets: [{name: registry}]}`), blank.Set(again)),
		"serviceaccounts/plain/default":    madeAgain(blank),
		"configmaps/shop/kube-root-ca.crt": changed(authority.By(person, `{metadata: {labels: {a: b}}}`), authority.By(controller, `{data: {ca.crt: new}}`).Set(again)),
		"flowschemas/probes":               changed(schema.By(person, `{spec: {matchingPrecedence: 9}}`), schema.Set(again)),
		"minions/worker":                   changed(node.By(person, `{spec: {unschedulable: true}}`), node.Set(again)),
		"persistentvolumeclaims/shop/data": madeAgain(setsClaim),
		"replicasets/shop/web":             madeAgain(replicaSet),
	}
	v := all.judge(Options{})
	account := v.requireWritten(t, "serviceaccounts/shop/default", Revert)
	require.Len(t, account.List("imagePullSecrets"), 1)
	require.Equal(t, uid("a"), account.Meta().UID)
	require.NotContains(t, v, "serviceaccounts/plain/default")
	published := v.requireWritten(t, "configmaps/shop/kube-root-ca.crt", Revert)
	require.Equal(t, "b", published.Meta().Labels["a"])
	require.Equal(t, "new", published.Text("data", "ca.crt"))
	require.EqualValues(t, 9, field(v.requireWritten(t, "flowschemas/probes", Revert), "spec", "matchingPrecedence"))
	for _, key := range []string{"minions/worker", "persistentvolumeclaims/shop/data", "replicasets/shop/web"} {
		v.requireSkipped(t, key, "made again")
	}
	require.Empty(t, cases{"serviceaccounts/shop/default": {Past: all["serviceaccounts/shop/default"].Past, Live: account}}.judge(Options{}))
}
