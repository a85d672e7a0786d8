package etcdapi

import (
	"bytes"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/table"
)

// compactRevKey is where apiservers agree on who compacts. It is the one key whose
// version is stored, and each tenant has its own.
const compactRevKey = "compact_rev_key"

// toEnd, as the end of a range, means that it has none.
const toEnd = "\x00"

var (
	errReservedKey = refuse(codes.InvalidArgument, "spannerstore reserves the keys that start with byte 0 or 1")
	errImporting   = refuse(codes.FailedPrecondition, "an import into this key prefix is unfinished: run the same `spannerstore import` again to complete it")
)

// storedRange returns the rows that a client's key and range end name.
//
// Invariant: the result lies within the tenant's prefix, or is its compact_rev_key,
// and holds no other reserved row.
func (t *tenant) storedRange(key, end []byte) (table.Range, error) {
	keys := table.Range{Start: string(key), End: string(end)}
	switch {
	case len(key) == 0:
		return table.Range{}, refusal{rpctypes.ErrGRPCEmptyKey}
	case keys.Start == compactRevKey && keys.End == "":
		return table.Single(table.CompactRevKeyPrefix + t.name), nil
	case keys.End == "":
		keys = table.Single(keys.Start)
	case keys.End == toEnd:
		keys.End = ""
	}
	if t.confined() && (!strings.HasPrefix(keys.Start, t.prefix) || keys.End == "" || keys.End > table.Prefix(t.prefix).End) {
		return table.Range{}, refusal{rpctypes.ErrGRPCPermissionDenied}
	}
	if t.guardImports && t.store.LastHeads().Importing(keys.Start) {
		return table.Range{}, errImporting
	}
	keys.Start = max(keys.Start, table.FirstClientKey)
	return keys, nil
}

// storedKey returns the row of a key that a client may write.
func (t *tenant) storedKey(key []byte) (string, error) {
	keys, err := t.storedRange(key, nil)
	if err == nil && keys.Empty() {
		err = errReservedKey
	}
	return keys.Start, err
}

func isVersioned(storedKey string) bool {
	return strings.HasPrefix(storedKey, table.CompactRevKeyPrefix)
}

func versionedValue(version int64, value []byte) []byte {
	return append(append(table.EncodeNumber(version), ' '), value...)
}

// keyValue returns a row as a client sees it, or nil for nil. The creation
// revision and the version are not stored, and so are zero.
func keyValue(row *table.Row) *mvccpb.KeyValue {
	if row == nil {
		return nil
	}
	shown := &mvccpb.KeyValue{Key: []byte(row.Key), Value: row.Value, ModRevision: int64(row.Revision), Lease: int64(row.TTL / time.Second)}
	if isVersioned(row.Key) {
		version, value, _ := bytes.Cut(row.Value, []byte(" "))
		shown.Key, shown.Value, shown.Version = []byte(compactRevKey), value, table.DecodeNumber(version)
	}
	return shown
}
