package restore

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

func (r Request) until(until revision.Revision, managers ...string) Request {
	r.Choice = &Choice{Until: until, Managers: managers}
	return r
}

// settings are the fields of some Deployments that people set, such as "web label a". They are the oracle's whole state.
type settings map[string]string

var settingNames = []string{"label a", "label b", "image", "env A", "env B", "env C"}

// patch sets all of one Deployment's fields.
func (s settings) patch(name string) string {
	var labels, env []string
	for _, setting := range settingNames {
		value, isSet := s[name+" "+setting]
		if label, isLabel := strings.CutPrefix(setting, "label "); isLabel {
			labels = append(labels, label+": "+map[bool]string{true: value, false: "null"}[isSet])
		}
		if variable, isVariable := strings.CutPrefix(setting, "env "); isVariable && isSet {
			env = append(env, fmt.Sprintf("{name: %s, value: %s}", variable, value))
		}
	}
	return fmt.Sprintf(`{metadata: {labels: {%s}}, spec: {template: {spec: {containers: [{name: main, image: %s, env: [%s]}]}}}}`,
		strings.Join(labels, ", "), s[name+" image"], strings.Join(env, ", "))
}

func (c cluster) settings(namespace string) settings {
	found := settings{}
	for key, value := range c.contents() {
		if name, inNamespace := strings.CutPrefix(key, "deployments/"+namespace+"/"); inNamespace {
			var deployment appsv1.Deployment
			_, _, err := scheme.Codecs.UniversalDeserializer().Decode([]byte(value), nil, &deployment)
			require.NoError(c.t, err)
			for label, value := range deployment.Labels {
				found[name+" label "+label] = value
			}
			found[name+" image"] = deployment.Spec.Template.Spec.Containers[0].Image
			for _, variable := range deployment.Spec.Template.Spec.Containers[0].Env {
				found[name+" env "+variable.Name] = variable.Value
			}
		}
	}
	return found
}

func TestUndoingOneActionOfSeveralLeavesTheOthersFieldsAlone(t *testing.T) {
	const actions = 5
	names := []string{"api", "web"}
	simulate(t, func(t *testing.T, c cluster) {
		reverted, left := 0, 0
		for seed := range uint64(25) {
			random, namespace := rand.New(rand.NewPCG(seed, 26)), fmt.Sprint("shop", seed)
			deployments := map[string]storedtest.Object{}
			states, revisions := []settings{{"api image": "first", "web image": "first", "web env B": "first"}}, []revision.Revision{}
			act := func(manager string) {
				time.Sleep(time.Minute)
				for _, name := range names {
					if _, exists := deployments[name]; !exists {
						deployments[name] = storedtest.New("apps/v1 Deployment", name, "1")
					}
					deployments[name] = deployments[name].By(manager, states[len(states)-1].patch(name))
					c.write(keyValues{"deployments/" + namespace + "/" + name: string(deployments[name].Value())})
				}
				revisions = append(revisions, c.write(nil))
			}
			act("installer")
			removes := map[int]bool{}
			for action := 1; action <= actions; action++ {
				next := maps.Clone(states[action-1])
				removes[action] = random.IntN(4) == 0
				for range 1 + random.IntN(4) {
					setting := names[random.IntN(len(names))] + " " + settingNames[random.IntN(len(settingNames))]
					if next[setting] = fmt.Sprint("action", action); removes[action] {
						next[setting] = states[action-1][setting]
					}
					if removes[action] && !strings.HasSuffix(setting, "image") {
						delete(next, setting)
					}
				}
				states = append(states, next)
				act(fmt.Sprint("tool", action))
			}

			undone := 1 + random.IntN(actions)
			want, overtaken := maps.Clone(states[actions]), 0
			for _, name := range names {
				for _, setting := range settingNames {
					setting = name + " " + setting
					changes := func(action int) bool { return states[action][setting] != states[action-1][setting] }
					later := false
					for action := undone + 1; action <= actions; action++ {
						later = later || changes(action)
					}
					switch old, existed := states[undone-1][setting]; {
					case !changes(undone):
					case later && want[setting] != old:
						overtaken++
					case later:
					case existed:
						want[setting] = old
					default:
						delete(want, setting)
					}
				}
			}
			request := under("deployments/"+namespace+"/", revisions[undone-1]).until(revisions[undone])
			if !removes[undone] && random.IntN(2) == 0 {
				request = under("deployments/"+namespace+"/", revisions[0]).until(revisions[actions], fmt.Sprint("tool", undone))
			}
			plan, named := c.plan(request), 0
			require.NoError(t, plan.Each(func(write Write) error {
				for _, mark := range []string{".labels.", ".image", ".env["} {
					named += strings.Count(write.Reason+strings.Join(write.Notes, ""), mark)
				}
				return nil
			}))
			outcome, _ := c.apply(plan)
			require.Equal(t, want, c.settings(namespace), "seed %d, action %d of %v", seed, undone, states)
			require.Equal(t, overtaken, named, "seed %d", seed)
			require.Zero(t, c.plan(request).Writes(), "seed %d: a second run", seed)
			reverted, left = reverted+outcome.Reverted, left+overtaken
		}
		require.Greater(t, min(reverted, left), 5)
	})
}

var settingsMap = storedtest.New("v1 ConfigMap", "settings", "1").By("installer", `{data: {colour: blue, size: small}}`)

func (c cluster) put(key string, object storedtest.Object) revision.Revision {
	defer time.Sleep(3 * time.Second)
	return c.write(keyValues{key: string(object.Value())})
}

func (c cluster) steps(request Request) (steps []string) {
	require.NoError(c.t, c.plan(request).Each(func(write Write) error {
		steps = append(steps, strings.Join(slices.Concat([]string{string(write.Action), write.Key[len(prefix):], write.Reason}, write.Notes), " "))
		return nil
	}))
	return steps
}

func TestAnUndoLeavesWhatOthersDidToWholeObjects(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		bad := settingsMap.By("bad", `{data: {colour: red}}`)
		c.write(keyValues{"namespaces/other": object("a"), "secrets/shop/edited": ciphertext, "secrets/shop/twice": ciphertext})
		for _, key := range []string{"shop/deleted-since", "shop/made-again", "other/in-a-deleted-namespace", "shop/replaced"} {
			c.put("configmaps/"+key, settingsMap)
		}
		before := c.write(nil)
		c.put("configmaps/shop/deleted-since", bad)
		c.put("configmaps/shop/created", bad)
		c.put("configmaps/shop/created-and-used", bad)
		c.delete("configmaps/shop/made-again", "configmaps/other/in-a-deleted-namespace", "configmaps/shop/replaced")
		c.put("configmaps/shop/replaced", storedtest.New("v1 ConfigMap", "settings", "2").By("bad", `{data: {colour: red}}`))
		until := c.write(keyValues{"secrets/shop/edited": ciphertext + "bad", "secrets/shop/twice": ciphertext + "bad"})
		c.put("configmaps/shop/created-and-used", bad.By("alice", `{data: {size: large}}`))
		c.put("configmaps/shop/made-again", storedtest.New("v1 ConfigMap", "settings", "3").By("alice", `{data: {colour: green}}`))
		c.put("configmaps/shop/newer", settingsMap)
		c.delete("configmaps/shop/deleted-since", "namespaces/other")
		c.write(keyValues{"secrets/shop/twice": ciphertext + "fixed"})

		request := everything(before).until(until).pruning()
		request.Command = "restore"
		skipped := []string{
			"skip configmaps/other/in-a-deleted-namespace It needs namespaces/other, which is deleted or being deleted. Bring that back first, with `restore namespaces/other`.",
			"skip configmaps/shop/created-and-used alice has changed it since.",
			"skip configmaps/shop/deleted-since Someone has deleted it since.",
			"skip configmaps/shop/made-again It was deleted and made again, so it is another object, which others may rely on.",
			"skip secrets/shop/twice Someone has changed it since.",
		}
		require.Equal(t, append([]string{"revert configmaps/shop/replaced ", "revert secrets/shop/edited ", "delete configmaps/shop/created "}, skipped...), c.steps(request))
		c.restore(request)
		require.Equal(t, ciphertext, c.contents()["secrets/shop/edited"])
		require.Equal(t, skipped, c.steps(request))
	})
}

func TestUndoingADeletionBringsBackWhatWentWithIt(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const owner, owned, made = "deployments/shop/web", "configmaps/shop/owned", "replicasets/shop/web"
		deployment := storedtest.New("apps/v1 Deployment", "web", "2").By("installer", `{spec: {replicas: 1}}`)
		c.put(owner, deployment)
		c.put(made, storedtest.New("apps/v1 ReplicaSet", "web", "3").OwnedBy("kube-controller-manager", deployment))
		c.put(owned, settingsMap.OwnedBy("operator", deployment))
		before := c.put("configmaps/shop/unrelated", settingsMap)
		c.delete("configmaps/shop/unrelated")
		until := c.write(keyValues{owner: ""})
		time.Sleep(time.Minute)
		c.delete(owned, made)

		request := under(owner, before).until(until)
		require.Equal(t, []string{"revive " + owner + " ", "revive " + owned + " "}, c.steps(request))
		c.restore(request)
		revived := c.plan(request)
		require.Empty(t, revived.Counts)

		// A second run must not take back what has been done to them since the first.
		live := storedtest.New("apps/v1 Deployment", "web", "2").Set(fmt.Sprintf(`{metadata: {uid: %s}}`, c.object(owner).Meta().UID))
		require.Equal(t, c.object(owner).Meta().UID, c.object(owned).Meta().OwnerReferences[0].UID)
		c.put(owner, live.By("alice", `{spec: {replicas: 5}}`))
		require.Empty(t, c.plan(request).Counts)
	})
}

func (c cluster) object(key string) *stored.Object {
	return stored.NewObject([]byte(c.contents()[key]))
}

func TestAnOperatorsWritesAreLeftUnlessItIsNamed(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "configmaps/shop/owned"
		widget := storedtest.New("example.com/v1 Widget", "one", "2")
		owned := storedtest.New("v1 ConfigMap", "owned", "1").OwnedBy("operator", widget).By("operator", `{data: {colour: blue}}`)
		before := c.put(key, owned)
		c.put("configmaps/shop/newer", owned)
		owned = owned.By("operator", `{data: {colour: red}}`)
		c.put(key, owned)
		until := c.put(key, owned.By("k9s", `{data: {size: large}}`))

		for _, request := range []Request{everything(before), everything(before).until(until)} {
			require.NoError(t, c.plan(request).Each(func(write Write) error {
				require.Equal(t, rules.Revert, write.Action, write.Key)
				require.Equal(t, map[string]string{"colour": "red"}, stored.NewObject(write.After).Strings("data"))
				return nil
			}))
		}
		require.Equal(t, Outcome{Reverted: 1, Deleted: 1}, c.restore(everything(before).until(until, "operator").pruning()))
		require.Equal(t, map[string]string{"colour": "blue", "size": "large"}, c.object(key).Strings("data"))
	})
}

func TestAChangeThatWasMadeWithSQLCanBeUndoneAlone(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "configmaps/shop/settings"
		before := c.put(key, settingsMap)
		edited := settingsMap.Set(`{data: {colour: red}}`)
		c.WriteExternally(table.Mutation{Key: prefix + key, Value: edited.Value()})
		until := c.write(keyValues{"other/key": "value"})
		c.put(key, edited.By("alice", `{data: {size: large}}`))
		request := under(key, before).until(until)
		if c.delay > time.Hour {
			require.Contains(t, c.steps(request)[0], "only within version retention")
			return
		}
		c.restore(request)
		require.Equal(t, map[string]string{"colour": "blue", "size": "large"}, c.object(key).Strings("data"))
	})
}

func TestANewNamespaceStaysIfSomebodyElseHasUsedIt(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.put("configmaps/other/settings", settingsMap)
		for _, name := range []string{"unused", "used"} {
			c.put("namespaces/"+name, storedtest.New("v1 Namespace", name, "2").By("kubectl-create", `{metadata: {labels: {a: b}}}`))
			c.put("serviceaccounts/"+name+"/default", storedtest.New("v1 ServiceAccount", "default", "3"))
		}
		until := c.write(nil)
		c.put("configmaps/used/settings", settingsMap)
		require.Equal(t, []string{
			"delete namespaces/unused ", "delete serviceaccounts/unused/default ",
			"skip namespaces/used It is newer, but contains objects that stay, such as configmaps/settings -n used. If they can go, delete it with kubectl.",
		}, c.steps(under("namespaces/", before).until(until).pruning()))
	})
}

func TestPruningAnOwnerLosesNothingThatStays(t *testing.T) {
	const set, pod, notes, claim = "statefulsets/shop/db", "pods/shop/db-0", "configmaps/shop/notes", "persistentvolumeclaims/shop/data"
	owner := storedtest.New("apps/v1 StatefulSet", "db", "2").By("bad", `{spec: {replicas: 1}}`)
	made := storedtest.New("v1 Pod", "db-0", "3").OwnedBy("kube-controller-manager", owner)
	older := storedtest.New("v1 PersistentVolumeClaim", "data", "4").By("installer", `{spec: {storageClassName: fast}}`)
	for name, story := range map[string]struct {
		key    string
		object storedtest.Object
	}{
		"a person's object that it owns":        {notes, settingsMap.OwnedBy("kubectl-patch", owner)},
		"a person's object that its Pod owns":   {notes, settingsMap.OwnedBy("kubectl-patch", made)},
		"an older claim that it has taken over": {claim, older.OwnedBy("kube-controller-manager", owner)},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, c cluster) {
				before := c.put(claim, older)
				until := c.put(set, owner)
				c.put(pod, made)
				requests := []Request{under(set, before).until(until).pruning(), under(set, before).pruning()}
				for _, request := range requests {
					require.Equal(t, []string{"delete " + set + " "}, c.steps(request))
				}
				c.put(story.key, story.object)
				for _, request := range requests {
					steps := c.steps(request)
					require.Len(t, steps, 1)
					require.Contains(t, steps[0], "skip "+set+" It is newer, but owns "+stored.Locate(story.key).Arguments()+", which stays")
				}
			})
		})
	}
}

func TestAWorkloadThatWasReplacedWithAnotherSelectorMustBeDeletedFirst(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "deployments/shop/web"
		before := c.put(key, storedtest.New("apps/v1 Deployment", "web", "1").By("installer", `{spec: {selector: {matchLabels: {app: old}}}}`))
		c.delete(key)
		until := c.put(key, storedtest.New("apps/v1 Deployment", "web", "2").By("kubectl-replace", `{spec: {selector: {matchLabels: {app: new}}}}`))
		request := under(key, before).until(until)
		request.Force = true
		require.Contains(t, c.reasons(c.plan(request))[key], "another selector")
		c.delete(key)
		require.Equal(t, Outcome{Revived: 1}, c.restore(request))
		require.Equal(t, "old", c.object(key).Text("spec", "selector", "matchLabels", "app"))
	})
}

func TestNewerObjectsThatOwnEachOtherArePrunedTogether(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.put("configmaps/shop/older", settingsMap)
		one, two := storedtest.New("v1 ConfigMap", "one", "2"), storedtest.New("v1 ConfigMap", "two", "3")
		c.put("configmaps/shop/one", one.OwnedBy("kubectl-create", two))
		until := c.put("configmaps/shop/two", two.OwnedBy("kubectl-create", one))
		for _, request := range []Request{everything(before), everything(before).until(until)} {
			require.Equal(t, map[rules.Action]int{rules.Delete: 2}, c.plan(request.pruning()).Counts)
		}
	})
}

func TestPruningSparesTheOwnerOfANamespace(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "clusterroles/team"
		owner := storedtest.New("rbac.authorization.k8s.io/v1 ClusterRole", "team", "2").By("bad", `{metadata: {labels: {a: b}}}`)
		before, until := c.put("configmaps/shop/older", settingsMap), c.put(key, owner)
		c.put("namespaces/team", storedtest.New("v1 Namespace", "team", "3").OwnedBy("operator", owner))
		for _, request := range []Request{under(key, before), under(key, before).until(until)} {
			require.Contains(t, c.reasons(c.plan(request.pruning()))[key], "owns namespaces/team, which stays")
		}
	})
}
