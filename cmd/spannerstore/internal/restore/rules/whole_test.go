package rules

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestNothingReturnsOnlyToBeDeletedAgain(t *testing.T) {
	leaving, owned := object("v1 Namespace", "leaving", "0"), settings.OwnedBy(person, deployment)
	v := cases{
		"outside deployments/shop/web": deleted(deployment),
		"configmaps/shop/orphan":       deleted(owned),
		"configmaps/shop/forced":       deleted(owned).forced(),
		"configmaps/shop/freed":        changed(owned, owned.By(person, `{metadata: {ownerReferences: null}, data: {colour: red}}`)),
		"outside namespaces/leaving":   changed(leaving, leaving.Terminating()),
		"configmaps/leaving/settings":  deleted(settings),
	}.judge(Options{})
	v.requireSkipped(t, "configmaps/shop/orphan", "`restore --at 1 deployments/web -n shop`")
	v.requireSkipped(t, "configmaps/leaving/settings", "`restore --at 1 namespaces/leaving`")
	require.Empty(t, v.requireWritten(t, "configmaps/shop/forced", Revive).Meta().OwnerReferences)
	require.Empty(t, v.requireWritten(t, "configmaps/shop/freed", Revert).Meta().OwnerReferences)
}

func TestAClaimsVolumeIsNamed(t *testing.T) {
	const key = "persistentvolumeclaims/shop/data"
	with := func(disk Case) verdicts {
		return cases{key: deleted(claim), "outside persistentvolumes/disk": disk}.judge(Options{})
	}
	require.Empty(t, with(unchanged(volume)).notes(key))
	require.Contains(t, with(changed(volume, volume.Set(`{status: {phase: Released}}`))).notes(key), "Set its reclaim policy to Retain")
	require.Contains(t, with(deleted(volume)).notes(key), "run `restore --at 1 persistentvolumes/disk`")
	lost := cases{key: changed(claim, claim.Set(`{status: {phase: Lost}}`)), "outside persistentvolumes/disk": deleted(volume)}
	lost.judge(Options{}).requireSkipped(t, key, "run `restore --at 1 persistentvolumes/disk`")
	require.Contains(t, with(Case{}).notes(key), "history persistentvolumes/disk")
	with(changed(volume, volume.Set(`{spec: {claimRef: {name: other, uid: other}}}`))).requireSkipped(t, key, "persistentvolumeclaims/other -n shop")
}

func TestNoWriteHasADiskDeleted(t *testing.T) {
	retained := volume.By(person, `{spec: {persistentVolumeReclaimPolicy: Retain}}`)
	set := object("apps/v1 StatefulSet", "db", "a").By(person, `{spec: {replicas: 1, persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}}}`)
	v := cases{
		"statefulsets/shop/grown":    changed(set, set.By(person, `{spec: {replicas: 2}}`)),
		"statefulsets/shop/shrunk":   changed(set, set.By(person, `{spec: {replicas: 0}}`)),
		"persistentvolumes/gone":     deleted(volume),
		"persistentvolumes/released": changed(volume, retained.Set(`{status: {phase: Released}}`)),
		"persistentvolumes/bound":    changed(volume, retained),
	}.judge(Options{})
	require.Equal(t, "Retain", v.requireWritten(t, "persistentvolumes/gone", Revive).Text("spec", "persistentVolumeReclaimPolicy"))
	v.requireSkipped(t, "persistentvolumes/released", "would destroy its data")
	v.requireWritten(t, "persistentvolumes/bound", Revert)
	v.requireSkipped(t, "statefulsets/shop/grown", "would delete the claims")
	v.requireWritten(t, "statefulsets/shop/shrunk", Revert)
}

func TestPruningTakesNoDataAndNothingThatTheClusterNeeds(t *testing.T) {
	set := object("apps/v1 StatefulSet", "db", "a").By(person, `{spec: {replicas: 1}}`)
	v := cases{
		"namespaces/shop":                  added(object("v1 Namespace", "shop", "0")),
		"statefulsets/shop/db":             added(set.OwnedBy("operator", settings)),
		"configmaps/shop/settings":         added(settings),
		"persistentvolumeclaims/shop/data": added(claim.OwnedBy(controller, set)),
		"persistentvolumes/disk":           added(volume),
		"minions/worker":                   added(object("v1 Node", "worker", "b")),
		"deployments/old/web":              unchanged(deployment),
		"replicasets/old/web":              added(replicaSet),
		"pods/old/web":                     added(pod),
		"namespaces/new":                   added(object("v1 Namespace", "new", "c")),
		"deployments/new/web":              added(deployment),
		"replicasets/new/web":              added(replicaSet),
		"pods/new/web":                     added(pod),
		"configmaps/new/ca":                added(object("v1 ConfigMap", "ca", "e").By(controller, `{data: {a: b}}`)),
	}.judge(Options{Prune: true})
	for key, reason := range map[string]string{
		"namespaces/shop": "contains objects that stay", "statefulsets/shop/db": "owns a bound claim", "persistentvolumeclaims/shop/data": "may contain data",
		"configmaps/shop/settings": "owns a bound claim", "persistentvolumes/disk": "may contain data", "minions/worker": "a machine", "replicasets/old/web": "a controller made it", "pods/old/web": "a controller made it",
	} {
		v.requireSkipped(t, key, reason)
	}
	for _, key := range []string{"namespaces/new", "deployments/new/web", "replicasets/new/web", "pods/new/web", "configmaps/new/ca"} {
		v.requireWritten(t, key, Delete)
	}
}

func TestAServicesAddressesAreFreeOrNamed(t *testing.T) {
	service := func(address string, port int) storedtest.Object {
		return object("v1 Service", "web", "a").By(person, fmt.Sprintf(`{spec: {clusterIPs: [%s], ports: [{port: 80, nodePort: %d}]}}`, address, port))
	}
	all := cases{
		"services/specs/shop/port":     deleted(service("10.0.0.1", 30080)),
		"services/endpoints/shop/port": deleted(object("v1 Endpoints", "port", "b").By(controller, `{metadata: {labels: {a: b}}}`)),
		"services/specs/shop/newer":    added(service("None", 30080)),
		"services/specs/shop/address":  deleted(service("10.0.0.2", 0)),
		"services/specs/shop/headless": deleted(service("None", 0)),
		"outside services/specs/b/web": added(service("10.0.0.2", 0)),
	}
	v := all.judge(Options{})
	v.requireSkipped(t, "services/specs/shop/port", "node port 30080 now belongs to services/newer -n shop")
	v.requireSkipped(t, "services/specs/shop/address", "cluster IP 10.0.0.2 now belongs to services/web -n b")
	v.requireSkipped(t, "services/endpoints/shop/port", "services/port, which does not come back")
	v.requireWritten(t, "services/specs/shop/headless", Revive)
	v = all.judge(Options{Prune: true})
	v.requireWritten(t, "services/specs/shop/port", Revive)
	require.Contains(t, v.notes("services/specs/shop/newer"), "frees node port 30080 only after up to nine minutes")
}

func TestHelmsRecordsGoBackTogetherOrNotAtAll(t *testing.T) {
	const first, second, web = "secrets/shop/sh.helm.release.v1.web.v1", "secrets/shop/sh.helm.release.v1.web.v2", "deployments/shop/web"
	const rollBack = "`helm rollback web 1 -n shop`"
	released := deployment.By("helm", `{metadata: {annotations: {meta.helm.sh/release-name: web, meta.helm.sh/release-namespace: shop}}}`)
	upgrade := func(record Case) cases {
		return cases{first: record, second: {Live: sealed("k", "deployed")}, web: changed(released, released.By("helm", `{spec: {replicas: 9}}`))}
	}
	superseded := Case{Past: sealed("k", "deployed"), Live: sealed("k", "superseded")}

	v := upgrade(superseded).judge(Options{})
	v.requireSkipped(t, first, rollBack)
	require.Contains(t, v.notes(web), rollBack)

	v = upgrade(superseded).judge(Options{Prune: true})
	v.requireWritten(t, first, Revert)
	v.requireWritten(t, second, Delete)
	require.Empty(t, v.notes(web))

	v = upgrade(Case{Past: sealed("retired", "deployed"), Live: superseded.Live}).judge(Options{Prune: true})
	v.requireSkipped(t, second, rollBack)

	superseded.Recreated = true
	upgrade(superseded).judge(Options{Prune: true}).requireSkipped(t, second, "installed again")

	v = cases{"outside " + first: {Past: superseded.Past}, web: deleted(released)}.judge(Options{})
	require.Contains(t, v.notes(web), "`restore --at 1 secrets/sh.helm.release.v1.web.v1 -n shop`")
}

func TestADroppedClusterReturnsAsItWas(t *testing.T) {
	all := cases{
		"namespaces/kube-system": deleted(object("v1 Namespace", "kube-system", "0")), "persistentvolumes/disk": deleted(volume),
		"deployments/shop/web": deleted(deployment).owning(), "replicasets/shop/web": deleted(replicaSet), "secrets/shop/login": {Past: sealed("k", "a")},
	}
	v := all.judge(Options{})
	for key, c := range all {
		require.Equal(t, c.Past.Value, v.requireWritten(t, key, Revive).Value)
	}
}
