package stored

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

func widget(t *testing.T, spec string) *Object {
	value, err := yaml.YAMLToJSON([]byte(`{apiVersion: example.com/v1, kind: Widget, spec: ` + spec + `}`))
	require.NoError(t, err)
	return NewObject(value)
}

func TestDifferencesAreAsSmallAsIsSafe(t *testing.T) {
	for want, specs := range map[string][2]string{
		"spec.containers[name=b].image":          {`{containers: [{name: a}, {name: b, image: x}]}`, `{containers: [{name: a}, {name: b, image: y}]}`},
		"spec.env[name=b] spec.env[name=a]":      {`{env: [{name: a}]}`, `{env: [{name: b}]}`},
		"spec.labels.a spec.labels.b":            {`{}`, `{labels: {a: x, b: x}}`},
		"spec.probe":                             {`{}`, `{probe: {path: /, seconds: 1}}`},
		"spec.args":                              {`{args: [a, b]}`, `{args: [a, c]}`},
		"spec.reordered":                         {`{reordered: [{name: a}, {name: b}]}`, `{reordered: [{name: b}, {name: a}]}`},
		"spec.mounts[mountPath=/second].subPath": {`{mounts: [{name: a, mountPath: /}, {name: a, mountPath: /second}]}`, `{mounts: [{name: a, mountPath: /}, {name: a, mountPath: /second, subPath: x}]}`},
	} {
		var paths []string
		for _, d := range Differences(widget(t, specs[0]), widget(t, specs[1])) {
			paths = append(paths, d.Path.String())
		}
		require.Equal(t, want, strings.Join(paths, " "))
	}
}

// randomField has no empty map or list, as an apiserver drops those.
func randomField(random *rand.Rand, depth int) any {
	switch kind := random.IntN(4); {
	case depth == 0 || kind == 0:
		return random.IntN(3)
	case kind == 1:
		var items []any
		for _, name := range random.Perm(4)[:1+random.IntN(3)] {
			items = append(items, Map{"name": fmt.Sprint(name), "value": randomField(random, depth-1)})
		}
		return items
	default:
		fields := Map{}
		for _, i := range random.Perm(3)[:1+random.IntN(3)] {
			fields[[]string{"labels", "a", "b"}[i]] = randomField(random, depth-1)
		}
		return fields
	}
}

func TestRevertingEveryDifferenceGivesTheEarlierObject(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		var objects [2]*Object
		for i := range objects {
			value, err := json.Marshal(Map{"apiVersion": "example.com/v1", "kind": "Widget", "spec": randomField(random, 3)})
			require.NoError(t, err)
			objects[i] = NewObject(value)
		}
		reverted := runtime.DeepCopyJSON(objects[1].Fields())
		for _, d := range slices.Backward(Differences(objects[0], objects[1])) {
			d.Revert(reverted)
		}
		require.Equal(t, objects[0].Fields(), reverted, "from %s", objects[1].Value)
	}
}

func TestManifestsAsPeopleSaveThem(t *testing.T) {
	const (
		one = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n"
		two = `{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "b", "namespace": "shop"}}`
	)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(one + "---\n" + two)
	require.NoError(t, err)
	first := `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}`
	for name, text := range map[string]string{
		"Helm's output": "---\n# Source: a.yaml\n---\n" + one + "--- # next\n" + two + "\n---\n",
		"Windows":       "\ufeff" + strings.ReplaceAll(one+"---\n"+two, "\n", "\r\n"),
		"UTF-16":        wide,
		"JSON":          first + "\n" + two,
		"a List":        `{"apiVersion": "v1", "kind": "List", "metadata": {}, "items": [` + first + "," + two + `]}`,
	} {
		manifests, err := ReadManifests(strings.NewReader(text))
		require.NoError(t, err, name)
		var found []string
		for _, m := range manifests {
			found = append(found, m.Resource()+" "+m.Metadata.Namespace+"/"+m.Metadata.Name)
		}
		require.Equal(t, []string{"ConfigMap.v1. /a", "Deployment.v1.apps shop/b"}, found, name)
	}
	for text, cause := range map[string]string{one + "---\nreplicas: 2": "document 2: it lacks an apiVersion", "apiVersion: v1\nkind: Pod": "no metadata.name", "a: [": "document 1"} {
		_, err := ReadManifests(strings.NewReader(text))
		require.ErrorContains(t, err, cause)
	}
}
