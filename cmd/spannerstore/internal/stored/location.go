package stored

import (
	"strings"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

// Resource is a kind of object and the place of its keys.
type Resource = kubekeys.Resource

// The resources that have rules of their own.
var (
	Claims                    = kubekeys.Named("persistentvolumeclaims")
	ConfigMaps                = kubekeys.Named("configmaps")
	CustomResourceDefinitions = kubekeys.CustomResourceDefinitions
	Endpoints                 = kubekeys.Named("endpoints")
	EndpointSlices            = kubekeys.Named("endpointslices")
	MutatingWebhooks          = kubekeys.Named("mutatingwebhookconfigurations")
	ValidatingWebhooks        = kubekeys.Named("validatingwebhookconfigurations")
	Jobs                      = kubekeys.Named("jobs")
	Namespaces                = kubekeys.Namespaces
	Nodes                     = kubekeys.Named("nodes")
	Pods                      = kubekeys.Named("pods")
	Secrets                   = kubekeys.Named("secrets")
	ServiceAccounts           = kubekeys.Named("serviceaccounts")
	Services                  = kubekeys.Named("services")
	StatefulSets              = kubekeys.Named("statefulsets")
	Volumes                   = kubekeys.Named("persistentvolumes")
)

// ResourceOfRow is kubekeys.ResourceOf where the key may be another cluster's, under a
// prefix that looks like an API group. Such a prefix counts as one resource.
func ResourceOfRow(prefix, key string, value []byte) Resource {
	resource := kubekeys.ResourceOf(key[len(prefix):])
	if resource.Group() == "" {
		return resource
	}
	segment, _, _ := strings.Cut(resource.Path, "/")
	// If the value cannot be read, what lies directly under the root is taken for a cluster.
	isGroup := prefix != "/"
	if object := NewObject(value); object.Readable() {
		isGroup = object.Meta().GroupVersionKind().Group == segment
	}
	if isGroup {
		return resource
	}
	return Resource{Name: segment, Path: segment}
}

// Location is what a key says of its object.
type Location struct {
	Resource        Resource
	Namespace, Name string
}

// Locate takes a key without its cluster's prefix.
func Locate(relativeKey string) Location {
	resource, namespace, name := kubekeys.Split(relativeKey)
	return Location{resource, namespace, name}
}

// Key returns the key without the cluster's prefix.
func (l Location) Key() string { return l.Resource.Key(l.Namespace, l.Name) }

// NamespaceAndDefinition returns where the object's Namespace and CustomResourceDefinition would be.
func (l Location) NamespaceAndDefinition() (found []Location) {
	if l.Namespace != "" {
		found = append(found, Location{Resource: Namespaces, Name: l.Namespace})
	}
	if l.Resource.Group() != "" && l.Resource != CustomResourceDefinitions {
		found = append(found, Location{Resource: CustomResourceDefinitions, Name: l.Resource.Name})
	}
	return found
}

// String names the object in a message, as "secrets/login".
func (l Location) String() string {
	if l.Resource == CustomResourceDefinitions {
		return "crd/" + ShellWord(l.Name)
	}
	return ShellWord(l.Resource.Name) + "/" + ShellWord(l.Name)
}

// Arguments names the object on a command line.
func (l Location) Arguments() string {
	if l.Namespace == "" {
		return l.String()
	}
	return l.String() + " -n " + ShellWord(l.Namespace)
}

// Claim returns the one that a volume is or was bound to. It has no name if there is none.
func (o *Object) Claim() Location {
	return Location{Resource: Claims, Namespace: o.Text("spec", "claimRef", "namespace"), Name: o.Text("spec", "claimRef", "name")}
}
