package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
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
					require.NoError(d, d.create(d.Engine.Cluster(""), "/registry/configmaps/namespaces/"+name, configMapValue))
				}
				require.Equal(d, []string{"/registry/ serving"}, d.states())
				require.NoError(d, clusters.CheckWhole(d.Context(), d.Inspect("/registry/")))
				require.ErrorContains(d, clusters.CheckWhole(d.Context(), d.Inspect("/registry/configmaps/")), "only a part of the cluster /registry/")
			})
		})
	}
}

func TestNamespaceIsKnownInBothOfKubernetesEncodings(t *testing.T) {
	namespace := &corev1.Namespace{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"}}
	for _, encoder := range []runtime.Encoder{protobuf.NewSerializer(nil, nil), json.NewSerializerWithOptions(json.DefaultMetaFactory, nil, nil, json.SerializerOptions{})} {
		value, err := runtime.Encode(encoder, namespace)
		require.NoError(t, err)
		require.Equal(t, "/outer/inner/", kubekeys.ClusterProvenBy("/outer/inner/namespaces/default", value))
		value, err = runtime.Encode(encoder, &corev1.RangeAllocation{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "RangeAllocation"}})
		require.NoError(t, err)
		require.Equal(t, "/outer/inner/", kubekeys.ClusterProvenBy("/outer/inner/ranges/servicenodeports", value))
		require.Empty(t, kubekeys.ClusterProvenBy("/outer/inner/ranges/serviceips", value))
	}
}

func TestRestoreTakesThePrefixOfOneClustersApiservers(t *testing.T) {
	simulate(t, func(d database) {
		d.put(d.Engine.Cluster("/team/a/"), "/team/a/key")
		d.put(d.Engine.Cluster("/team/b/"), "/team/b/key")
		d.put(d.Engine.Tenant("blue"), "/blue/key")
		d.putUnguarded("/blue/registry/namespaces/default", namespaceValue)
		for prefix, want := range map[string]string{
			"/team/a/": "", "/blue/registry/": "",
			"/team/":        `contains the cluster "/team/a/"`,
			"/team/a/pods/": "only a part of the cluster /team/a/",
		} {
			if err := clusters.CheckServed(d.Context(), d.Inspect(prefix)); want == "" {
				require.NoError(d, err, prefix)
			} else {
				require.ErrorContains(d, err, want, prefix)
			}
		}
	})
}

func (d database) create(cluster *engine.Cluster, key, value string) error {
	_, err := cluster.Write(d.Context(), table.Write{Key: key, Value: []byte(value)})
	return err
}

// waysIn make a cluster as the library does, at its start and by its first write, and as an endpoint without tenants does.
var waysIn = map[string]func(d database, prefix string) error{
	"start": func(d database, prefix string) error { return d.Engine.Cluster(prefix).Enter(d.Context()) },
	"write": func(d database, prefix string) error { return d.create(d.Engine.Cluster(prefix), prefix+"key", "") },
	"endpoint": func(d database, prefix string) error {
		return d.create(d.Engine.Cluster(""), prefix+"namespaces/shop", namespaceValue)
	},
	"node ports": func(d database, prefix string) error {
		return d.create(d.Engine.Cluster(""), prefix+"ranges/servicenodeports", `{"kind":"RangeAllocation","apiVersion":"v1"}`)
	},
	"encrypted": func(d database, prefix string) error {
		return d.create(d.Engine.Cluster(""), prefix+"services/specs/default/kubernetes", "k8s:enc:")
	},
}

func TestNoClusterBeginsInsideOrAroundAnother(t *testing.T) {
	for name, begin := range waysIn {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(d database) {
				d.putUnguarded("/old/namespaces/default", namespaceValue)
				for _, prefix := range []string{"/team/a/", "/team/b/", "/gone/a/"} {
					require.NoError(d, begin(d, prefix))
					require.Equal(d, engine.Serving, d.Inspect(prefix).Record().State)
				}
				d.drop("/gone/a/")
				d.putUnguarded("/imported/a/namespaces/default", "k8s:enc:")
				written := len(d.fake.Log())
				for prefix, want := range map[string]string{
					"/team/a/inner/": "/team/a/inner/ lies inside the cluster /team/a/",
					"/old/inner/":    "/old/inner/ lies inside the cluster /old/",
					"/imported/":     "/imported/ contains the cluster /imported/a/",
					"/team/":         "/team/ contains the cluster /team/a/",
					"/gone/":         "/gone/ contains the cluster /gone/a/, which is dropped",
				} {
					err := begin(d, prefix)
					require.ErrorIs(d, err, engine.ErrOverlap)
					require.ErrorContains(d, err, want)
				}
				_, err := d.Inspect("/team/").AddTenant(d.Context(), engine.Settings{})
				require.ErrorIs(d, err, engine.ErrOverlap)
				require.ErrorIs(d, d.create(d.Engine.Tenant("team"), "/team/key", ""), engine.ErrOverlap)
				require.Len(d, d.fake.Log(), written)
			})
		})
	}
}

func TestServersWithinATenantOrAGroupBelongToTheClusterAround(t *testing.T) {
	for name, begin := range waysIn {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(d database) {
				d.put(d.Engine.Cluster("/registry/"), "/registry/key")
				d.put(d.Engine.Tenant("blue"), "/blue/key")
				for _, aggregated := range []string{"/registry/wardle.example.com/", "/green/registry/wardle.example.com/"} {
					d.put(d.Engine.Cluster(aggregated), aggregated+"flunders/a")
				}
				for _, prefix := range []string{"/blue/registry/", "/green/registry/"} {
					require.NoError(d, begin(d, prefix))
				}
				// The last of them then moves behind the endpoint, as a tenant.
				d.put(d.Engine.Tenant("green"), "/green/registry/later")
				require.Equal(d, []string{"/blue/ serving", "/green/ serving", "/registry/ serving"}, d.states())
				for _, prefix := range []string{"/blue/", "/green/", "/registry/"} {
					require.NoError(d, clusters.CheckWhole(d.Context(), d.Inspect(prefix)))
				}
			})
		})
	}
}

func TestClustersThatOverlapAlreadyStillOpen(t *testing.T) {
	for name, begin := range waysIn {
		for _, recorded := range [][]string{{}, {"/outer/"}, {"/outer/inner/"}, {"/outer/", "/outer/inner/"}} {
			t.Run(fmt.Sprint(name, recorded), func(t *testing.T) {
				simulate(t, func(d database) {
					for _, prefix := range recorded {
						d.putUnguarded(table.RecordPrefix+prefix, `{"state":"serving"}`)
					}
					for _, prefix := range []string{"/outer/", "/outer/inner/"} {
						d.putUnguarded(prefix+"namespaces/default", namespaceValue)
					}
					for _, prefix := range []string{"/outer/", "/outer/inner/"} {
						require.NoError(d, begin(d, prefix))
					}
					require.Equal(d, []string{"/outer/ serving", "/outer/inner/ serving"}, d.states())
					require.ErrorContains(d, clusters.CheckWhole(d.Context(), d.Inspect("/outer/")), `contains the cluster "/outer/inner/"`)
					require.NoError(d, clusters.CheckWhole(d.Context(), d.Inspect("/outer/inner/")))
					d.drop("/outer/inner/")
					require.NoError(d, clusters.CheckWhole(d.Context(), d.Inspect("/outer/")))
				})
			})
		}
	}
}

func TestProcessThatFreezesWhileItMigratesClosesNoFinishedImport(t *testing.T) {
	for delay := time.Duration(0); delay < 80*time.Millisecond; delay += 2 * time.Millisecond {
		simulate(t, func(d database) {
			d.putUnguarded("\x00import", "/a/\nchecksum")
			frozen, opened := d.fake.Connect("frozen"), make(chan struct{})
			go func() {
				defer close(opened)
				enginetest.On(d.T, frozen)
			}()
			time.Sleep(delay)
			frozen.Freeze(2 * time.Second)
			other := d.connect("other")
			require.True(d, other.Busy("/a/"))
			require.NoError(d, other.Claim("/a/", engine.Importing).Finish(d.Context()))
			<-opened
			require.False(d, d.Busy("/a/"), delay)
		})
	}
}

func TestNoTenantsKeysKeepAnotherFromBeginning(t *testing.T) {
	simulate(t, func(d database) {
		require.NoError(d, d.create(d.Engine.Tenant("namespaces"), "/namespaces/default", namespaceValue))
		require.NoError(d, d.create(d.Engine.Tenant("services"), "/services/specs/default/kubernetes", ""))
		d.put(d.Engine.Tenant("blue"), "/blue/key")
	})
}

func TestAWholeClusterDoesNotPassForAnAPIGroup(t *testing.T) {
	simulate(t, func(d database) {
		d.put(d.Engine.Cluster("/team/"), "/team/key")
		for _, client := range []string{"", "/team/prod.example.com/"} {
			require.ErrorIs(d, d.create(d.Engine.Cluster(client), "/team/prod.example.com/namespaces/default", namespaceValue), engine.ErrOverlap)
		}
		require.ErrorIs(d, d.Engine.Cluster("/team/a.b/c/").Enter(d.Context()), engine.ErrOverlap)
		require.ErrorIs(d, d.Inspect("/team/v1.37/").CheckApart(d.Context(), "/team/v1.37/"), engine.ErrOverlap)

		require.NoError(d, d.create(d.Engine.Cluster(""), "/org/prod.example.com/namespaces/default", namespaceValue))
		require.ErrorIs(d, d.Engine.Cluster("/org/").Enter(d.Context()), engine.ErrOverlap)
	})
}
