package spannerdb

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// expiryShards spreads the expiry index, whose newest entries would otherwise
// all land on one split. It is part of the stored format.
const expiryShards = 16

const unsentBegin = "failed inline begin transaction"

// errNotCommitted stands for Spanner's second "not committed yet", which its client passes on as a success with no time.
var errNotCommitted = errors.New("the answer to a commit had no timestamp")

var writtenColumns = []string{"key", "value", "commit_time", "position", "manifest", "ttl_seconds", "expiry_shard", "expiry_hint"}

// transaction is statement-based because the client's ReadWriteTransaction runs
// its body again after some commits that succeeded.
type transaction struct {
	spanner *spanner.ReadWriteStmtBasedTransaction
}

// Begin implements table.Client.
func (c *Client) Begin(ctx context.Context, keys []string) (table.Transaction, []table.Row, error) {
	channel := c.channels.forCall()
	begun, err := spanner.NewReadWriteStmtBasedTransactionWithOptions(ctx, channel.spanner, spanner.TransactionOptions{
		BeginTransactionOption: spanner.InlinedBeginTransaction,
		IsolationLevel:         spannerpb.TransactionOptions_SERIALIZABLE,
		// No lock spans the round trip to this process, which may freeze.
		ReadLockMode:   spannerpb.TransactionOptions_ReadWrite_OPTIMISTIC,
		TransactionTag: "write",
		// Writes are in batches already. Left unset, Spanner may add a delay of its own.
		CommitOptions: spanner.CommitOptions{MaxCommitDelay: new(time.Duration)},
	})
	if err != nil {
		return nil, nil, err
	}
	var rows []table.Row
	read := begun.ReadWithOptions(ctx, schema.Table, keySet(keys), objectColumns, &spanner.ReadOptions{RequestTag: "write"})
	err = visitRows(read, func(row table.Row) error {
		rows = append(rows, row)
		return nil
	})
	if err != nil {
		// The client reports a call that it could not even send as ABORTED, with the cause only in the text.
		if _, cause, unsent := strings.Cut(spanner.ErrDesc(err), unsentBegin); unsent {
			return nil, nil, errors.New("beginning a transaction" + cause)
		}
		if spanner.ErrCode(err) != codes.Aborted {
			begun.Rollback(ctx)
		}
		return nil, nil, translateAbort(channel.noteError(err))
	}
	return transaction{begun}, rows, nil
}

func (t transaction) Commit(ctx context.Context, mutations []table.Mutation) (revision.Timestamp, error) {
	buffered := make([]*spanner.Mutation, len(mutations))
	for i := range mutations {
		buffered[i] = encodeMutation(&mutations[i])
	}
	if err := t.spanner.BufferWrite(buffered); err != nil {
		t.spanner.Rollback(ctx)
		return 0, err
	}
	at, err := t.spanner.Commit(ctx)
	if err == nil && at.IsZero() {
		return 0, errNotCommitted
	}
	return revision.FromTime(at), translateAbort(err)
}

func (t transaction) Rollback(ctx context.Context) { t.spanner.Rollback(ctx) }

func encodeMutation(m *table.Mutation) *spanner.Mutation {
	key := []byte(m.Key)
	if m.Delete {
		return spanner.Delete(schema.Table, spanner.Key{key})
	}
	value := m.Value
	if value == nil {
		value = []byte{} // A nil slice would be NULL.
	}
	expires := m.TTL > 0
	return spanner.InsertOrUpdate(schema.Table, writtenColumns, []any{
		key, value, spanner.CommitTimestamp, int64(m.Position), m.Manifest,
		spanner.NullInt64{Int64: int64(m.TTL / time.Second), Valid: expires},
		spanner.NullInt64{Int64: int64(crc32.ChecksumIEEE(key) % expiryShards), Valid: expires},
		spanner.NullInt64{Int64: int64(m.ExpiryHint), Valid: expires},
	})
}

func translateAbort(err error) error {
	if spanner.ErrCode(err) == codes.Aborted {
		return fmt.Errorf("%w: %w", table.ErrAborted, err)
	}
	return err
}
