package stored

import (
	"path"
	"slices"
	"strings"
	"time"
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

// The resources that a restore treats apart.
var (
	Claims          = Named("persistentvolumeclaims")
	ConfigMaps      = Named("configmaps")
	Endpoints       = Named("endpoints")
	Jobs            = Named("jobs")
	Namespaces      = Named("namespaces")
	Nodes           = Named("nodes")
	Pods            = Named("pods")
	Secrets         = Named("secrets")
	ServiceAccounts = Named("serviceaccounts")
	Services        = Named("services")
	Volumes         = Named("persistentvolumes")
)

// bookkeeping is the resources in which a cluster notes what is going on, each with kube-apiserver's default TTL.
var bookkeeping = map[string]time.Duration{
	"events": time.Hour, "leases": 0, "leasecandidates": 0, "masterleases": 15 * time.Second, "peerserverleases": 15 * time.Second,
	"ranges": 0, "ipaddresses": 0, "volumeattachments": 0,
}

// IsBookkeeping reports whether only the cluster writes the resource, so that an old state of it would mislead.
func (r Resource) IsBookkeeping() bool {
	_, found := bookkeeping[r.Name]
	return found
}

// DefaultTTL is how long the resource's objects live, or 0 for ever.
func (r Resource) DefaultTTL() time.Duration { return bookkeeping[r.Name] }

// HoldsObjects reports whether other objects are of no use without one of the resource.
func (r Resource) HoldsObjects() bool { return r == Namespaces || r == CustomResourceDefinitions }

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

// ResourceOfRow is ResourceOf where the key may be another cluster's, under a
// prefix that looks like an API group. Such a prefix counts as one resource.
func ResourceOfRow(prefix, key string, value []byte) Resource {
	resource := ResourceOf(key[len(prefix):])
	segment, _, _ := strings.Cut(resource.Path, "/")
	if resource.group() == "" {
		return resource
	}
	// Without an object to ask: what lies directly under the root is a cluster.
	isGroup := prefix != "/"
	if metadata, err := MetadataOf(value); err == nil {
		isGroup = metadata.GroupVersionKind().Group == segment
	}
	if isGroup {
		return resource
	}
	return Resource{Name: segment, Path: segment}
}

// group returns the API group in the resource's path, which a built-in one lacks.
func (r Resource) group() string {
	_, group, _ := strings.Cut(r.Name, ".")
	return group
}

// Location is what a key says of its object.
type Location struct {
	Resource        Resource
	Namespace, Name string
}

// Locate takes the part of a key after the cluster's prefix.
func Locate(relativeKey string) Location {
	resource := ResourceOf(relativeKey)
	rest := strings.TrimPrefix(relativeKey[len(resource.Path):], "/")
	if namespace, name, namespaced := strings.Cut(rest, "/"); namespaced {
		return Location{resource, namespace, name}
	}
	return Location{Resource: resource, Name: rest}
}

// Key returns the key, less the cluster's prefix.
func (l Location) Key() string { return path.Join(l.Resource.Path, l.Namespace) + "/" + l.Name }

// Holders returns where the object's Namespace and CustomResourceDefinition would be.
func (l Location) Holders() (holders []Location) {
	if l.Namespace != "" {
		holders = append(holders, Location{Resource: Namespaces, Name: l.Namespace})
	}
	if l.Resource.group() != "" && l.Resource != CustomResourceDefinitions {
		holders = append(holders, Location{Resource: CustomResourceDefinitions, Name: l.Resource.Name})
	}
	return holders
}

// String names the object in a message, as "secrets/login".
func (l Location) String() string { return l.Resource.typed() + "/" + ShellWord(l.Name) }

// Arguments names the object on a command line.
func (l Location) Arguments() string {
	if l.Namespace == "" {
		return l.String()
	}
	return l.String() + " -n " + ShellWord(l.Namespace)
}

func (r Resource) typed() string {
	if r == CustomResourceDefinitions {
		return "crd"
	}
	return ShellWord(r.Name)
}
