package etcdapi

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/spannerstore/spannerstore/internal/budget"
)

const (
	// arrivalLimit is how long a request that has been charged may take to arrive.
	arrivalLimit = 20 * time.Second
	// mostParts limits the messages nested in a request. It allows etcd's 128 operations in each list of a transaction.
	mostParts = 1000
)

var errSlowRequest = fmt.Errorf("a request took over %s to arrive", arrivalLimit)

// wire is the part of gRPC's private stream that gives a message's length before the message is
// read. No public interface does, and without it a request could not be charged before it is in memory.
type wire interface {
	ReadMessageHeader(header []byte) error
	Read(length int) (mem.BufferSlice, error)
}

// checkGRPC fails if the program is linked with a version of gRPC whose stream is
// no wire. Only a handler sees that stream, so it makes one call within the process.
func checkGRPC() error {
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		if _, ok := grpc.ServerTransportStreamFromContext(stream.Context()).(wire); !ok {
			return errors.New("its streams do not give a request's length; use the version in spannerstore's go.mod")
		}
		return stream.SendMsg(&emptypb.Empty{})
	}))
	listener := bufconn.Listen(smallMessage)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It fails only by being stopped.
	defer serving.Wait()
	defer server.Stop()
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	client, err := grpc.NewClient("passthrough:///memory", grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer client.Close()
	if err := client.Invoke(context.Background(), "/spannerstore/Check", &emptypb.Empty{}, &emptypb.Empty{}); err != nil {
		return fmt.Errorf("the etcd endpoint cannot run on gRPC %s: %w", grpc.Version, err)
	}
	return nil
}

// RecvMsg implements grpc.ServerStream.
func (c *call) RecvMsg(message any) error {
	in := grpc.ServerTransportStreamFromContext(c.ctx).(wire) // Serve has checked this.
	if c.manyRequests {
		claim := c.tenant.memory.requests.NewClaim()
		defer claim.Release()
		return c.receive(in, &claim, windowBytes, message.(proto.Message))
	}
	if err := c.receive(in, &c.request, c.server.options.MaxRequestBytes, message.(proto.Message)); err != nil {
		return err
	}
	// Anything more would lie unread for as long as the call lasts.
	if err := in.ReadMessageHeader(make([]byte, 1)); !errors.Is(err, io.EOF) {
		return refuse(codes.InvalidArgument, "the call has more than one request")
	}
	return nil
}

func (c *call) receive(in wire, claim *budget.Claim, most int, message proto.Message) error {
	var header [5]byte
	if err := in.ReadMessageHeader(header[:]); errors.Is(err, io.EOF) && c.manyRequests {
		return io.EOF
	} else if err != nil {
		return refusal{err}
	}
	compressed, size := header[0] != 0, int64(binary.BigEndian.Uint32(header[1:]))
	switch {
	case compressed:
		return unimplemented("a compressed request")
	case size > int64(most):
		return errTooLarge
	case size > smallMessage:
		// It is in memory twice while it is decoded.
		if err := c.awaitUnread(claim, 2*size); err != nil {
			return err
		}
		defer claim.Shrink(size)
		defer time.AfterFunc(arrivalLimit, func() { c.connection.drop(reasonStalled, errSlowRequest) }).Stop()
	}
	data, err := in.Read(int(size))
	if err != nil {
		return refusal{err}
	}
	c.tenant.metrics.ReceivedBytes.Add(float64(size))
	whole := data.MaterializeToBuffer(poolFor(int(size)))
	data.Free()
	defer whole.Free()
	return decode(whole.ReadOnlyData(), message)
}

// awaitUnread waits for a claim while the request is still arriving.
func (c *call) awaitUnread(claim *budget.Claim, bytes int64) error {
	if claim.TryResize(bytes) {
		return nil
	}
	return c.whileUnread(func() error { return claim.Await(c.ctx, bytes) })
}

// whileUnread charges for what the client can send during a wait.
func (c *call) whileUnread(wait func() error) error {
	window := c.tenant.memory.standing.NewClaim()
	if !window.TryResize(windowBytes) {
		return errNoMemory
	}
	defer window.Release()
	return wait()
}

func decode(data []byte, message proto.Message) error {
	if partsLeft(data, message.ProtoReflect().Descriptor(), mostParts) < 0 {
		return errTooLarge
	}
	if err := (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(data, message); err != nil {
		return refuse(codes.InvalidArgument, "the request is malformed: "+err.Error())
	}
	return nil
}

// partsLeft subtracts the number of nested messages from left. Each can take two bytes on the wire, and a hundred once it is decoded.
func partsLeft(data []byte, message protoreflect.MessageDescriptor, left int) int {
	for len(data) > 0 && left >= 0 {
		number, kind, length := protowire.ConsumeField(data)
		if length < 0 {
			break
		}
		if field := message.Fields().ByNumber(number); kind == protowire.BytesType && field != nil && field.Message() != nil {
			_, _, tagLength := protowire.ConsumeTag(data)
			part, _ := protowire.ConsumeBytes(data[tagLength:])
			left = partsLeft(part, field.Message(), left-1)
		}
		data = data[length:]
	}
	return left
}
