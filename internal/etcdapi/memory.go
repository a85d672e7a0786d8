package etcdapi

import (
	"cmp"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/table"
)

// The defaults of the memory in Options, and the least that works.
const (
	DefaultMemoryBytes       = 4 << 30
	DefaultTenantMemoryBytes = 192 << 20
	// LeastMemoryBytes comes on top of the history of recent changes.
	LeastMemoryBytes       = 384 << 20
	LeastTenantMemoryBytes = 64 << 20
)

// What each thing is charged.
const (
	// These three are mostly the stacks and buffers of gRPC and TLS.
	connectionBytes = 48 << 10
	callBytes       = 20 << 10
	watchBytes      = 12 << 10
	// handshakeBytes is a buffer that has grown for the longest chain of certificates that TLS takes.
	handshakeBytes = 512 << 10
	// smallMessage is the most that callBytes covers.
	smallMessage = 4 << 10
	// windowBytes is what a client may send on a call that is not being read.
	windowBytes = 64 << 10
	// The size of an answer is known only once it has been read, so a read first claims the most that it can bring.
	rowBytes      = table.MaxValueBytes + table.MaxKeyBytes
	pageBytes     = table.PageBytes + 2*table.MaxValueBytes
	snapshotBytes = 32 << 20

	// More handshakes at once would only make each one slower.
	mostHandshakes = 200

	// engineBytes is left for the program, the commits in flight, the feed and replays.
	engineBytes = 128 << 20
	// A tenant's answers may take as much of TMPDIR as gRPC's largest message.
	tenantDiskBytes = 2 << 30
	diskBytes       = 4 * tenantDiskBytes
)

// pools are a replica's memory. A call claims from them in the order of the fields and
// never waits for the first, so a call that has what another waits for can always finish.
type pools struct {
	// standing is for connections, open calls and watches.
	standing, requests, answers *budget.Pool
	// disk is for the pages of large answers that wait in TMPDIR.
	disk *budget.Pool
	// handshakes is for the connections that have yet to show a certificate.
	handshakes *budget.Connections
}

// accounts are one tenant's part in each pool.
type accounts struct{ standing, requests, answers, disk *budget.Account }

func newPools(options Options, historyBytes int64) pools {
	whole := max(cmp.Or(options.MemoryBytes, DefaultMemoryBytes), historyBytes+LeastMemoryBytes)
	// An eighth is room for garbage.
	usable := (whole-historyBytes)*7/8 - engineBytes
	share := cmp.Or(options.TenantMemoryBytes, DefaultTenantMemoryBytes)
	pool := func(bytes, tenants int64) *budget.Pool {
		if !options.Tenants {
			return budget.NewPool(bytes, bytes)
		}
		return budget.NewPool(bytes, min(tenants, bytes/2))
	}
	handshakes := min(usable/32/handshakeBytes, mostHandshakes)
	// An eighth of a share is left for the copies that Spanner's client makes.
	// Most tenants are idle, so the replica needs more standing memory in proportion than a busy tenant does.
	return pools{
		standing:   pool(usable*3/4-handshakes*handshakeBytes, share/2),
		requests:   pool(usable/16, share/8),
		answers:    pool(usable*3/16, share/4),
		disk:       budget.NewPool(diskBytes, tenantDiskBytes),
		handshakes: budget.NewConnections(int(handshakes), handshakePatience),
	}
}

func (p pools) newAccounts(onMemory func(bytes float64)) accounts {
	return accounts{
		standing: p.standing.NewAccount(onMemory), requests: p.requests.NewAccount(onMemory), answers: p.answers.NewAccount(onMemory),
		disk: p.disk.NewAccount(func(float64) {}),
	}
}
