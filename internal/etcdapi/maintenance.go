package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/usage"
)

const (
	// version is that of the protocol. Kubernetes turns features off below 3.5.13,
	// and kubeadm refuses one below 3.5.24.
	version        = "3.7.0"
	snapshotChunks = 64 << 10
	// sizeWait is short because an apiserver that is starting waits for Status.
	sizeWait = 500 * time.Millisecond
)

// Status shows each replica as the leader of a cluster of one.
func (s *service) Status(ctx context.Context, _ *pb.StatusRequest) (*pb.StatusResponse, error) {
	c := callOf(ctx)
	var used usage.Report
	if !s.backend.NoSize {
		ctx, cancel := context.WithTimeout(ctx, sizeWait)
		defer cancel()
		used = c.keys.Usage(ctx)
	}
	// etcd never reports zero, and etcdctl divides by the size.
	size := max(used.Bytes, 1)
	response := &pb.StatusResponse{
		Header: s.lastHeader(), Version: version, DbSize: size, DbSizeInUse: size, DbSizeQuota: used.Quota.Bytes, Leader: s.memberID, RaftTerm: 1,
	}
	if err := s.backend.Servable(); err != nil {
		response.Errors = []string{c.explain(err)}
	}
	return response, nil
}

// Compact raises the database's floor, or for a confined tenant only its own.
func (s *service) Compact(ctx context.Context, request *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if err := callOf(ctx).keys.Compact(ctx, revision.Revision(request.Revision)); err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: s.lastHeader()}, nil
}

// MemberList has only this replica, which knows no other.
func (s *service) MemberList(context.Context, *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	self := &pb.Member{ID: s.memberID, Name: s.options.Name, ClientURLs: s.options.ClientURLs}
	return &pb.MemberListResponse{Header: s.header(0), Members: []*pb.Member{self}}, nil
}

// Alarm lists none. Passing a quota raises none, and there are no members that could disagree.
func (s *service) Alarm(_ context.Context, request *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if request.Action != pb.AlarmRequest_GET {
		return nil, unimplemented("raising or clearing an alarm")
	}
	return &pb.AlarmResponse{Header: s.lastHeader()}, nil
}

// Snapshot exports the tenant's keys to a temporary file, and sends that.
func (s *service) Snapshot(_ *pb.SnapshotRequest, stream pb.Maintenance_SnapshotServer) (err error) {
	ctx := stream.Context()
	c := callOf(ctx)
	if s.options.Export == nil {
		return unimplemented("snapshots here; use `spannerstore export`")
	}
	if !c.tenant.snapshots.TryAcquire(1) {
		return errTooMany
	}
	defer c.tenant.snapshots.Release(1)
	// Export reads as an operator does, whatever the record says. So the tenant must be
	// allowed to read before and after it, and be in the same life.
	var life revision.Revision
	if err := c.withKeys(ctx, func() (err error) {
		life, err = c.keys.Life(ctx)
		return err
	}); err != nil {
		return err
	}
	if err := c.answer.Await(ctx, snapshotBytes); err != nil {
		return err
	}
	directory, err := os.MkdirTemp("", "spannerstore-snapshot-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(directory)) }()
	path := filepath.Join(directory, "snapshot.db")
	if err := s.options.Export(ctx, c.keys.Prefix(), path); err != nil {
		return err
	}
	if now, err := c.keys.Life(ctx); err != nil || now != life {
		return cmp.Or(err, engine.ErrKeysMoved)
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
