package kubekeys

import (
	"strings"
	"time"
)

// Resource is a kind of object and the place of its keys.
type Resource struct {
	// Name is the name that kubectl uses: "nodes", "widgets.example.com".
	Name string
	// Path follows the cluster's prefix: "minions", "example.com/widgets".
	Path string
}

// irregular are the built-in resources whose path is not their name.
var irregular = []Resource{
	{"replicationcontrollers", "controllers"},
	{"endpoints", "services/endpoints"},
	{"services", "services/specs"},
	{"nodes", "minions"},
	{"ingresses", "ingress"},
}

// Named returns the resource with the given name.
func Named(name string) Resource {
	for _, resource := range irregular {
		if resource.Name == name {
			return resource
		}
	}
	if plural, group, grouped := strings.Cut(name, "."); grouped {
		return Resource{Name: name, Path: group + "/" + plural}
	}
	return Resource{Name: name, Path: name}
}

// ResourceOf returns the resource of a key that is given without its cluster's prefix, such as "pods/default/web".
func ResourceOf(relativeKey string) Resource {
	for _, resource := range irregular {
		if strings.HasPrefix(relativeKey, resource.Path+"/") {
			return resource
		}
	}
	first, rest, _ := strings.Cut(relativeKey, "/")
	// The group of a custom resource always has a dot.
	if plural, _, nested := strings.Cut(rest, "/"); nested && strings.Contains(first, ".") {
		return Resource{Name: plural + "." + first, Path: relativeKey[:len(first)+1+len(plural)]}
	}
	return Resource{Name: first, Path: first}
}

// Split is ResourceOf, and also returns the object's namespace, if it has one, and its name.
func Split(relativeKey string) (resource Resource, namespace, name string) {
	resource = ResourceOf(relativeKey)
	rest := strings.TrimPrefix(relativeKey[len(resource.Path):], "/")
	if namespace, name, namespaced := strings.Cut(rest, "/"); namespaced {
		return resource, namespace, name
	}
	return resource, "", rest
}

// Key is the inverse of Split.
func (r Resource) Key(namespace, name string) string {
	if namespace == "" {
		return r.Path + "/" + name
	}
	return r.Path + "/" + namespace + "/" + name
}

// Group returns the API group in the resource's path. Most built-in resources have none there.
func (r Resource) Group() string {
	_, group, _ := strings.Cut(r.Name, ".")
	return group
}

// The resources whose objects contain other objects.
var (
	Namespaces                = Named("namespaces")
	CustomResourceDefinitions = Named("customresourcedefinitions.apiextensions.k8s.io")
)

// ContainsObjects reports whether the resource is Namespaces or CustomResourceDefinitions.
func (r Resource) ContainsObjects() bool { return r == Namespaces || r == CustomResourceDefinitions }

// bookkeeping has the resources in which a cluster notes what is going on, each with kube-apiserver's default TTL.
var bookkeeping = map[string]time.Duration{
	events: time.Hour, leases: 0, "leasecandidates": 0, masterLeases: 15 * time.Second, peerLeases: 15 * time.Second,
	"ranges": 0, "ipaddresses": 0, "volumeattachments": 0,
}

// IsBookkeeping reports whether only the cluster writes the resource, so that an old state of it would mislead.
func (r Resource) IsBookkeeping() bool {
	_, found := bookkeeping[r.Name]
	return found
}

// DefaultTTL is how long the resource's objects live, or 0 for ever.
func (r Resource) DefaultTTL() time.Duration { return bookkeeping[r.Name] }
