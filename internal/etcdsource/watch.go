package etcdsource

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	progressInterval = 100 * time.Millisecond
	// watchSilence is how long a watch may leave every request for progress unanswered.
	watchSilence = 15 * time.Second
)

var (
	// ErrCompacted means that the source dropped a revision that was still needed.
	ErrCompacted = errors.New("etcd compacted revision")
	errSilent    = errors.New("etcd has stopped answering a watch")
)

// Visitor is given changes, and the revision up to which they are complete.
type Visitor func(events []*mvccpb.Event, upTo int64) (done bool, err error)

// Watch passes on the changes under prefix after a revision, until visit says that it is done.
func (r *Reader) Watch(ctx context.Context, prefix string, after int64, visit Visitor) error {
	return r.watch(ctx, prefix, after, false, visit)
}

// watch uses the bare stream. The client's own watch buffers without bound, and
// reconnects without saying so, perhaps to an etcd that has been restored from a backup.
func (r *Reader) watch(ctx context.Context, prefix string, after int64, withPrevious bool, visit Visitor) error {
	var asker sync.WaitGroup
	defer asker.Wait()
	ctx, cancel := context.WithCancelCause(clientv3.WithRequireLeader(ctx))
	defer cancel(nil)
	watchdog := time.AfterFunc(watchSilence, func() { cancel(errSilent) })
	defer watchdog.Stop()
	failed := func(err error) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return fmt.Errorf("watching etcd: %w", err)
	}

	stream, err := etcdserverpb.NewWatchClient(r.client.ActiveConnection()).Watch(ctx, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return failed(err)
	}
	// It starts one revision early, as etcd reports no progress to a watch from the future.
	err = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: &etcdserverpb.WatchCreateRequest{
		Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: after, PrevKv: withPrevious, ProgressNotify: true,
	}}})
	if err != nil {
		return failed(err)
	}
	upTo := after
	for {
		response, err := stream.Recv()
		switch {
		case err != nil:
			return failed(err)
		case response.CompactRevision != 0:
			return fmt.Errorf("%w %d before its changes were read", ErrCompacted, upTo)
		case response.Canceled:
			return fmt.Errorf("etcd ended the watch: %s", response.CancelReason)
		case response.Created:
			asker.Go(func() { askForProgress(ctx, stream) })
			continue
		}
		events := response.Events
		if len(events) == 0 {
			upTo = max(upTo, response.Header.GetRevision())
		} else {
			upTo = max(upTo, events[len(events)-1].Kv.ModRevision)
		}
		for len(events) > 0 && events[0].Kv.ModRevision <= after {
			events = events[1:]
		}
		watchdog.Stop()
		if done, err := visit(events, upTo); done || err != nil {
			return err
		}
		watchdog.Reset(watchSilence)
	}
}

// askForProgress repeats its request, as etcd ignores one from a watch that is behind.
func askForProgress(ctx context.Context, stream etcdserverpb.Watch_WatchClient) {
	request := &etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{ProgressRequest: &etcdserverpb.WatchProgressRequest{}}}
	wait.UntilWithContext(ctx, func(context.Context) {
		_ = stream.Send(request) // Recv reports a broken stream.
	}, progressInterval)
}

// CheckFollowable refuses the releases of etcd that can report progress past events which they have not sent yet.
func (r *Reader) CheckFollowable(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	status, err := etcdserverpb.NewMaintenanceClient(r.client.ActiveConnection()).Status(ctx, &etcdserverpb.StatusRequest{})
	if err != nil {
		return fmt.Errorf("asking etcd for its version: %w", err)
	}
	if !progressFollowsEvents(status.Version) {
		return fmt.Errorf("following needs etcd 3.4.31, 3.5.13 or later, and this is %q; upgrade it, or stop the apiservers and import without --follow", status.Version)
	}
	return nil
}

func progressFollowsEvents(release string) bool {
	v, err := version.ParseGeneric(release)
	if err != nil {
		return false
	}
	if v.Major() == 3 && v.Minor() == 4 {
		return v.Patch() >= 31
	}
	return v.AtLeast(version.MustParseGeneric("3.5.13"))
}
