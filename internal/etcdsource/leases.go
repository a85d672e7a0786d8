package etcdsource

import (
	"context"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/table"
)

// LeaseDeadlines remembers when leases run out, for keys that are read together.
type LeaseDeadlines map[int64]time.Time

// rowOf returns a key and its value, with the time left on its lease as the TTL.
func (r *Reader) rowOf(ctx context.Context, kv *mvccpb.KeyValue, deadlines LeaseDeadlines) (table.Row, error) {
	row := table.Row{Key: string(kv.Key), Value: kv.Value}
	if kv.Lease == 0 || !r.isEtcd() {
		// kine and our own endpoint keep no leases. The ID that they grant is the TTL that was asked for.
		row.TTL = time.Duration(kv.Lease) * time.Second
		return row, nil
	}
	if _, known := deadlines[kv.Lease]; !known {
		lease, err := r.lease(ctx, kv.Lease)
		if err != nil {
			return table.Row{}, err
		}
		deadlines[kv.Lease] = time.Now().Add(time.Duration(lease.TTL) * time.Second)
	}
	// The keys of a lease that has run out since they were read are imported, and expire at once.
	row.TTL = max(time.Until(deadlines[kv.Lease]).Round(time.Second), time.Second)
	return row, nil
}

// RowOfEvent returns the key and the value of an event, with the time left on its lease as the TTL.
func (r *Reader) RowOfEvent(ctx context.Context, kv *mvccpb.KeyValue, deadlines LeaseDeadlines) (table.Row, error) {
	// Our own endpoint's events show no lease, and a read does.
	if r.isOurs {
		response, err := r.get(ctx, string(kv.Key), kv.ModRevision, clientv3.WithKeysOnly())
		if err != nil {
			return table.Row{}, err
		}
		for _, found := range response.Kvs {
			kv.Lease = found.Lease
		}
	}
	return r.rowOf(ctx, kv, deadlines)
}

// GrantedSeconds returns the TTL with which a lease was granted, or zero if etcd has no such lease.
func (r *Reader) GrantedSeconds(ctx context.Context, id int64) (int64, error) {
	lease, err := r.lease(ctx, id)
	if err != nil {
		return 0, err
	}
	return lease.GrantedTTL, nil
}

func (r *Reader) lease(ctx context.Context, id int64) (*clientv3.LeaseTimeToLiveResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	lease, err := r.client.TimeToLive(ctx, clientv3.LeaseID(id))
	if err != nil {
		return nil, fmt.Errorf("reading lease %x from etcd: %w", id, err)
	}
	return lease, nil
}
