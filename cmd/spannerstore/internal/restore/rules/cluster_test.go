package rules

import (
	"iter"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

const (
	person     = "kubectl"
	controller = "kube-controller-manager"
)

var (
	object = storedtest.New
	uid    = storedtest.UID
)

// cases is a Cluster, by key. Every key is selected unless it starts with "outside ".
type cases map[string]Case

func (all cases) Case(at stored.Location) Case {
	c, selected := all[at.Key()]
	if !selected {
		c = all["outside "+at.Key()]
	}
	c.Location, c.Selected = at, selected
	return c
}

func (all cases) Cases(prefix string) iter.Seq[Case] {
	return func(yield func(Case) bool) {
		for _, key := range slices.Sorted(maps.Keys(all)) {
			key = strings.TrimPrefix(key, "outside ")
			if strings.HasPrefix(key, prefix) && !yield(all.Case(stored.Locate(key))) {
				return
			}
		}
	}
}

func (all cases) Live(prefix string) iter.Seq2[stored.Location, *stored.Object] {
	return func(yield func(stored.Location, *stored.Object) bool) {
		for c := range all.Cases(prefix) {
			if c.Live != nil && !yield(c.Location, c.Live) {
				return
			}
		}
	}
}

func (all cases) Differing() iter.Seq[Case] { return all.Cases("") }

func (cases) CurrentKey(resource stored.Resource) string {
	return map[stored.Resource]string{stored.Secrets: "aesgcm:v1:new"}[resource]
}

func (all cases) Reconfigured() bool {
	_, restarted := all["outside leases/kube-system/apiserver"]
	return restarted
}

// verdicts has no entry for a key with nothing to undo.
type verdicts map[string]Verdict

func (all cases) judge(options Options) verdicts {
	options.Catalog, options.Command = stored.BuiltIn(), "restore --at 1"
	judge, found := NewJudge(all, options), verdicts{}
	for c := range all.Cases("") {
		judge.Prepare(c)
	}
	for c := range all.Cases("") {
		if verdict := judge.Decide(c); verdict.Action != None {
			found[c.Key()] = verdict
		}
	}
	return found
}

func (v verdicts) requireSkipped(t *testing.T, key, reason string) {
	t.Helper()
	require.Equal(t, Leave, v[key].Action, key)
	require.Contains(t, v[key].Reason, reason, key)
}

func (v verdicts) requireWritten(t *testing.T, key string, action Action) *stored.Object {
	t.Helper()
	require.Equal(t, action, v[key].Action, "%s: %s", key, v[key].Reason)
	return v[key].Write
}

func (v verdicts) notes(key string) string { return strings.Join(v[key].Notes, " ") }

func field(object *stored.Object, path ...string) any {
	found, _, _ := unstructured.NestedFieldNoCopy(object.Fields(), path...) // The caller compares it.
	return found
}

func unchanged(o storedtest.Object) Case { return changed(o, o) }

func changed(past, live storedtest.Object) Case {
	return Case{Past: past.Stored(), Live: live.Stored()}
}

func deleted(past storedtest.Object) Case { return deletedAs(past, past) }

func deletedAs(past, last storedtest.Object) Case {
	return Case{Past: past.Stored(), Last: last.Stored()}
}

func added(live storedtest.Object) Case { return Case{Live: live.Stored()} }

func (c Case) owning() Case {
	c.Owner = true
	return c
}

func (c Case) forced() Case {
	c.Forced = true
	return c
}

func sealed(key, contents string) *stored.Object {
	return stored.NewObject([]byte("k8s:enc:aesgcm:v1:" + key + ":" + contents))
}
