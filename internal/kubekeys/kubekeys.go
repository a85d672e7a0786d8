// Package kubekeys has what is known of Kubernetes' key names: where each resource
// is stored, how a key names a namespace and an object, and which keys are leases or Events.
package kubekeys

import "strings"

const (
	events = "events"
	leases = "leases"
	// Each running apiserver keeps a key under these two. They have no namespaces.
	masterLeases = "masterleases"
	peerLeases   = "peerserverleases"
	// identities starts the keys of the Leases that apiservers keep for themselves.
	identities = leases + "/kube-system/apiserver-"
)

// Kind is the sort of object that a key stands for.
type Kind int

// A Lease is also a key by which an apiserver announces itself. A Definition is a CustomResourceDefinition.
const (
	Other Kind = iota
	Event
	Lease
	Definition
)

// KindOf reads a key from its end, since an apiserver's prefix can have any number of segments.
//
// The group of a custom resource has a dot, and so may the last segment of a prefix. A lease that
// was taken for anything else could cost a leader its place, so it is a lease whatever comes before.
func KindOf(key string) Kind {
	rest, resource, namespace := splitEnd(key)
	switch {
	case resource == events && !endsInGroup(rest):
		return Event
	case resource == leases, namespace == masterLeases, namespace == peerLeases:
		return Lease
	case resource == "apiextensions.k8s.io" && namespace == "customresourcedefinitions":
		return Definition
	default:
		return Other
	}
}

// AnnouncesApiserver reports whether a key is one that a running apiserver renews, and removes as it stops.
// It takes a key with any prefix.
func AnnouncesApiserver(key string) bool {
	_, resource, namespace := splitEnd(key)
	// The Events of a namespace with such a name have a TTL too.
	return resource != events && (namespace == masterLeases || namespace == peerLeases)
}

// IsApiserverIdentity reports whether a key, given without its cluster's prefix,
// is the Lease in which an apiserver writes a new identity each time that it starts.
func IsApiserverIdentity(relativeKey string) bool {
	return strings.HasPrefix(relativeKey, identities)
}

// AnnouncementPrefixes returns the starts of the keys that each running apiserver of a cluster writes every ten seconds.
func AnnouncementPrefixes(cluster string) []string {
	return []string{cluster + masterLeases + "/", cluster + peerLeases + "/", cluster + identities}
}

// ApiserverAddress returns the address that a key announces, if it is one of those that do.
func ApiserverAddress(key string) (address string, found bool) {
	rest, address := cutLastSegment(key)
	return address, AnnouncesApiserver(key) && strings.HasSuffix(rest, masterLeases)
}

// splitEnd reads a key as rest/resource/namespace/name. If the object has no namespace, its resource is in that place.
func splitEnd(key string) (rest, resource, namespace string) {
	rest, _ = cutLastSegment(key)
	rest, namespace = cutLastSegment(rest)
	rest, resource = cutLastSegment(rest)
	return rest, resource, namespace
}

// endsInGroup is false for a prefix of one segment, such as /kubernetes.io.
func endsInGroup(path string) bool {
	_, last := cutLastSegment(path)
	return strings.Contains(last, ".") && path != "/"+last
}

func cutLastSegment(path string) (rest, last string) {
	slash := strings.LastIndexByte(path, '/')
	return path[:max(slash, 0)], path[slash+1:]
}
