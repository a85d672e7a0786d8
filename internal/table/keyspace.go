package table

import "strings"

// Keyspace turns the keys that a client names into stored keys, and back. It is the
// prefix of a tenant that has own keys. For any other client it is empty, and changes nothing.
type Keyspace string

// Stored returns the stored key, or prefix, of one that a client names.
func (k Keyspace) Stored(named string) string { return string(k) + named }

// StoredRange returns the stored keys of a range that a client names. One without an end stops where the keyspace does.
func (k Keyspace) StoredRange(named Range) Range {
	if named.End == "" {
		return Range{Start: k.Stored(named.Start), End: Prefix(string(k)).End}
	}
	return Range{Start: k.Stored(named.Start), End: k.Stored(named.End)}
}

// Named returns the name by which clients know a stored key.
func (k Keyspace) Named(stored string) string { return strings.TrimPrefix(stored, string(k)) }

// TenantPrefix returns the start of a tenant's stored keys.
func TenantPrefix(name string) string { return "/" + name + "/" }

// KeyspaceOf returns that of a stored key or prefix. Two slashes after its first segment tell own keys.
func KeyspaceOf(stored string) Keyspace {
	if tenant := TenantPrefix(FirstSegment(stored)); strings.HasPrefix(stored, tenant+"/") {
		return Keyspace(tenant)
	}
	return ""
}
