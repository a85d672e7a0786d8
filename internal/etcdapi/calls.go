package etcdapi

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/engine"
)

// call is one gRPC call. It wraps the stream, and charges each message to its tenant.
type call struct {
	grpc.ServerStream
	ctx        context.Context
	server     *Server
	connection *connection
	tenant     *tenant
	keys       keyspace
	// manyRequests is set if the client streams them, and probesHealth if the call is etcdctl's check.
	manyRequests, probesHealth bool

	// request is charged until the call ends, and answer until the client has taken its message.
	request, answer budget.Claim
	// firstPages go out together with the next message.
	firstPages firstPages
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func (c *call) Context() context.Context { return c.ctx }

// method is a service's method, served as a stream.
type method struct {
	grpc.StreamDesc
	forAdministrators bool
}

func (m method) isUnary() bool { return !m.ClientStreams && !m.ServerStreams }

// register serves every method as a stream, which is the same on the wire. gRPC calls a
// unary handler only once the whole request is in memory, and is done with it before the answer has gone.
func (s *Server) register(service *grpc.ServiceDesc, services any) {
	streams := &grpc.ServiceDesc{ServiceName: service.ServiceName, HandlerType: service.HandlerType, Metadata: service.Metadata}
	add := func(stream grpc.StreamDesc) {
		m := method{stream, service == &pb.Auth_ServiceDesc}
		stream.Handler = func(_ any, stream grpc.ServerStream) error { return s.serveCall(m, services, stream) }
		streams.Streams = append(streams.Streams, stream)
	}
	for _, unary := range service.Methods {
		add(grpc.StreamDesc{StreamName: unary.MethodName, Handler: asStream(unary.Handler)})
	}
	for _, stream := range service.Streams {
		add(stream)
	}
	s.grpc.RegisterService(streams, services)
}

func asStream(unary grpc.MethodHandler) grpc.StreamHandler {
	return func(services any, stream grpc.ServerStream) error {
		c := stream.(*call)
		response, err := unary(services, c.ctx, c.RecvMsg, runWithKeys)
		if err != nil {
			return err
		}
		return c.SendMsg(response)
	}
}

func runWithKeys(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
	err = callOf(ctx).withKeys(ctx, func() error {
		response, err = handle(ctx, request)
		return err
	})
	return response, err
}

func (s *Server) serveCall(m method, services any, stream grpc.ServerStream) (err error) {
	client, _ := peer.FromContext(stream.Context())
	connection := client.AuthInfo.(*connection)
	// The connection may have closed already, and left its tenant.
	t, started := s.enter(connection.tenant.name), time.Now()
	defer s.leave(t)
	c := &call{
		ServerStream: stream, server: s, connection: connection, tenant: t, keys: keyspace{t.cluster.Load()},
		manyRequests: m.ClientStreams, request: t.memory.requests.NewClaim(), answer: t.memory.answers.NewClaim(),
	}
	c.ctx = context.WithValue(stream.Context(), callKey{}, c)
	if err = c.run(m, services); err != nil {
		err = c.toStatus(err)
	}
	t.metrics.CountCall(m.StreamName, status.Code(err).String())
	if m.isUnary() {
		t.metrics.TimeCall(m.StreamName, time.Since(started))
	}
	return err
}

func (c *call) run(m method, services any) error {
	t, open := c.tenant, c.tenant.streams
	if m.isUnary() {
		open = t.requests
	}
	switch {
	case c.keys.Cluster == nil:
		return badNameError{engine.CheckTenantName(c.connection.commonName())}
	case m.forAdministrators && !t.administers:
		return errNotAdministrator
	case !open.TryAcquire(1):
		return errTooMany
	}
	defer open.Release(1)
	standing := t.memory.standing.NewClaim()
	if !standing.TryResize(callBytes) {
		return errNoMemory
	}
	defer standing.Release()
	defer c.request.Release()
	defer c.answer.Release()
	defer c.firstPages.close()
	// A compressed copy of an answer would be memory that nobody is charged for.
	if err := grpc.SetSendCompressor(c.ctx, encoding.Identity); err != nil {
		return err
	}
	return m.Handler(services, c)
}
