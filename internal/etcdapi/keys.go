package etcdapi

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

// compactRevKey is where apiservers agree on who compacts. It is the one key whose
// version is stored, and each tenant has its own.
const compactRevKey = "compact_rev_key"

// toEnd, as the end of a range, means that it has none.
const toEnd = "\x00"

var errReservedKey = refuse(codes.InvalidArgument, "spannerstore reserves the keys that start with byte 0 or 1")

// keyspace turns a client's keys into stored ones, and back. Its cluster confines them.
type keyspace struct{ *engine.Cluster }

// withKeys runs use with the tenant's last known keyspace. If the tenant turns out to have got or lost
// own keys since, that run had no effect, and use runs once more with the new keyspace.
func (c *call) withKeys(ctx context.Context, use func() error) error {
	err := use()
	if !c.server.confined(c.tenant) || !errors.Is(err, engine.ErrOutside) && !errors.Is(err, engine.ErrKeysMoved) {
		return err
	}
	now, lookErr := c.server.engine.LookUpTenant(ctx, c.tenant.name)
	if lookErr != nil {
		return lookErr
	}
	if now.Keyspace() == c.keys.Keyspace() {
		return err
	}
	c.tenant.cluster.Store(now)
	c.keys = keyspace{now}
	return use()
}

// storedRange returns the rows that a client's key and range end name.
//
// Invariant: the result is the tenant's compact_rev_key, or contains no reserved row.
func (k keyspace) storedRange(key, end []byte) (table.Range, error) {
	named := table.Range{Start: string(key), End: string(end)}
	switch {
	case len(key) == 0:
		return table.Range{}, refusal{rpctypes.ErrGRPCEmptyKey}
	case string(key) == compactRevKey && len(end) == 0:
		return table.Single(k.CompactRevKey()), nil
	case len(end) == 0:
		named = table.Single(named.Start)
	case string(end) == toEnd:
		named.End = ""
	}
	keys := k.Keyspace().StoredRange(named)
	keys.Start = max(keys.Start, table.FirstClientKey)
	return keys, nil
}

// storedKey returns the row of a key that a client may write.
func (k keyspace) storedKey(key []byte) (string, error) {
	keys, err := k.nonEmptyRange(key, nil, errReservedKey)
	return keys.Start, err
}

// nonEmptyRange is storedRange for a call that needs at least one key. If there is none, it returns ifEmpty.
func (k keyspace) nonEmptyRange(key, end []byte, ifEmpty error) (table.Range, error) {
	keys, err := k.storedRange(key, end)
	switch {
	case err != nil || !keys.Empty():
		return keys, err
	case k.Contains(keys):
		return keys, ifEmpty
	default:
		return keys, engine.ErrOutside
	}
}

func isVersioned(storedKey string) bool {
	return strings.HasPrefix(storedKey, table.CompactRevKeyPrefix)
}

// show returns a row as a client sees it, or nil for nil. The creation
// revision and the version are not stored, and so are zero.
func (k keyspace) show(row *table.Row) *mvccpb.KeyValue {
	if row == nil {
		return nil
	}
	shown := &mvccpb.KeyValue{Key: []byte(k.Keyspace().Named(row.Key)), Value: row.Value, ModRevision: int64(row.Revision), Lease: int64(row.TTL / time.Second)}
	if isVersioned(row.Key) {
		version, value, _ := bytes.Cut(row.Value, []byte(" "))
		shown.Key, shown.Value, shown.Version = []byte(compactRevKey), value, table.DecodeNumber(version)
	}
	return shown
}

func (k keyspace) showAll(rows []table.Row, keysOnly bool) (shown []*mvccpb.KeyValue) {
	for i := range rows {
		shown = append(shown, k.show(&rows[i]))
		if keysOnly {
			shown[i].Value = nil
		}
	}
	return shown
}
