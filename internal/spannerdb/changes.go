package spannerdb

import (
	"context"
	"fmt"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// The heartbeat is the shortest that Spanner documents.
const changesSQL = "SELECT ChangeRecord FROM READ_" + schema.ChangeStream +
	"(start_timestamp => @first, end_timestamp => @last, partition_token => @token, heartbeat_milliseconds => 1000)"

// Changes implements table.Client.
func (c *Client) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	statement := spanner.NewStatement(changesSQL)
	statement.Params["first"] = query.Start.Time()
	statement.Params["last"] = query.End.Time()
	statement.Params["token"] = spanner.NullString{StringVal: query.Partition, Valid: query.Partition != ""}
	ctx = context.WithValue(ctx, changeQueryKey{}, true)
	channel, release, err := c.channels.forQuery()
	if err != nil {
		return err
	}
	defer release()
	err = channel.spanner.Single().QueryWithOptions(ctx, statement, spanner.QueryOptions{RequestTag: "changes", Priority: priority(ctx)}).Do(func(row *spanner.Row) error {
		return VisitRecords(row.ColumnType(0), row.ColumnValue(0), visit)
	})
	if channel.isAboutTheRequest(ctx, err, codes.OutOfRange, codes.InvalidArgument, codes.NotFound, codes.FailedPrecondition) {
		return fmt.Errorf("%w: %w", table.ErrPartitionGone, err)
	}
	return channel.noteError(err)
}
