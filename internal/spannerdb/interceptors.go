package spannerdb

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/pause"
)

// The interceptors in this file make up for what Spanner's client does with a streaming call.

const (
	// trailerWait is how long a call that has been answered may outlive its caller.
	trailerWait     = time.Second
	leastRetryDelay = 100 * time.Millisecond
)

// filteredStream passes the outcome of each receive through filter.
type filteredStream struct {
	grpc.ClientStream
	filter func(message any, err error) error
}

func (s filteredStream) RecvMsg(message any) error {
	return s.filter(message, s.ClientStream.RecvMsg(message))
}

// letAnsweredCallsEnd keeps a read that succeeded from being cancelled, which Spanner would count as
// an error. Its client returns at the last part of an answer, while the trailers are still on their way.
func letAnsweredCallsEnd(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if err := ctx.Err(); err != nil {
		// The cancellation would reach the detached context too late to keep the call from being sent.
		return nil, status.FromContextError(err).Err()
	}
	detached, cancel := detach(ctx)
	var answered atomic.Bool
	stop := context.AfterFunc(ctx, func() {
		switch {
		case answered.Load():
			time.AfterFunc(trailerWait, cancel)
		case errors.Is(ctx.Err(), context.Canceled):
			cancel()
		}
	})
	filter := func(message any, err error) error {
		if err != nil {
			stop()
			cancel()
		} else if part, ok := message.(interface{ GetLast() bool }); ok && part.GetLast() {
			answered.Store(true)
		}
		return err
	}
	stream, err := streamer(detached, desc, conn, method, options...)
	if err != nil {
		return nil, filter(nil, err)
	}
	return filteredStream{stream, filter}, nil
}

// detach keeps a context's values and its deadline.
func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, limited := ctx.Deadline(); limited {
		return context.WithDeadline(context.WithoutCancel(ctx), deadline)
	}
	return context.WithCancel(context.WithoutCancel(ctx))
}

// waitBeforeRetries waits for as long as an overloaded Spanner Omni asks. Its client sends a refused read again at once, and for ever.
func waitBeforeRetries(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := streamer(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, err
	}
	return filteredStream{stream, func(_ any, err error) error {
		if status.Code(err) == codes.ResourceExhausted {
			asked, _ := spanner.ExtractRetryDelay(err)
			pause.For(ctx, max(asked, leastRetryDelay))
		}
		return err
	}}, nil
}

// changeQueryKey marks the context of a change-stream query.
type changeQueryKey struct{}

// distinctResumeTokens lets the emulator's change records through as they come.
// It repeats one resume token, and the client delays rows until the token
// changes. The emulator ignores tokens sent back, and repeated records do no harm.
func distinctResumeTokens(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := streamer(ctx, desc, conn, method, options...)
	if err != nil || ctx.Value(changeQueryKey{}) == nil {
		return stream, err
	}
	return withDistinctTokens(stream), nil
}

func withDistinctTokens(stream grpc.ClientStream) grpc.ClientStream {
	// Nearly every part of a large result ends inside a value.
	received, insideValue := int64(0), false
	return filteredStream{stream, func(message any, err error) error {
		if code := status.Code(err); insideValue && (code == codes.Unavailable || code == codes.ResourceExhausted || code == codes.Internal) {
			// The client would resume, and join the half that it has to the start of the new result.
			return status.Errorf(codes.Unknown, "the stream broke inside a value: %v", err)
		}
		if part, ok := message.(*spannerpb.PartialResultSet); ok && err == nil {
			received++
			insideValue = part.GetChunkedValue()
			part.ResumeToken = strconv.AppendInt(nil, received, 10)
		}
		return err
	}}
}
