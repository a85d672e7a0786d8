package spannerdb

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/pause"
)

const leastPushback = 100 * time.Millisecond

// heedPushback waits for as long as Spanner Omni asks. Its client sends a refused read again at once, and for ever.
func heedPushback(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := streamer(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, err
	}
	return &heedingStream{stream, ctx}, nil
}

type heedingStream struct {
	grpc.ClientStream
	// caller outlives the stream's own context.
	caller context.Context
}

func (s *heedingStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if status.Code(err) == codes.ResourceExhausted {
		asked, _ := spanner.ExtractRetryDelay(err)
		pause.For(s.caller, max(asked, leastPushback))
	}
	return err
}
