package stored

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

func testCatalog() Catalog {
	catalog := BuiltIn()
	for name, names := range map[string]string{
		"shelves.example.com":             `{"kind":"BookShelf","singular":"shelf","shortNames":["sh","cm"]}`,
		"nodes.longhorn.io":               `{"kind":"Node","singular":"node"}`,
		"networkpolicies.crd.example.org": `{"kind":"NetworkPolicy"}`,
	} {
		catalog.AddCustom(name, NewObject([]byte(`{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","spec":{"names":`+names+`}}`)))
	}
	catalog.AddCustom("widgets.a.example", NewObject([]byte("k8s:enc:aescbc:v1:key1:")))
	catalog.AddStored(kubekeys.Named("widgets.b.example"), "b.example/widgets/default/one")
	return catalog
}

func TestFindKnowsKubectlsNames(t *testing.T) {
	catalog := testCatalog()
	for want, spellings := range map[string][]string{
		"configmaps":                   {"cm", "ConfigMap", " CM ", "configmaps.v1.", "cm.v1"},
		"deployments":                  {"deploy", "deployments.apps", "deploy.apps", "Deployment.v1.apps"},
		"nodes":                        {"nodes", "Node", "no", "nodes.v1.", "nodes."},
		"nodes.longhorn.io":            {"node.longhorn.io", "nodes.v1beta2.longhorn.io", "nodes.longhorn"},
		"networkpolicies":              {"networkpolicy", "netpol", "networkpolicies.networking.k8s.io"},
		"shelves.example.com":          {"shelf", "shelves", "sh", "BookShelf", "cm.example.com"},
		"ingresses":                    {"ingress", "ing"},
		"events":                       {"events.events.k8s.io", "ev"},
		"storageclasses":               {"storageclass.storage"},
		"widgets.b.example":            {"widget.b.example"},
		CustomResourceDefinitions.Name: {"crd", "crds", "customresourcedefinition"},
	} {
		for _, typed := range spellings {
			found, err := catalog.Find(typed)
			require.NoError(t, err, typed)
			require.Equal(t, want, found.Name, typed)
		}
	}
	for name := range shortNames {
		require.Contains(t, catalog, name)
	}
}

func TestFindSaysWhatItCannotTell(t *testing.T) {
	for typed, want := range map[string]string{
		"widgets":           "could be widgets.a.example or widgets.b.example",
		"deploym":           "did you mean deployments?",
		"widgets.c.example": "did you mean widgets.a.example or widgets.b.example?",
		"secrets.apps":      "did you mean secrets?",
		"tokenreviews":      "`spannerstore ls` lists",
		"":                  "`spannerstore ls` lists",
	} {
		_, err := testCatalog().Find(typed)
		require.ErrorContains(t, err, want, typed)
	}
}
