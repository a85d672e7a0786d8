package etcdapi

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
)

var errMoved = refuse(codes.Unavailable, "the cluster has moved from etcd to Spanner")

// Watch joins the client's stream to one on etcd, and ends it at the switch. etcd's client then resumes
// each watch at one of etcd's revisions, and is told that this has been compacted.
func (p *passing) Watch(stream pb.Watch_WatchServer) error {
	if moved, _ := p.replica.Moved(stream.Context()); moved != nil {
		return p.service.Watch(stream)
	}
	return p.runWatchStream(stream, func(ctx context.Context, w *watchStream) requestServer {
		w.running.Go(func() {
			select {
			case <-p.replica.Switched().Done():
				w.fail(errMoved)
			case <-ctx.Done():
			}
		})
		if len(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)) > 0 {
			ctx = clientv3.WithRequireLeader(ctx)
		}
		source, err := p.watches.Watch(ctx, asEtcdClient...)
		if err != nil {
			w.failOver(err)
			return func(context.Context, *pb.WatchRequest) error { return err }
		}
		w.running.Go(func() { w.passResponses(source) })
		return func(_ context.Context, request *pb.WatchRequest) error {
			_ = source.Send(request) // Recv reports a broken stream, with its cause.
			return nil
		}
	})
}

func (w *watchStream) passResponses(source pb.Watch_WatchClient) {
	for {
		response, err := source.Recv()
		switch {
		case errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader):
			// The client has asked to hear of this.
			w.fail(refusal{err})
			return
		case err != nil:
			w.failOver(err)
			return
		case response.Created:
			w.connection.watchFailures.Store(0)
		}
		w.send(response)
	}
}
