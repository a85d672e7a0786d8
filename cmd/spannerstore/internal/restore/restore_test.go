package restore

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

const (
	prefix     = "/registry/"
	definition = "apiextensions.k8s.io/customresourcedefinitions/widgets.example.com"
	ciphertext = "k8s:enc:aesgcm:v1:key:\x00\xff"
)

// keyValues has values by key, less the prefix. An empty value stands for a deletion.
type keyValues map[string]string

type cluster struct {
	*fakespanner.Spanner
	t     *testing.T
	store enginetest.Process
	// delay is how long a mistake goes unnoticed.
	delay time.Duration
}

// simulate runs a test once within version retention, and once beyond it.
func simulate(t *testing.T, test func(t *testing.T, c cluster)) {
	testkit.QuietLogs(t)
	for name, delay := range map[string]time.Duration{"versions": time.Second, "stream": 2 * time.Hour} {
		t.Run(name, func(t *testing.T) {
			testkit.InVirtualTime(t, func(t *testing.T) {
				spanner := fakespanner.New(fakespanner.Config{Seed: 3, Tick: 5 * time.Millisecond, ReadLatency: time.Millisecond, CommitLatency: 3 * time.Millisecond, Partitions: 4})
				store := enginetest.Tuned(t, enginetest.FakeDatabase, tuning.Tuning{Client: spanner.Connect("operator"), KV: kv.Options{Transactions: kv.ProductionTransactions, Seed: 3}})
				require.NoError(t, maintain.PrepareToWrite(t.Context(), store.Store))
				test(t, cluster{spanner, t, store, delay})
			})
		})
	}
}

// write returns a revision that includes the changes and no later one.
func (c cluster) write(changes keyValues) revision.Revision {
	var writes []table.Write
	for _, key := range slices.Sorted(maps.Keys(changes)) {
		writes = append(writes, table.Write{Key: prefix + key, Expect: table.AnyRevision, Delete: changes[key] == "", Value: []byte(changes[key])})
	}
	_, err := c.store.WriteAll(c.t.Context(), writes)
	require.NoError(c.t, err)
	heads, err := c.store.Heads(c.t.Context())
	require.NoError(c.t, err)
	return heads.Revision
}

func (c cluster) delete(keys ...string) {
	deletions := keyValues{}
	for _, key := range keys {
		deletions[key] = ""
	}
	c.write(deletions)
}

// contents replays the fake's own log.
func (c cluster) contents() keyValues {
	found := keyValues{}
	for _, change := range c.Log() {
		if key := change.Key[len(prefix):]; change.Kind == table.Deleted {
			delete(found, key)
		} else {
			found[key] = string(change.Value)
		}
	}
	return found
}

func everything(at revision.Revision) Request { return under("", at) }

func under(start string, at revision.Revision) Request {
	keys := table.Prefix(prefix + start)
	return Request{Prefix: prefix, Catalog: stored.BuiltIn(), At: at, Keys: []table.Range{keys}, Selects: keys.Contains, Named: start != ""}
}

func (r Request) pruning() Request {
	r.Prune = true
	return r
}

func (c cluster) plan(request Request) *Plan {
	time.Sleep(c.delay)
	// An idle server does this. Without it, the next writer would make clients list again.
	_, err := c.store.Write(c.t.Context(), table.Write{Key: table.PulseKey, Expect: table.AnyRevision})
	require.NoError(c.t, err)
	request.LookAgain = c.lookAgain
	plan, err := NewPlan(c.t.Context(), c.store.Inspect(prefix), request)
	require.NoError(c.t, err)
	c.t.Cleanup(plan.Close)
	return plan
}

func (c cluster) lookAgain(context.Context) (*engine.Inspection, error) {
	return c.store.Inspect(prefix), nil
}

func (c cluster) batch() *engine.Batch {
	_, batch, err := c.store.Inspect(prefix).BeginRestore(c.t.Context())
	require.NoError(c.t, err)
	return batch
}

func (c cluster) apply(plan *Plan) (outcome Outcome, skipped []string) {
	outcome, err := plan.Apply(c.t.Context(), c.batch(), func(step Step) error {
		skipped = append(skipped, step.Key[len(prefix):])
		return nil
	})
	require.NoError(c.t, err)
	return outcome, skipped
}

func (c cluster) restore(request Request) Outcome {
	outcome, skipped := c.apply(c.plan(request))
	require.Empty(c.t, skipped)
	return outcome
}

// uid makes a UID of a hexadecimal digit.
func uid(digit string) types.UID {
	return types.UID(strings.ReplaceAll("xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx", "x", digit))
}

func ownedBy(kind, digit string) func(*corev1.Pod) {
	return func(object *corev1.Pod) {
		object.OwnerReferences = append(object.OwnerReferences, metav1.OwnerReference{APIVersion: "apps/v1", Kind: kind, Name: "web", UID: uid(digit)})
	}
}

func renamed(pod *corev1.Pod) { pod.Labels = map[string]string{"name": "other"} }

func finished(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded }

func terminating(object *corev1.Pod) { object.DeletionTimestamp = new(metav1.Now()) }

// object stands for any kind, as a restore reads little but metadata.
func object(digit string, options ...func(*corev1.Pod)) string {
	pod := &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{UID: uid(digit)}}
	for _, option := range options {
		option(pod)
	}
	encoded, _ := json.Marshal(pod) // A pod always marshals.
	return string(encoded)
}

func (c cluster) metadata(key string) metav1.ObjectMeta {
	var found metav1.PartialObjectMetadata
	require.NoError(c.t, json.Unmarshal([]byte(c.contents()[key]), &found), key)
	return found.ObjectMeta
}

func shop() keyValues {
	return keyValues{
		"namespaces/shop":              object("0"),
		"deployments/shop/web":         object("1"),
		"replicasets/shop/web":         object("2", ownedBy("Deployment", "1")),
		"pods/shop/web":                object("3", ownedBy("ReplicaSet", "2")),
		"serviceaccounts/shop/default": object("4"),
		"example.com/widgets/shop/one": object("5"),
		definition:                     object("6"),
		"secrets/shop/login":           ciphertext,
	}
}

// bystander shows that the apiservers still have the key.
var bystander = keyValues{"secrets/other/bystander": ciphertext}

func (c cluster) loseShop() (before revision.Revision) {
	c.write(bystander)
	before = c.write(shop())
	c.delete(slices.Collect(maps.Keys(shop()))...)
	return before
}

// requireWholeShop checks that the owners, and only they, have new UIDs that their dependents know.
func (c cluster) requireWholeShop() {
	c.t.Helper()
	deployment, replicaSet := c.metadata("deployments/shop/web").UID, c.metadata("replicasets/shop/web").UID
	require.NotContains(c.t, []types.UID{uid("1"), uid("2"), replicaSet}, deployment)
	require.NotContains(c.t, []types.UID{uid("1"), uid("2")}, replicaSet)
	want, renewing := shop(), strings.NewReplacer(string(uid("1")), string(deployment), string(uid("2")), string(replicaSet))
	for key, value := range want {
		want[key] = renewing.Replace(value)
	}
	maps.Copy(want, bystander)
	require.Equal(c.t, want, c.contents())
}

func TestRewindingGivesAnyEarlierStateAndCanBeUndone(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		random := rand.New(rand.NewPCG(1, 2))
		states := map[revision.Revision]keyValues{}
		for round := range 6 {
			changes := keyValues{}
			for range 700 {
				changes[fmt.Sprintf("values/n%d/%d", random.IntN(3), random.IntN(300))] = testkit.Pick(random, "", "a", "b", "c")
			}
			at := c.write(changes)
			states[at] = c.contents()
			c.Split(round)
		}
		for _, at := range slices.Sorted(maps.Keys(states))[:3] {
			undo, before := c.write(nil), c.contents()
			c.restore(everything(at))
			kept := maps.Clone(before)
			maps.Copy(kept, states[at])
			require.Equal(t, kept, c.contents(), "only pruning deletes")

			require.Positive(t, c.restore(everything(at).pruning()).Deleted)
			require.Equal(t, states[at], c.contents())
			c.restore(everything(undo).pruning())
			require.Equal(t, before, c.contents())
		}
		heads, err := c.store.Heads(t.Context())
		require.NoError(t, err)
		require.Zero(t, heads.Floor, "nobody has to list again")
	})
}

func TestOwnersComeBackFirstAndUnderNewUIDs(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before, written := c.loseShop(), len(c.Log())
		require.Equal(t, Outcome{Revived: 8}, c.restore(everything(before)))
		c.requireWholeShop()

		at := map[string]revision.Timestamp{}
		for _, change := range c.Log()[written:] {
			at[change.Key[len(prefix):]] = change.Revision.Timestamp()
		}
		order := []string{definition, "serviceaccounts/shop/default", "deployments/shop/web", "replicasets/shop/web", "pods/shop/web", "secrets/shop/login", "namespaces/shop"}
		for i := range order[1:] {
			require.Less(t, at[order[i]], at[order[i+1]], order[i])
		}
		require.GreaterOrEqual(t, at["replicasets/shop/web"].Sub(at[definition]), settleDelay)
		require.GreaterOrEqual(t, at["namespaces/shop"].Sub(at["pods/shop/web"]), settleDelay)
		require.Empty(t, c.plan(everything(before)).Counts)
	})
}

func TestKeepUIDsWritesTheOldBytes(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		request := everything(c.loseShop())
		request.KeepUIDs = true
		c.restore(request)
		require.Subset(t, c.contents(), shop())
	})
}

func TestAnInterruptedRestoreCanBeRunAgain(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		stoppedAfter := map[int]bool{}
		for patience := time.Millisecond; patience < 50*time.Millisecond; patience += 2 * time.Millisecond {
			before := c.loseShop()
			c.write(keyValues{definition: shop()[definition]})
			plan, batch := c.plan(everything(before)), c.batch()
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			_, _ = plan.Apply(ctx, batch, nil) // The last rounds may finish.
			cancel()
			time.Sleep(time.Second)
			stoppedAfter[len(c.contents())] = true
			c.restore(everything(before))
			c.requireWholeShop()
		}
		require.GreaterOrEqual(t, len(stoppedAfter), 4)
	})
}

func TestAnObjectThatChangesAfterThePlanIsSkipped(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"a/revived": "old", "a/reverted": "old", "a/gone": "old", "a/agreed": "old", "a/quiet": "old"})
		c.write(keyValues{"a/revived": "", "a/reverted": "new", "a/gone": "new", "a/agreed": "new", "a/quiet": "new", "a/pruned": "new"})
		plan := c.plan(everything(before).pruning())
		c.write(keyValues{"a/revived": "newer", "a/reverted": "newer", "a/gone": "", "a/agreed": "old", "a/pruned": "newer"})
		outcome, skipped := c.apply(plan)
		require.Equal(t, Outcome{Reverted: 2, Skipped: 4, Overtaken: 4}, outcome)
		require.ElementsMatch(t, []string{"a/revived", "a/reverted", "a/gone", "a/pruned"}, skipped)
		require.Equal(t, keyValues{"a/revived": "newer", "a/reverted": "newer", "a/agreed": "old", "a/quiet": "old", "a/pruned": "newer"}, c.contents())
	})
}

func TestAnOwnerAloneGetsANewUIDAndItsNamespace(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"namespaces/shop": object("0"), "namespaces/other": object("a"), "deployments/shop/web": object("1")})
		c.write(keyValues{"replicasets/shop/newer": object("2", ownedBy("Deployment", "1"))})
		c.delete("namespaces/shop", "namespaces/other", "deployments/shop/web", "replicasets/shop/newer")
		require.Equal(t, Outcome{Revived: 2}, c.restore(under("deployments/", before)))
		require.NotEqual(t, uid("1"), c.metadata("deployments/shop/web").UID)
		require.Equal(t, uid("0"), c.metadata("namespaces/shop").UID)
	})
}

func TestLiveStateStaysUnlessItIsNamed(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const event = "events/shop/started"
		_, err := c.store.Write(t.Context(), table.Write{Key: prefix + event, Value: []byte(object("1")), TTL: time.Hour})
		require.NoError(t, err)
		before := c.write(keyValues{"leases/kube-system/leader": object("2"), "ranges/servicenodeports": "old", "ipaddresses/10.0.0.1": "old"})
		c.write(keyValues{"leases/kube-system/leader": object("2", renamed), "ranges/servicenodeports": "new", "ipaddresses/10.0.0.1": "", "masterleases/10.1.0.1": "new", event: ""})
		require.Empty(t, c.plan(everything(before).pruning()).Counts)
		require.Equal(t, Outcome{Reverted: 1}, c.restore(under("leases/", before)))

		c.restore(under("events/", before))
		row, err := c.store.Get(t.Context(), prefix+event)
		require.NoError(t, err)
		require.Equal(t, time.Hour, row.TTL)
	})
}

func TestPruningTakesANamespaceBeforeItsObjects(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"namespaces/default": object("a")})
		c.write(shop())
		var keys []string
		require.NoError(t, c.plan(everything(before).pruning()).Each(func(step Write) error {
			keys = append(keys, step.Key[len(prefix):])
			return nil
		}))
		require.Equal(t, []string{
			"namespaces/shop", "deployments/shop/web", "example.com/widgets/shop/one", "secrets/shop/login", "serviceaccounts/shop/default",
			"replicasets/shop/web", "pods/shop/web", definition,
		}, keys)
	})
}

func TestPruningLargeObjectsKeepsCommitsSmall(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"a/first": "small"})
		for n := range 12 {
			c.write(keyValues{fmt.Sprint("a/", n): strings.Repeat("\x00", 1<<20)})
		}
		require.Equal(t, Outcome{Deleted: 12}, c.restore(everything(before).pruning()))
		require.Less(t, c.Stats().LargestCommit, 8<<20)
	})
}

// shortStream is a change stream that is kept for less time than the versions.
type shortStream struct {
	table.Client
	from revision.Timestamp
}

func (s shortStream) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	if query.Start < s.from {
		return table.ErrPartitionGone
	}
	return s.Client.Changes(ctx, query, visit)
}

func TestVersionsAreEnoughWhereTheStreamHasForgotten(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		spanner := fakespanner.New(fakespanner.Config{Retention: 7 * 24 * time.Hour})
		store := enginetest.On(t, shortStream{spanner.Connect("operator"), spanner.Now().Add(24 * time.Hour)})
		require.NoError(t, maintain.PrepareToWrite(t.Context(), store.Store))
		c := cluster{spanner, t, store, 48 * time.Hour}
		c.restore(everything(c.loseShop()))
		c.requireWholeShop()
	})
}
