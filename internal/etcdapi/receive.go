package etcdapi

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/spannerstore/spannerstore/internal/budget"
)

const (
	// arrivalLimit is how long a request that holds memory may take to arrive.
	arrivalLimit = 20 * time.Second
	// mostParts is more messages than etcd's 128 operations in each list of a transaction make.
	mostParts = 1000
)

var errSlowRequest = fmt.Errorf("a request took over %s to arrive", arrivalLimit)

// wire is gRPC's own stream. Only through it can a message's length be learned before the message is let in.
type wire interface {
	ReadMessageHeader(header []byte) error
	Read(length int) (mem.BufferSlice, error)
}

// RecvMsg implements grpc.ServerStream.
func (c *call) RecvMsg(message any) error {
	in, ok := grpc.ServerTransportStreamFromContext(c.ctx).(wire)
	if !ok {
		// A program may link a version of gRPC that this was not written for. Its requests are then not charged.
		return c.ServerStream.RecvMsg(message)
	}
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
		// It is there twice while it is decoded.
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

// partsLeft subtracts the messages within one from left. Each can take two bytes on the wire, and a hundred once it is decoded.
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

// codec passes on the bytes that SendMsg has encoded.
type codec struct{}

func (codec) Name() string { return "proto" }

func (codec) Marshal(encoded any) (mem.BufferSlice, error) { return encoded.(mem.BufferSlice), nil }

func (codec) Unmarshal(data mem.BufferSlice, message any) error {
	return decode(data.Materialize(), message.(proto.Message))
}
