package check

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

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
	return transaction, rows, nil
}
