package check

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

const rollbackTimeout = time.Second

// newCommitter returns a store that calls pause between each transaction's read and its commit.
func newCommitter(client table.Client, database string, pause func()) *kv.Store {
	return kv.New(pausingClient{client, pause}, kv.Options{Database: database})
}

type pausingClient struct {
	table.Client
	pause func()
}

func (c pausingClient) Begin(ctx context.Context, keys []string) (table.Transaction, []table.Row, error) {
	transaction, rows, err := c.Client.Begin(ctx, keys)
	if err != nil {
		return nil, nil, err
	}
	c.pause()
	return tidyTransaction{transaction}, rows, nil
}

// tidyTransaction is rolled back even as its store closes, which a check's does right
// after a write that had nothing to do. On the emulator an open one would block DDL.
type tidyTransaction struct{ table.Transaction }

func (t tidyTransaction) Rollback(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	t.Transaction.Rollback(ctx)
}
