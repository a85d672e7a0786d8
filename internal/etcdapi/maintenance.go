package etcdapi

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// version is that of the protocol. Kubernetes turns features off below 3.5.13,
	// and kubeadm refuses one below 3.5.24.
	version        = "3.7.0"
	snapshotChunks = 64 << 10
)

// Status shows each replica as the leader of a cluster of one.
func (s *service) Status(ctx context.Context, _ *pb.StatusRequest) (*pb.StatusResponse, error) {
	t := tenantOf(ctx)
	size := s.sizeOf(ctx, t)
	response := &pb.StatusResponse{Header: s.lastHeader(), Version: version, DbSize: size, DbSizeInUse: size, Leader: s.memberID, RaftTerm: 1}
	if err := s.backend.Servable(); err != nil {
		response.Errors = []string{t.explain(err)}
	}
	return response, nil
}

// MemberList has only this replica, which knows no other.
func (s *service) MemberList(context.Context, *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	self := &pb.Member{ID: s.memberID, Name: s.options.Name, ClientURLs: s.options.ClientURLs}
	return &pb.MemberListResponse{Header: s.header(0), Members: []*pb.Member{self}}, nil
}

// Alarm lists none, as there is no quota to pass and no copy to diverge.
func (s *service) Alarm(_ context.Context, request *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if request.Action != pb.AlarmRequest_GET {
		return nil, unimplemented("raising or clearing an alarm")
	}
	return &pb.AlarmResponse{Header: s.lastHeader()}, nil
}

// Snapshot exports the tenant's keys to a temporary file, and sends that.
func (s *service) Snapshot(_ *pb.SnapshotRequest, stream pb.Maintenance_SnapshotServer) (err error) {
	t := tenantOf(stream.Context())
	if s.options.Export == nil {
		return unimplemented("snapshots here; use `spannerstore export`")
	}
	if !t.snapshots.TryAcquire(1) {
		return refusal{rpctypes.ErrGRPCRequestTooManyRequests}
	}
	defer t.snapshots.Release(1)
	directory, err := os.MkdirTemp("", "spannerstore-snapshot-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(directory)) }()
	path := filepath.Join(directory, "snapshot.db")
	if err := s.options.Export(stream.Context(), t.prefix, path); err != nil {
		return err
	}
	return sendFile(path, stream)
}

func sendFile(path string, stream pb.Maintenance_SnapshotServer) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	for left := info.Size(); left > 0; {
		chunk := make([]byte, min(left, snapshotChunks))
		if _, err := io.ReadFull(file, chunk); err != nil {
			return err
		}
		left -= int64(len(chunk))
		if err := stream.Send(&pb.SnapshotResponse{RemainingBytes: uint64(left), Blob: chunk, Version: version}); err != nil {
			return err
		}
	}
	return nil
}
