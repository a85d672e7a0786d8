package etcdapi

import (
	"errors"
	"time"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

const (
	// While others wait for the memory that a message uses, its client may take nothing for
	// stallLimit, and may take slowLimit in all. A leader loses its lease after ten seconds.
	stallLimit = 5 * time.Second
	slowLimit  = time.Minute
	// gRPC reports that it has freed a buffer only if the buffer has room for trackedBytes.
	trackedBytes = 1<<10 + 1
)

var errStalled = errors.New("it does not take its answers or events, and others wait for their memory")

// SendMsg implements grpc.ServerStream. It sends the first pages and the message as one, and
// returns once the client has taken that, or never will. The call's answer is then free again.
func (c *call) SendMsg(sent any) error {
	defer c.answer.Release()
	message := sent.(proto.Message)
	size, taken := proto.Size(message), make(chan struct{})
	pool := poolFor(size)
	buffer := pool.Get(max(size, trackedBytes))
	encoded, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend((*buffer)[:0], message)
	if err != nil {
		return err
	}
	*buffer = encoded
	c.answer.Shrink(int64(cap(encoded)) + c.firstPages.readingRoom())
	parts := append(c.firstPages.take(), mem.NewBuffer(buffer, onRelease(func() {
		pool.Put(buffer)
		close(taken)
	})))
	c.tenant.metrics.SentBytes.Add(float64(parts.Len()))
	charged := parts.Len() > smallMessage
	if err := c.ServerStream.SendMsg(parts); err != nil {
		return refusal{err}
	}
	c.awaitTaken(taken, charged)
	return nil
}

// poolFor spares large messages gRPC's pool, which rounds them up to a megabyte or more.
func poolFor(size int) mem.BufferPool {
	if size > 32<<10 {
		return mem.NopBufferPool{}
	}
	return mem.DefaultBufferPool()
}

// awaitTaken outlasts the call's context, as gRPC keeps a cancelled call's message while the network is blocked.
func (c *call) awaitTaken(taken <-chan struct{}, charged bool) {
	conn, started := c.connection, time.Now()
	looks := time.NewTicker(stallLimit)
	defer looks.Stop()
	for written := conn.written.Load(); ; written = conn.written.Load() {
		select {
		case <-taken:
			return
		case <-conn.closed:
			return
		case <-looks.C:
		}
		cancelled := c.ctx.Err() != nil
		stalled := conn.written.Load()-written < windowBytes || time.Since(started) >= slowLimit
		switch {
		case cancelled && !conn.writing.Load():
			// gRPC drops a message without a word if it comes just as its call ends.
			return
		case stalled && (cancelled || charged && c.tenant.memory.answers.Contended()):
			conn.drop(reasonStalled, errStalled)
		}
	}
}

// onRelease is the pool of one buffer, and hears when gRPC has done with it.
type onRelease func()

func (onRelease) Get(length int) *[]byte { return new(make([]byte, length)) }

func (f onRelease) Put(*[]byte) { f() }

// codec passes on the bytes that SendMsg has encoded.
type codec struct{}

func (codec) Name() string { return "proto" }

func (codec) Marshal(encoded any) (mem.BufferSlice, error) { return encoded.(mem.BufferSlice), nil }

// Unmarshal is never called, as RecvMsg decodes requests itself.
func (codec) Unmarshal(mem.BufferSlice, any) error { return errors.ErrUnsupported }
