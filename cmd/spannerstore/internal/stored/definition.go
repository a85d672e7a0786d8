package stored

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

// Definition is what discovery would say of a resource.
type Definition struct {
	Resource
	// Groups are the API groups that serve it. Events, for one, have two.
	Groups        []string
	Kind          string
	Singular      string
	ShortNames    []string
	ClusterScoped bool
	BuiltIn       bool
	// Encrypted means that its CustomResourceDefinition is encrypted, so that its kind is not known.
	Encrypted bool
}

// Only k8s.io/kubernetes has these two lists, and this module does not import it.
var (
	shortNames = map[string][]string{
		"certificatesigningrequests": {"csr"}, "configmaps": {"cm"}, "cronjobs": {"cj"}, "daemonsets": {"ds"}, "deployments": {"deploy"},
		"endpoints": {"ep"}, "events": {"ev"}, "horizontalpodautoscalers": {"hpa"}, "ingresses": {"ing"}, "ipaddresses": {"ip"},
		"limitranges": {"limits"}, "namespaces": {"ns"}, "networkpolicies": {"netpol"}, "nodes": {"no"}, "persistentvolumeclaims": {"pvc"},
		"persistentvolumes": {"pv"}, "poddisruptionbudgets": {"pdb"}, "pods": {"po"}, "priorityclasses": {"pc"}, "replicasets": {"rs"},
		"replicationcontrollers": {"rc"}, "resourcequotas": {"quota"}, "serviceaccounts": {"sa"}, "services": {"svc"},
		"statefulsets": {"sts"}, "storageclasses": {"sc"}, "volumeattributesclasses": {"vac"},
	}
	clusterScopedKinds = strings.Fields(`CSIDriver CSINode CertificateSigningRequest ClusterRole ClusterRoleBinding ClusterTrustBundle
		ComponentStatus DeviceClass DeviceTaintRule FlowSchema IPAddress IngressClass MutatingAdmissionPolicy MutatingAdmissionPolicyBinding
		MutatingWebhookConfiguration Namespace Node PersistentVolume PriorityClass PriorityLevelConfiguration ResourcePoolStatusRequest
		ResourceSlice RuntimeClass ServiceCIDR StorageClass StorageVersion StorageVersionMigration ValidatingAdmissionPolicy
		ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration VolumeAttachment VolumeAttributesClass`)
)

// BuiltIn returns a catalog of Kubernetes' own resources.
func BuiltIn() Catalog { return maps.Clone(builtIn()) }

var builtIn = sync.OnceValue(func() Catalog {
	catalog := Catalog{}
	for kind := range scheme.Scheme.AllKnownTypes() {
		// Kinds without a list, such as options and reviews, are never stored.
		if kind.Version == runtime.APIVersionInternal || !scheme.Scheme.Recognizes(kind.GroupVersion().WithKind(kind.Kind+"List")) {
			continue
		}
		plural, singular := meta.UnsafeGuessKindToResource(kind)
		catalog[plural.Resource] = Definition{
			Resource: kubekeys.Named(plural.Resource), Groups: append(catalog[plural.Resource].Groups, kind.Group), Kind: kind.Kind, Singular: singular.Resource,
			ShortNames: shortNames[plural.Resource], ClusterScoped: slices.Contains(clusterScopedKinds, kind.Kind), BuiltIn: true,
		}
	}
	for _, extension := range []Definition{
		{Resource: CustomResourceDefinitions, Kind: "CustomResourceDefinition", ShortNames: []string{"crd", "crds"}},
		{Resource: kubekeys.Named("apiservices.apiregistration.k8s.io"), Kind: "APIService"},
	} {
		extension.Groups, extension.ClusterScoped, extension.BuiltIn = []string{extension.Group()}, true, true
		catalog[extension.Name] = extension
	}
	return catalog
})

// Catalog has the definitions of a cluster's resources, by name.
type Catalog map[string]Definition

// AddStored adds a resource that nothing defines, given one of its keys without the cluster's prefix.
func (c Catalog) AddStored(resource Resource, relativeKey string) {
	if _, defined := c[resource.Name]; !defined {
		c[resource.Name] = Definition{Resource: resource, Groups: []string{resource.Group()}, ClusterScoped: strings.Count(relativeKey[len(resource.Path):], "/") < 2}
	}
}

// AddCustom adds the resource of a CustomResourceDefinition. If its value cannot be read, its name is all that is known.
func (c Catalog) AddCustom(name string, custom *Object) {
	known, present := c[name]
	if !present || custom.Readable() && !known.BuiltIn {
		resource := kubekeys.Named(name)
		shortNames, _, _ := unstructured.NestedStringSlice(custom.Fields(), "spec", "names", "shortNames") // It need have none.
		known = Definition{
			Resource: resource, Groups: []string{resource.Group()}, ClusterScoped: custom.Text("spec", "scope") == "Cluster",
			Kind: custom.Text("spec", "names", "kind"), Singular: custom.Text("spec", "names", "singular"), ShortNames: shortNames,
		}
	}
	known.Encrypted = known.Kind == "" && custom.Encrypted()
	c[name] = known
}

func (c Catalog) sorted() []Definition {
	return slices.SortedFunc(maps.Values(c), func(a, b Definition) int { return strings.Compare(a.Name, b.Name) })
}
