package spannerdb

import (
	"context"
	"fmt"
	"strconv"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
	err = link.spanner.Single().QueryWithOptions(ctx, statement, spanner.QueryOptions{RequestTag: "changes", Priority: priority(ctx)}).Do(func(row *spanner.Row) error {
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
	// midValue is set while a value is incomplete. Nearly every part of a large result ends so.
	midValue bool
}

func (s *renumberedStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if code := status.Code(err); s.midValue && (code == codes.Unavailable || code == codes.ResourceExhausted || code == codes.Internal) {
		// The client would resume, and join the half that it has to the start of the new result.
		return status.Errorf(codes.Unknown, "the stream broke inside a value: %v", err)
	}
	if part, ok := message.(*spannerpb.PartialResultSet); ok && err == nil {
		s.received++
		s.midValue = part.GetChunkedValue()
		part.ResumeToken = strconv.AppendInt(nil, s.received, 10)
	}
	return err
}
