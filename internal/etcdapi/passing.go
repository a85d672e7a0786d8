package etcdapi

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
)

const (
	// closedWait is how long a write is tried again while etcd is closed. Any cutover has switched or been undone by then.
	closedWait = 3 * cutover.ClosedLimit
	answerWait = time.Second
	// leaseWait bounds a question to an etcd that may have been switched off.
	leaseWait = 2 * time.Second
)

// asEtcdClient makes a call behave as it would on the client's own connection to etcd.
var asEtcdClient = []grpc.CallOption{grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32)}

// passing is the services of a replica whose cluster is moving from etcd. It passes calls on until the
// switch, and then leaves them to service. The member list stays its own, so that no client is led to etcd.
type passing struct {
	*service
	replica     *cutover.Replica
	kv          pb.KVClient
	watches     pb.WatchClient
	leases      pb.LeaseClient
	maintenance pb.MaintenanceClient
}

func newPassing(own *service, replica *cutover.Replica) *passing {
	etcd := replica.Etcd().Connection()
	return &passing{own, replica, pb.NewKVClient(etcd), pb.NewWatchClient(etcd), pb.NewLeaseClient(etcd), pb.NewMaintenanceClient(etcd)}
}

type (
	// etcdMethod and ownMethod answer the same call, from etcd and from Spanner.
	etcdMethod[Request, Response any] func(context.Context, Request, ...grpc.CallOption) (Response, error)
	ownMethod[Request, Response any]  func(context.Context, Request) (Response, error)

	withHeader interface{ GetHeader() *pb.ResponseHeader }
)

func (p *passing) hasSwitched() bool { return p.replica.Switched().Err() != nil }

// problem sends a client to another replica, if this one must not pass calls on.
func (p *passing) problem() error {
	if err := p.replica.Problem(); err != nil {
		return refuse(codes.Unavailable, err.Error())
	}
	return nil
}

// readEtcd runs a read on etcd, and reports whether its outcome stands. It does not once the cluster has moved,
// which only a look after the read can tell. If the switch comes first, it calls cancel, as etcd may never answer.
func (p *passing) readEtcd(ctx context.Context, cancel context.CancelFunc, read func() error) (stands bool, err error) {
	if p.hasSwitched() {
		return false, nil
	}
	if err := p.problem(); err != nil {
		return true, err
	}
	if err := callOf(ctx).answer.Await(ctx, rowBytes); err != nil {
		return true, err
	}
	stop := context.AfterFunc(p.replica.Switched(), cancel)
	readErr := read()
	stop()
	switch moved, err := p.replica.Moved(ctx); {
	case err != nil:
		return true, err
	case moved != nil:
		return false, nil
	case readErr != nil:
		return true, refusal{readErr}
	default:
		return true, nil
	}
}

func passRead[Request, Response any](ctx context.Context, p *passing, request Request, etcd etcdMethod[Request, Response], own ownMethod[Request, Response]) (response Response, err error) {
	passed, cancel := context.WithCancel(ctx)
	defer cancel()
	stands, err := p.readEtcd(ctx, cancel, func() (err error) {
		response, err = etcd(passed, request, asEtcdClient...)
		return err
	})
	if stands {
		return response, err
	}
	return own(ctx, request)
}

// passStream is passRead for an answer in several messages. The first fixes the revision of them all.
func passStream[Request, Response any](p *passing, request Request, client grpc.ServerStreamingServer[Response],
	etcd etcdMethod[Request, grpc.ServerStreamingClient[Response]], own func(Request, grpc.ServerStreamingServer[Response]) error) error {
	passed, cancel := context.WithCancel(client.Context())
	defer cancel()
	var source grpc.ServerStreamingClient[Response]
	var message *Response
	stands, err := p.readEtcd(client.Context(), cancel, func() (err error) {
		if source, err = etcd(passed, request, asEtcdClient...); err == nil {
			message, err = source.Recv()
		}
		return err
	})
	if !stands {
		return own(request, client)
	}
	for err == nil {
		if err := client.Send(message); err != nil {
			return err
		}
		if message, err = source.Recv(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return refusal{err}
		}
	}
	return err
}

// passWrite makes a write in exactly one store. It leaves etcd only if etcd has refused the write, or has taken it too late to count.
func passWrite[Request any, Response withHeader](ctx context.Context, p *passing, request Request, etcd etcdMethod[Request, Response], own ownMethod[Request, Response]) (none Response, _ error) {
	for started := time.Now(); ; p.replica.AwaitCutover(ctx) {
		if moved, err := p.replica.Moved(ctx); err != nil {
			return none, err
		} else if moved != nil {
			return own(ctx, request)
		}
		if err := p.problem(); err != nil {
			return none, err
		}
		response, err := outlastingCaller(ctx, request, etcd)
		if etcdsource.IsClosed(err) && time.Since(started) < closedWait {
			continue
		}
		if err != nil {
			return none, refusal{err}
		}
		// This process may have been frozen, while the cluster moved and its operator opened etcd again.
		moved, err := p.replica.Moved(ctx)
		if moved != nil && response.GetHeader().GetRevision() > moved.Revision {
			return own(ctx, request)
		}
		return response, err
	}
}

// outlastingCaller waits a little longer for etcd's answer than the client does. A cutover
// would take a write whose revision the replica never learnt for one that had gone straight to etcd.
func outlastingCaller[Request, Response any](ctx context.Context, request Request, etcd etcdMethod[Request, Response]) (Response, error) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(answerWait, cancel) })()
	return etcd(longer, request, asEtcdClient...)
}

func (p *passing) Range(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	return passRead(ctx, p, request, p.kv.Range, p.service.Range)
}

func (p *passing) RangeStream(request *pb.RangeRequest, stream pb.KV_RangeStreamServer) error {
	return passStream(p, request, stream, p.kv.RangeStream, p.service.RangeStream)
}

func (p *passing) Status(ctx context.Context, request *pb.StatusRequest) (*pb.StatusResponse, error) {
	return passRead(ctx, p, request, p.maintenance.Status, p.service.Status)
}

func (p *passing) Snapshot(request *pb.SnapshotRequest, stream pb.Maintenance_SnapshotServer) error {
	return passStream(p, request, stream, p.maintenance.Snapshot, p.service.Snapshot)
}

// Alarm lets no client raise or lift one.
func (p *passing) Alarm(ctx context.Context, request *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if request.Action != pb.AlarmRequest_GET {
		return p.service.Alarm(ctx, request)
	}
	return passRead(ctx, p, request, p.maintenance.Alarm, p.service.Alarm)
}

func (p *passing) DeleteRange(ctx context.Context, request *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	return passWrite(ctx, p, request, p.deleteOnEtcd, p.service.DeleteRange)
}

func (p *passing) deleteOnEtcd(ctx context.Context, request *pb.DeleteRangeRequest, options ...grpc.CallOption) (*pb.DeleteRangeResponse, error) {
	response, err := p.kv.DeleteRange(ctx, request, options...)
	if response.GetDeleted() > 0 {
		p.replica.NoteWrite(response.Header.GetRevision())
	}
	return response, err
}

func (p *passing) Compact(ctx context.Context, request *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	return passWrite(ctx, p, request, p.kv.Compact, p.service.Compact)
}

func (p *passing) Put(ctx context.Context, request *pb.PutRequest) (*pb.PutResponse, error) {
	return putAsTxn(ctx, request, p.Txn)
}

func (p *passing) Txn(ctx context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	return passWrite(ctx, p, request, p.txnOnEtcd, p.txnOnSpanner)
}

func (p *passing) txnOnEtcd(ctx context.Context, request *pb.TxnRequest, options ...grpc.CallOption) (*pb.TxnResponse, error) {
	response, err := p.kv.Txn(ctx, request, options...)
	if slices.ContainsFunc(response.GetResponses(), hasWritten) {
		p.replica.NoteWrite(response.Header.GetRevision())
	}
	return response, err
}

func hasWritten(op *pb.ResponseOp) bool {
	return op.GetResponsePut() != nil || op.GetResponseDeleteRange().GetDeleted() > 0
}

// txnOnSpanner asks etcd about a lease that the client got from etcd itself, as it has if a load balancer led it there a moment ago.
func (p *passing) txnOnSpanner(ctx context.Context, request *pb.TxnRequest) (*pb.TxnResponse, error) {
	for _, op := range slices.Concat(request.Success, request.Failure) {
		if put := op.GetRequestPut(); !isOwnLease(put.GetLease()) {
			limited, cancel := context.WithTimeout(ctx, leaseWait)
			if seconds, _ := p.replica.Etcd().GrantedSeconds(limited, put.Lease); seconds > 0 {
				put.Lease = seconds
			}
			cancel()
		}
	}
	return p.service.Txn(ctx, request)
}

func (p *passing) LeaseGrant(ctx context.Context, request *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	// This refuses what will be refused after the switch, and stores nothing.
	if _, err := p.service.LeaseGrant(ctx, request); err != nil {
		return nil, err
	}
	return passWrite(ctx, p, request, p.grantOnEtcd, p.service.LeaseGrant)
}

func (p *passing) grantOnEtcd(ctx context.Context, request *pb.LeaseGrantRequest, options ...grpc.CallOption) (*pb.LeaseGrantResponse, error) {
	ttl := max(request.TTL, 1)
	for {
		response, err := p.leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: newPassedLease(ttl), TTL: ttl}, options...)
		if !errors.Is(rpctypes.Error(err), rpctypes.ErrLeaseExist) {
			return response, err
		}
	}
}
