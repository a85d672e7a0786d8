package spannerdb

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
)

// trailerWait is how long a call that has been answered may outlive its caller.
const trailerWait = time.Second

// letAnsweredCallsEnd keeps a read that succeeded from being cancelled, which Spanner would count as
// an error. Its client returns at the last part of an answer, while the trailers are still on their way.
func letAnsweredCallsEnd(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	streamer grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	detached, cancel := detach(ctx)
	s := &answeredStream{}
	stop := context.AfterFunc(ctx, func() {
		switch {
		case s.answered.Load():
			time.AfterFunc(trailerWait, cancel)
		case errors.Is(ctx.Err(), context.Canceled):
			cancel()
		}
	})
	s.end = func() {
		stop()
		cancel()
	}
	var err error
	if s.ClientStream, err = streamer(detached, desc, conn, method, options...); err != nil {
		s.end()
		return nil, err
	}
	return s, nil
}

// detach keeps a context's values and its deadline.
func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, limited := ctx.Deadline(); limited {
		return context.WithDeadline(context.WithoutCancel(ctx), deadline)
	}
	return context.WithCancel(context.WithoutCancel(ctx))
}

type answeredStream struct {
	grpc.ClientStream
	answered atomic.Bool
	end      func()
}

func (s *answeredStream) RecvMsg(message any) error {
	if err := s.ClientStream.RecvMsg(message); err != nil {
		s.end()
		return err
	}
	if part, ok := message.(interface{ GetLast() bool }); ok && part.GetLast() {
		s.answered.Store(true)
	}
	return nil
}
