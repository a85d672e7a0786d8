package spannerdb

import (
	"context"
	"fmt"
	"strconv"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// The heartbeat is the shortest that Spanner documents.
const changesSQL = "SELECT ChangeRecord FROM READ_" + schema.ChangeStream +
	"(start_timestamp => @first, end_timestamp => @last, partition_token => @token, heartbeat_milliseconds => 1000)"

type changeQueryKey struct{}

// Changes implements table.Client.
func (c *Client) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	statement := spanner.NewStatement(changesSQL)
	statement.Params["first"] = query.Start.Time()
	statement.Params["last"] = query.End.Time()
	statement.Params["token"] = spanner.NullString{StringVal: query.Partition, Valid: query.Partition != ""}
	ctx = context.WithValue(ctx, changeQueryKey{}, true)
	link, release, err := c.links.forQuery()
	if err != nil {
		return err
	}
	defer release()
	err = link.spanner.Single().QueryWithOptions(ctx, statement, spanner.QueryOptions{RequestTag: "changes"}).Do(func(row *spanner.Row) error {
		return VisitRecords(row.ColumnType(0), row.ColumnValue(0), visit)
	})
	if link.isAboutTheRequest(ctx, err, codes.OutOfRange, codes.InvalidArgument, codes.NotFound, codes.FailedPrecondition) {
		return fmt.Errorf("%w: %w", table.ErrPartitionGone, err)
	}
	return link.note(err)
}

// distinctResumeTokens lets the emulator's change records through as they come.
// It repeats one resume token, and the client holds rows back until the token
// changes. The emulator ignores tokens sent back, and repeated records do no harm.
func distinctResumeTokens(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := streamer(ctx, desc, conn, method, options...)
	if err != nil || ctx.Value(changeQueryKey{}) == nil {
		return stream, err
	}
	return &renumberedStream{ClientStream: stream}, nil
}

type renumberedStream struct {
	grpc.ClientStream
	received int64
}

func (s *renumberedStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		return err
	}
	if part, ok := message.(*spannerpb.PartialResultSet); ok {
		s.received++
		part.ResumeToken = nil
		if !part.GetChunkedValue() {
			part.ResumeToken = strconv.AppendInt(nil, s.received, 10)
		}
	}
	return nil
}
