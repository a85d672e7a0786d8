package stored

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

// Resource is a kind of object and the place of its keys.
type Resource struct {
	// Name is the name that kubectl uses: "nodes", "widgets.example.com".
	Name string
	// Path follows the cluster's key prefix: "minions", "example.com/widgets".
	Path string
}

// CustomResourceDefinitions is where the names of custom resources are found.
var CustomResourceDefinitions = Named("customresourcedefinitions.apiextensions.k8s.io")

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
	if i := slices.IndexFunc(irregular, func(r Resource) bool { return r.Name == name }); i >= 0 {
		return irregular[i]
	}
	if plural, group, grouped := strings.Cut(name, "."); grouped {
		return Resource{Name: name, Path: group + "/" + plural}
	}
	return Resource{Name: name, Path: name}
}

// ResourceOf returns the resource that a key belongs to, given the part of the
// key after the cluster's prefix, such as "pods/default/web".
func ResourceOf(relativeKey string) Resource {
	for _, resource := range irregular {
		if strings.HasPrefix(relativeKey, resource.Path+"/") {
			return resource
		}
	}
	segments := strings.SplitN(relativeKey, "/", 3)
	// The group of a custom resource always has a dot.
	if len(segments) == 3 && strings.Contains(segments[0], ".") {
		return Resource{Name: segments[1] + "." + segments[0], Path: segments[0] + "/" + segments[1]}
	}
	return Resource{Name: segments[0], Path: segments[0]}
}

// BuiltIn returns Kubernetes' own resources, some of them more than once.
func BuiltIn() []Resource {
	resources := []Resource{CustomResourceDefinitions, Named("apiservices.apiregistration.k8s.io")}
	for kind := range scheme.Scheme.AllKnownTypes() {
		// Kinds without a list, such as options and reviews, are never stored.
		if kind.Version != runtime.APIVersionInternal && scheme.Scheme.Recognizes(kind.GroupVersion().WithKind(kind.Kind+"List")) {
			plural, _ := meta.UnsafeGuessKindToResource(kind)
			resources = append(resources, Named(plural.Resource))
		}
	}
	return resources
}

// IsBuiltInGroup reports whether group is Kubernetes' own, and so left out of keys.
func IsBuiltInGroup(group string) bool { return scheme.Scheme.IsGroupRegistered(group) }
