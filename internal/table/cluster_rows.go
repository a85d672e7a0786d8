package table

// Keys that start with the byte 1 are ours, but are not system rows. The heads
// leave them out, and the feed carries them as it does objects.
const (
	// RecordPrefix and a cluster's key prefix store its record, in JSON.
	RecordPrefix = "\x01cluster"
	// LedgerKeyPrefix starts the rows that list what an unfinished import has written.
	LedgerKeyPrefix = "\x01import"
	// CompactRevKeyPrefix and a tenant's name store its compact_rev_key: the
	// version in decimal, a space, and the value.
	CompactRevKeyPrefix = "\x01compact_rev_key/"
	// TenantFloorPrefix and a tenant's name store its compaction floor, in decimal.
	TenantFloorPrefix = "\x01floor/"
	// UsagePrefix and a tenant's name store what a replica last reported of its usage, in JSON.
	UsagePrefix = "\x01usage/"
	// ReplicaPrefix and a random ID store what a replica that passes calls on to etcd says of itself, in JSON.
	ReplicaPrefix = "\x01replica/"
	// ExportPrefix and a key prefix store the moment of its last complete export, in JSON.
	ExportPrefix = "\x01export"
	// RestoreKey stores which commits the last batch of a restore made, in JSON.
	RestoreKey = "\x01restore"
	// FirstClientKey follows all of our own rows.
	FirstClientKey = "\x02"
)

// VersionedValue returns what a row under CompactRevKeyPrefix stores.
func VersionedValue(version int64, value []byte) []byte {
	return append(append(EncodeNumber(version), ' '), value...)
}
