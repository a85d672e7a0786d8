package kubekeys

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLeasesAndEventsAreKnownUnderAnyPrefix(t *testing.T) {
	for key, want := range map[string]struct {
		kind      Kind
		announces bool
	}{
		"/registry/masterleases/10.0.0.1":                                        {Lease, true},
		"/a/b.io/peerserverleases/apiserver-1":                                   {Lease, true},
		"/registry/leases/kube-system/apiserver-1":                               {Lease, false},
		"/registry/events/default/started":                                       {Event, false},
		"/registry/events/masterleases/started":                                  {Event, false},
		"/kubernetes.io/events/peerserverleases/name":                            {Event, false},
		"/registry/example.com/events/default/party":                             {Other, false},
		"/registry/apiextensions.k8s.io/customresourcedefinitions/a.example.com": {Definition, false},

		"/registry/namespaces/masterleases": {Other, false},
		"":                                  {Other, false},
	} {
		assert.Equal(t, want.kind, KindOf(key), key)
		assert.Equal(t, want.announces, AnnouncesApiserver(key), key)
	}
}

func TestKeysAndNamesAgree(t *testing.T) {
	for key, want := range map[string][3]string{
		"pods/default/web":                  {"pods", "default", "web"},
		"namespaces/default":                {"namespaces", "", "default"},
		"minions/node.example.com":          {"nodes", "", "node.example.com"},
		"services/specs/default/kubernetes": {"services", "default", "kubernetes"},
		"services/endpoints/default/web":    {"endpoints", "default", "web"},
		"example.com/widgets/default/a":     {"widgets.example.com", "default", "a"},
		"example.com/gadgets/a":             {"gadgets.example.com", "", "a"},
	} {
		resource, namespace, name := Split(key)
		assert.Equal(t, want, [3]string{resource.Name, namespace, name})
		assert.Equal(t, Named(resource.Name), resource)
		assert.Equal(t, key, resource.Key(namespace, name))
	}
}
