package etcdsource

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Write is a client's put or delete of a key.
type Write struct {
	Key      string
	Revision int64
}

// isWrite takes every delete of a key with a lease for an expiry. The event must have its previous value.
func isWrite(event *mvccpb.Event) bool {
	return event.Type == mvccpb.PUT || event.PrevKv.GetLease() == 0
}

// WritesSince counts the writes under prefix from just after a revision until now,
// and returns the revision that it has counted to. An expiry is no write.
func (r *Reader) WritesSince(ctx context.Context, prefix string, after int64) (writes, countedTo int64, err error) {
	now, err := r.Now(ctx)
	if err != nil || now.revision <= after {
		return 0, after, err
	}
	err = now.ChangesAfter(ctx, prefix, after, func(event *mvccpb.Event) {
		if isWrite(event) {
			writes++
		}
	})
	return writes, now.revision, err
}

// ChangesAfter visits the changes under prefix from just after a revision up to the reader's own, each with its previous value.
func (r *Reader) ChangesAfter(ctx context.Context, prefix string, after int64, visit func(*mvccpb.Event)) error {
	if r.revision <= after {
		return nil
	}
	return r.watch(ctx, prefix, after, true, func(events []*mvccpb.Event, upTo int64) (bool, error) {
		for _, event := range events {
			if event.Kv.ModRevision <= r.revision {
				visit(event)
			}
		}
		return upTo >= r.revision, nil
	})
}

// Listen returns the writes under prefix from now on, for a time.
func (r *Reader) Listen(ctx context.Context, prefix string, period time.Duration) (writes []Write, _ error) {
	now, err := r.Now(ctx)
	if err != nil {
		return nil, err
	}
	err = r.watch(ctx, prefix, now.revision, true, func(events []*mvccpb.Event, _ int64) (bool, error) {
		for _, event := range events {
			// A compaction can take the previous value away, and nothing then tells an expiry.
			if isWrite(event) && (event.Type == mvccpb.PUT || event.PrevKv != nil) {
				writes = append(writes, Write{string(event.Kv.Key), event.Kv.ModRevision})
			}
		}
		return time.Since(now.seen) >= period, nil
	})
	return writes, err
}

// LastWrites returns that of each key under a prefix. The keys must be few.
func (r *Reader) LastWrites(ctx context.Context, prefix string) (writes []Write, _ error) {
	response, err := r.get(ctx, prefix, r.readAt(), clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	for _, kv := range response.Kvs {
		writes = append(writes, Write{string(kv.Key), kv.ModRevision})
	}
	return writes, nil
}
