// Package kubekeys tells leases and Events from other objects by their keys.
package kubekeys

import "strings"

// Kind is what a key holds.
type Kind int

// A Lease is also a key by which an apiserver announces itself.
const (
	Other Kind = iota
	Event
	Lease
)

// KindOf reads a key from its end, since an apiserver's prefix can have any number of segments.
//
// The group of a custom resource has a dot, and so may the last segment of a prefix. A lease that
// was taken for anything else could cost a leader its place, so it is a lease whatever comes before.
func KindOf(key string) Kind {
	rest, _ := cutLastSegment(key)
	rest, parent := cutLastSegment(rest)
	rest, resource := cutLastSegment(rest)
	switch {
	case resource == "events" && !endsInGroup(rest):
		return Event
	case resource == "leases":
		return Lease
	case parent == "masterleases" || parent == "peerserverleases": // These have no namespace.
		return Lease
	default:
		return Other
	}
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
