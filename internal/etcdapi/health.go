package etcdapi

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

const healthPoll = time.Second

// health is gRPC's health service. As on etcd, it knows only the server as a whole, whose name is empty.
type health struct {
	healthpb.UnimplementedHealthServer
	server *Server
}

func servingStatus(problem error) healthpb.HealthCheckResponse_ServingStatus {
	if problem != nil {
		return healthpb.HealthCheckResponse_NOT_SERVING
	}
	return healthpb.HealthCheckResponse_SERVING
}

// Check answers as /readyz does.
func (h *health) Check(ctx context.Context, request *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	if request.Service != "" {
		return nil, refuse(codes.NotFound, "unknown service")
	}
	return &healthpb.HealthCheckResponse{Status: servingStatus(h.server.ready(ctx))}, nil
}

// Watch reports each change. It asks Spanner nothing, however many clients watch.
func (h *health) Watch(request *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	s, sent := h.server, healthpb.HealthCheckResponse_UNKNOWN
	for {
		draining, now := s.draining.Err() != nil, servingStatus(s.servable())
		if request.Service != "" {
			now = healthpb.HealthCheckResponse_SERVICE_UNKNOWN
		}
		if now != sent {
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: now}); err != nil {
				return err
			}
			sent = now
		}
		if draining {
			return refusal{rpctypes.ErrGRPCStopped}
		}
		select {
		case <-stream.Context().Done():
			return stream.Context().Err()
		case <-s.draining.Done():
		case <-time.After(healthPoll):
		}
	}
}
