package table

// The etcd endpoint keeps two rows for each tenant. They are not system rows,
// which every read of the heads fetches and no watch sees. The feed carries them
// as it does objects, under a prefix that no store has.
const (
	// CompactRevKeyPrefix and a tenant's name hold its compact_rev_key: the
	// version in decimal, a space, and the value.
	CompactRevKeyPrefix = "\x01compact_rev_key/"
	// TenantFloorPrefix and a tenant's name hold its compaction floor, in decimal.
	TenantFloorPrefix = "\x01floor/"
	// FirstClientKey follows the system rows and the endpoint's own.
	FirstClientKey = "\x02"
)
