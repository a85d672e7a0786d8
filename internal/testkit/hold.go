package testkit

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Forever is an age that turns direct reads off.
const Forever = 1000 * time.Hour

// DelayDirectReads returns a client that answers no direct read until its commit is
// so old by this machine's clock, so that tests of the change stream prove something.
func DelayDirectReads(client table.Client, age time.Duration) table.Client {
	return delayingClient{client, age}
}

type delayingClient struct {
	table.Client
	age time.Duration
}

func (c delayingClient) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	if read.Tag == table.DirectReadTag && !pause.For(ctx, time.Until(read.At.Add(c.age).Time())) {
		return 0, ctx.Err()
	}
	return c.Client.Read(ctx, read, visit)
}
