package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// etcdTimeout bounds each request, as the client would wait for a lost server for ever.
	etcdTimeout = time.Minute
	keepAlive   = 10 * time.Second
	// kineHasNoLeases is kine's answer to a question about a lease. It keeps
	// none: the ID that it grants is the TTL that was asked for.
	kineHasNoLeases = "lease time to live is not supported"
	// kinePageSize is large because kine goes through all the keys that are left for
	// each page, and a pass has to end before the next compaction.
	kinePageSize = 10_000
)

// EtcdReader is a Source that reads a running etcd, or kine, at the revision
// that was current when it connected.
type EtcdReader struct {
	client   *clientv3.Client
	revision int64
	// cluster is etcd's ID, and seen is when it answered that revision was current.
	cluster uint64
	seen    time.Time
}

// OpenEtcd connects to endpoints, which are members of one cluster.
func OpenEtcd(ctx context.Context, endpoints []string, security clientv3.SecureConfig) (*EtcdReader, error) {
	config, err := clientv3.NewClientConfig(&clientv3.ConfigSpec{Endpoints: endpoints, Secure: &security}, zap.NewNop())
	if err != nil {
		return nil, fmt.Errorf("loading the TLS files for etcd: %w", err)
	}
	config.Logger = zap.NewNop()
	// A connection that is cut without a word would otherwise be used for ever.
	config.DialKeepAliveTime, config.DialKeepAliveTimeout = keepAlive, keepAlive
	// gRPC's pauses between attempts grow to two minutes, which a follower would spend behind.
	reconnect := backoff.DefaultConfig
	reconnect.MaxDelay = 2 * time.Second
	config.DialOptions = append(config.DialOptions, grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: keepAlive}))
	client, err := clientv3.New(*config)
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd: %w", err)
	}
	reader, err := (&EtcdReader{client: client}).now(ctx)
	if err != nil {
		_ = client.Close() // Reports only its own cancellation.
		return nil, fmt.Errorf("cannot read etcd at %s; check the URL and its scheme, and --cacert, --cert and --key: %w", strings.Join(endpoints, ","), err)
	}
	return reader, nil
}

// now returns a reader at the current revision. It shares the connection.
func (r *EtcdReader) now(ctx context.Context) (*EtcdReader, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	// The client's own calls wait for a connection, and then report only that
	// time ran out. The bare call fails at once, with the cause.
	response, err := etcdserverpb.NewKVClient(r.client.ActiveConnection()).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("/"), KeysOnly: true})
	if err != nil {
		return nil, fmt.Errorf("reading etcd: %s", status.Convert(err).Message())
	}
	return &EtcdReader{client: r.client, revision: response.Header.Revision, cluster: response.Header.ClusterId, seen: time.Now()}, nil
}

// isKine goes by the cluster ID, which every etcd has.
func (r *EtcdReader) isKine() bool { return r.cluster == 0 }

// at returns a reader at another revision, on the same connection.
func (r *EtcdReader) at(revision int64) *EtcdReader {
	return &EtcdReader{client: r.client, revision: revision, cluster: r.cluster}
}

func (r *EtcdReader) get(ctx context.Context, key string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	response, err := r.client.Get(ctx, key, append(options, clientv3.WithRev(r.revision))...)
	if errors.Is(err, rpctypes.ErrCompacted) {
		return nil, fmt.Errorf("%w %d while it was being read", ErrCompacted, r.revision)
	}
	if err != nil {
		return nil, fmt.Errorf("reading etcd: %w", err)
	}
	return response, nil
}

// Count implements Source.
func (r *EtcdReader) Count(ctx context.Context, keys table.Range) (int64, error) {
	// To etcd a zero byte means no bound. kine compares keys as text in SQL.
	lowest, highest := "\x00", "\x00"
	if r.isKine() {
		lowest, highest = "\x01", "\x7f"
	}
	response, err := r.get(ctx, cmp.Or(keys.Start, lowest), clientv3.WithRange(cmp.Or(keys.End, highest)), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return response.Count, nil
}

// Revision implements Source.
func (r *EtcdReader) Revision() int64 { return r.revision }

// Entries implements Source.
func (r *EtcdReader) Entries(ctx context.Context, prefix string) iter.Seq2[Entry, error] {
	limit := int64(pageSize)
	if r.isKine() {
		limit = kinePageSize
	}
	return paged(ctx, prefix, func(from string) ([]Entry, bool, error) {
		response, err := r.get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(limit))
		if err != nil {
			return nil, false, err
		}
		page, ttls := make([]Entry, len(response.Kvs)), leaseTimes{}
		for i, kv := range response.Kvs {
			if page[i], err = r.entryOf(ctx, kv, ttls); err != nil {
				return nil, false, err
			}
		}
		return page, response.More, nil
	})
}

// leaseTimes remembers the time left on leases, for keys that are read together.
type leaseTimes map[int64]time.Duration

func (r *EtcdReader) entryOf(ctx context.Context, kv *mvccpb.KeyValue, ttls leaseTimes) (entry Entry, err error) {
	if _, known := ttls[kv.Lease]; !known && kv.Lease != 0 {
		ttls[kv.Lease], err = r.timeLeft(ctx, kv.Lease)
	}
	return Entry{Key: string(kv.Key), Value: kv.Value, TTL: ttls[kv.Lease]}, err
}

func (r *EtcdReader) timeLeft(ctx context.Context, lease int64) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	response, err := r.client.TimeToLive(ctx, clientv3.LeaseID(lease))
	switch {
	case err == nil:
		// A lease that has run out since the revision reports -1. Its keys were
		// there at the revision, so they are imported, and expire at once.
		return time.Duration(max(response.TTL, 1)) * time.Second, nil
	case strings.Contains(err.Error(), kineHasNoLeases):
		return time.Duration(lease) * time.Second, nil
	default:
		return 0, fmt.Errorf("reading lease %x from etcd: %w", lease, err)
	}
}

// Close ends the connection.
func (r *EtcdReader) Close() error { return r.client.Close() }
