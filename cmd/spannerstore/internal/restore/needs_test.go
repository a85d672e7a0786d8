package restore

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

const (
	deploymentKey = "deployments/shop/web"
	replicaSetKey = "replicasets/shop/web"
	podKey        = "pods/shop/web"
	settingsKey   = "configmaps/shop/settings"
)

func TestAStepRunsOnlyIfThoseThatItNeedsTookEffect(t *testing.T) {
	service := func(digit string) string {
		return string(storedtest.New("v1 Service", "web", digit).Set(`{spec: {clusterIPs: [10.0.0.1]}}`).Value())
	}
	volume := func(digit string) string { return string(storedtest.New("v1 PersistentVolume", "disk", digit).Value()) }
	claim := string(storedtest.New("v1 PersistentVolumeClaim", "data", "2").Set(`{spec: {volumeName: disk}}`).Value())
	owned, free := object("8", ownedBy("Deployment", "1")), object("8")
	replicaSet, pod := object("2", ownedBy("Deployment", "1")), object("3", ownedBy("ReplicaSet", "2"))
	const firstRecord, secondRecord = "secrets/shop/sh.helm.release.v1.web.v1", "secrets/shop/sh.helm.release.v1.web.v2"

	// In each, what happens after the plan leaves no step that may run.
	for name, story := range map[string]struct{ then, since, afterThePlan keyValues }{
		"an orphan's owner is made again": {
			keyValues{deploymentKey: object("1"), settingsKey: owned}, keyValues{deploymentKey: "", settingsKey: free}, keyValues{deploymentKey: object("a")},
		},
		"an owner that needed no step is made again": {
			keyValues{deploymentKey: object("1"), settingsKey: owned}, keyValues{settingsKey: free}, keyValues{deploymentKey: object("a")},
		},
		"an owner that needed no step is deleted": {
			keyValues{deploymentKey: object("1"), settingsKey: owned}, keyValues{settingsKey: free}, keyValues{deploymentKey: ""},
		},
		"the owner of an owner is made again": {
			keyValues{deploymentKey: object("1"), replicaSetKey: replicaSet, podKey: pod},
			keyValues{deploymentKey: "", replicaSetKey: "", podKey: ""}, keyValues{deploymentKey: object("a")},
		},
		"an object stays with its newer owner": {
			keyValues{settingsKey: free}, keyValues{deploymentKey: object("1"), settingsKey: owned}, keyValues{settingsKey: object("8", ownedBy("Deployment", "1"), renamed)},
		},
		"a newer owner stays": {
			keyValues{"a/first": "any"}, keyValues{deploymentKey: object("1"), replicaSetKey: replicaSet, podKey: pod}, keyValues{deploymentKey: object("1", renamed)},
		},
		"an object of a newer definition stays": {
			keyValues{"a/first": "any"}, keyValues{definition: object("6"), "example.com/widgets/shop/one": object("5")},
			keyValues{"example.com/widgets/shop/one": object("5", renamed)},
		},
		"an object of a newer namespace stays": {
			keyValues{"a/first": "any"}, keyValues{namespaceKey: object("0"), settingsKey: free}, keyValues{settingsKey: object("8", renamed)},
		},
		"a newer namespace gets another object": {
			keyValues{"a/first": "any"}, keyValues{namespaceKey: object("0"), settingsKey: free}, keyValues{deploymentKey: object("1")},
		},
		"a newer Service keeps the address": {
			keyValues{"services/specs/shop/old": service("1")}, keyValues{"services/specs/shop/old": "", "services/specs/shop/new": service("2")},
			keyValues{"services/specs/shop/new": service("3")},
		},
		"a claim's volume is made again": {
			keyValues{"persistentvolumes/disk": volume("1"), "persistentvolumeclaims/shop/data": claim},
			keyValues{"persistentvolumes/disk": "", "persistentvolumeclaims/shop/data": ""}, keyValues{"persistentvolumes/disk": volume("a")},
		},
		"Helm's earlier record stays superseded": {
			keyValues{firstRecord: object("1")}, keyValues{firstRecord: object("1", renamed), secondRecord: object("2")}, keyValues{firstRecord: object("1", renamed, finished)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, c cluster) {
				before := c.write(story.then)
				c.write(story.since)
				plan := c.plan(everything(before).pruning())
				c.write(story.afterThePlan)
				untouched := c.contents()
				_, overtaken := c.apply(plan)
				require.Equal(t, untouched, c.contents())
				require.ElementsMatch(t, slices.Collect(maps.Keys(story.since)), overtaken)
			})
		})
		t.Run(name+", or not", func(t *testing.T) {
			simulate(t, func(t *testing.T, c cluster) {
				before := c.write(story.then)
				c.write(story.since)
				outcome := c.restore(everything(before).pruning())
				require.Equal(t, len(story.since), outcome.Revived+outcome.Reverted+outcome.Deleted)
			})
		})
	}
}

func TestPruningSparesTheOwnersOfOlderObjects(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{settingsKey: object("8")})
		c.write(keyValues{deploymentKey: object("1"), replicaSetKey: object("2", ownedBy("Deployment", "1")), settingsKey: object("8", ownedBy("ReplicaSet", "2"))})
		for _, owner := range []string{deploymentKey, replicaSetKey} {
			require.Contains(t, c.reasons(c.plan(under(owner, before).pruning()))[owner], "owns configmaps/settings -n shop, which stays")
		}
		require.Equal(t, Outcome{Reverted: 1, Deleted: 2}, c.restore(everything(before).pruning()))
		require.Equal(t, keyValues{settingsKey: object("8")}, c.contents())
	})
}
