package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
)

func TestClustersWithoutRecordsAreFound(t *testing.T) {
	simulate(t, func(d database) {
		for _, prefix := range []string{"/registry/", "/registry2/", "/teams/a/", "/teams/p/"} {
			d.putUnguarded(prefix+"configmaps/default/one", configMapValue)
			d.putUnguarded(prefix+"namespaces/kube-system", namespaceValue)
		}
		d.putUnguarded("/encrypted/namespaces/default", "k8s:enc:")
		for _, loose := range []string{"/top", "/teams/notes/a", "/teams/readme", "/bootstrap/1", "/bootstrap/2"} {
			d.putUnguarded(loose, "")
		}
		require.Equal(d, []string{
			"/ vacant", "/bootstrap/ vacant", "/encrypted/ serving", "/registry/ serving", "/registry2/ serving",
			"/teams/ vacant", "/teams/a/ serving", "/teams/p/ serving",
		}, d.states())
	})
}

func TestNoObjectChangesWhatAClusterIs(t *testing.T) {
	for name, begin := range map[string]func(database){
		"with a record":  func(d database) { d.put(d.Engine.Cluster("/registry/"), "/registry/health") },
		"without":        func(d database) { d.putUnguarded("/registry/namespaces/default", namespaceValue) },
		"all ciphertext": func(d database) { d.putUnguarded("/registry/namespaces/default", "k8s:enc:") },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(d database) {
				begin(d)
				for _, name := range []string{"default", "kube-system"} {
					trick := table.Row{Key: "/registry/configmaps/namespaces/" + name, Value: []byte(configMapValue)}
					d.putUnguarded(trick.Key, configMapValue)
					require.NoError(d, d.Inspect("/registry/").CheckOwn(&trick))
				}
				require.Equal(d, []string{"/registry/ serving"}, d.states())
				require.NoError(d, d.Inspect("/registry/").CheckWhole(d.Context()))
				require.ErrorContains(d, d.Inspect("/registry/configmaps/").CheckWhole(d.Context()), "only a part of the cluster /registry/")
			})
		})
	}
}

func TestNamespaceIsKnownInBothOfKubernetesEncodings(t *testing.T) {
	namespace := &corev1.Namespace{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}}
	for _, encoder := range []runtime.Encoder{protobuf.NewSerializer(nil, nil), json.NewSerializerWithOptions(json.DefaultMetaFactory, nil, nil, json.SerializerOptions{})} {
		value, err := runtime.Encode(encoder, namespace)
		require.NoError(t, err)
		simulate(t, func(d database) {
			err := d.Inspect("/outer/").CheckOwn(&table.Row{Key: "/outer/inner/namespaces/default", Value: value})
			require.ErrorContains(d, err, `holds the cluster "/outer/inner/"`)
		})
	}
}

func TestUndoTakesThePrefixOfOneClustersApiservers(t *testing.T) {
	simulate(t, func(d database) {
		d.put(d.Engine.Cluster("/team/a/"), "/team/a/key")
		d.put(d.Engine.Cluster("/team/b/"), "/team/b/key")
		d.put(d.Engine.Tenant("blue"), "/blue/key")
		d.putUnguarded("/blue/registry/namespaces/default", namespaceValue)
		d.Claim("/busy/", engine.Importing)
		for prefix, want := range map[string]string{
			"/team/a/": "", "/blue/registry/": "",
			"/team/":        `holds the cluster "/team/a/"`,
			"/team/a/pods/": "only a part of the cluster /team/a/",
			"/busy/":        "an import into /busy/ is unfinished",
		} {
			if _, err := d.Inspect(prefix).Undo(d.Context()); want == "" {
				require.NoError(d, err, prefix)
			} else {
				require.ErrorContains(d, err, want, prefix)
			}
		}
	})
}

func TestStoredClusterGetsItsRecordByItself(t *testing.T) {
	simulate(t, func(d database) {
		for _, prefix := range []string{"/library/", "/endpoint/"} {
			d.putUnguarded(prefix+"namespaces/default", namespaceValue)
		}
		require.NoError(d, d.Engine.Serve(d.Context(), deafSink{}, feed.Options{}, 0))
		require.NoError(d, d.Engine.Cluster("/library/").Enter(d.Context()))
		d.put(d.Engine.Cluster(""), "/endpoint/masterleases/10.0.0.1")
		time.Sleep(time.Minute)
		for _, prefix := range []string{"/library/", "/endpoint/"} {
			require.Equal(d, engine.Serving, d.Inspect(prefix).Record().State)
		}
		require.Len(d, d.Inspect("/").Records(), 2)
	})
}

func TestFloorsOfEarlierReleasesStillHold(t *testing.T) {
	for key, value := range map[string]string{"\x00floor:/a/": "", "\x00reset": "an import into /a/"} {
		simulate(t, func(d database) {
			during := d.putUnguarded("/a/key", "imported")
			ended := d.putUnguarded(key, value)
			d.put(d.Engine.Cluster("/a/"), "/a/new")
			requirePastHidden(d, d.Engine.Cluster("/a/"), table.Prefix("/a/"), during)
			// The previous release deletes the first row, and replaces the second.
			d.putUnguarded("\x00reset", "another reason")
			require.Equal(d, ended, d.Inspect("/a/").Earliest)
		})
	}
}

func TestUnfinishedWorkOfEarlierReleasesKeepsClientsAwayAndIsTakenOver(t *testing.T) {
	for _, marker := range []struct{ key, value, want string }{
		{enginetest.LegacyMarkerKey, "/a/\nchecksum", "an import into /a/ is unfinished"},
		{enginetest.LegacyMarkerKey + "/a/", "/a/\nchecksum\n" + `{"owner":"o","from":"/registry/"}`, "--prefix /registry/ --to /a/"},
		{enginetest.LegacyMarkerKey, "/a/\n\n" + `{"owner":"o","dropping":true}`, "a drop of /a/ is unfinished"},
	} {
		simulate(t, func(d database) {
			d.putUnguarded(marker.key, marker.value)
			require.ErrorContains(d, d.Engine.Cluster("/a/").Enter(d.Context()), marker.want)
			for call, err := range calls(d, d.Engine.Cluster(""), "/a/key") {
				require.ErrorContains(d, err, marker.want, call)
			}
			work := d.Claim("/a/", d.Inspect("/a/").Record().State)
			row, err := d.Get(d.Context(), marker.key)
			require.NoError(d, err)
			require.Nil(d, row, "its command stops once that is gone")
			if d.Inspect("/a/").Record().State == engine.Dropping {
				require.NoError(d, work.FinishDrop(d.Context()))
				d.open("/a/")
			} else {
				require.NoError(d, work.FinishAbort(d.Context()))
			}
			d.put(d.Engine.Cluster("/a/"), "/a/key")
		})
	}
}
