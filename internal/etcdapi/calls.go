package etcdapi

import (
	"context"
	"path"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

type tenantKey struct{}

// tenantOf returns the tenant of a call that has been admitted.
func tenantOf(ctx context.Context) *tenant { return ctx.Value(tenantKey{}).(*tenant) }

func (s *Server) admitRequest(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
	t, err := s.identify(ctx)
	if err != nil {
		return nil, err
	}
	started, method, size := time.Now(), path.Base(info.FullMethod), proto.Size(request.(proto.Message))
	t.metrics.ReceivedBytes.Add(float64(size))
	defer func() {
		t.metrics.CountCall(method, status.Code(err).String())
		t.metrics.TimeCall(method, time.Since(started))
	}()
	if size > s.options.MaxRequestBytes {
		return nil, rpctypes.ErrGRPCRequestTooLarge
	}
	if !t.requests.TryAcquire(1) {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	defer t.requests.Release(1)
	if !t.requestBytes.TryAcquire(int64(size)) {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	defer t.requestBytes.Release(int64(size))

	if response, err = handle(context.WithValue(ctx, tenantKey{}, t), request); err != nil {
		return nil, t.toStatus(ctx, err)
	}
	t.metrics.SentBytes.Add(float64(proto.Size(response.(proto.Message))))
	return response, nil
}

func (s *Server) admitStream(services any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) (err error) {
	ctx := stream.Context()
	t, err := s.identify(ctx)
	if err != nil {
		return err
	}
	defer func() { t.metrics.CountCall(path.Base(info.FullMethod), status.Code(err).String()) }()
	if !t.streams.TryAcquire(1) {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	defer t.streams.Release(1)
	if err := handle(services, &meteredStream{stream, context.WithValue(ctx, tenantKey{}, t), t}); err != nil {
		return t.toStatus(ctx, err)
	}
	return nil
}

type meteredStream struct {
	grpc.ServerStream
	ctx    context.Context
	tenant *tenant
}

func (m *meteredStream) Context() context.Context { return m.ctx }

func (m *meteredStream) SendMsg(message any) error {
	m.tenant.metrics.SentBytes.Add(float64(proto.Size(message.(proto.Message))))
	return m.ServerStream.SendMsg(message)
}

func (m *meteredStream) RecvMsg(message any) error {
	if err := m.ServerStream.RecvMsg(message); err != nil {
		return err
	}
	m.tenant.metrics.ReceivedBytes.Add(float64(proto.Size(message.(proto.Message))))
	return nil
}
