package transfer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/status"
)

const (
	// etcdTimeout bounds each request, as the client would wait for a lost server for ever.
	etcdTimeout = time.Minute
	// kineHasNoLeases is kine's answer to a question about a lease. It keeps
	// none: the ID that it grants is the TTL that was asked for.
	kineHasNoLeases = "lease time to live is not supported"
)

// EtcdReader is a Source that reads a running etcd, or kine, at the revision
// that was current when it connected.
type EtcdReader struct {
	client   *clientv3.Client
	revision int64
}

// OpenEtcd connects to endpoints, which are members of one cluster.
func OpenEtcd(ctx context.Context, endpoints []string, security clientv3.SecureConfig) (*EtcdReader, error) {
	config, err := clientv3.NewClientConfig(&clientv3.ConfigSpec{Endpoints: endpoints, Secure: &security}, zap.NewNop())
	if err != nil {
		return nil, fmt.Errorf("loading the TLS files for etcd: %w", err)
	}
	config.Logger = zap.NewNop()
	client, err := clientv3.New(*config)
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	// The client's own calls wait for a connection, and then report only that
	// time ran out. The bare call fails at once, with the cause.
	response, err := etcdserverpb.NewKVClient(client.ActiveConnection()).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("/"), RangeEnd: []byte("0"), Limit: 1})
	if err != nil {
		_ = client.Close() // Reports only its own cancellation.
		return nil, fmt.Errorf("cannot read etcd at %s; check the URL and its scheme, and --cacert, --cert and --key: %s",
			strings.Join(endpoints, ","), status.Convert(err).Message())
	}
	return &EtcdReader{client: client, revision: response.Header.Revision}, nil
}

// Revision implements Source.
func (r *EtcdReader) Revision() int64 { return r.revision }

// Entries implements Source.
func (r *EtcdReader) Entries(ctx context.Context, prefix string) iter.Seq2[Entry, error] {
	return paged(ctx, prefix, func(from string) ([]Entry, bool, error) {
		ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
		defer cancel()
		response, err := r.client.Get(ctx, from,
			clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithRev(r.revision), clientv3.WithLimit(pageSize))
		if errors.Is(err, rpctypes.ErrCompacted) {
			return nil, false, fmt.Errorf("etcd compacted revision %d while it was being read; stop the apiservers that use it, or import a snapshot", r.revision)
		}
		if err != nil {
			return nil, false, fmt.Errorf("reading etcd: %w", err)
		}
		page := make([]Entry, len(response.Kvs))
		ttls := map[int64]time.Duration{0: 0}
		for i, kv := range response.Kvs {
			if _, known := ttls[kv.Lease]; !known {
				if ttls[kv.Lease], err = r.timeLeft(ctx, kv.Lease); err != nil {
					return nil, false, err
				}
			}
			page[i] = Entry{Key: string(kv.Key), Value: kv.Value, TTL: ttls[kv.Lease]}
		}
		return page, response.More, nil
	})
}

func (r *EtcdReader) timeLeft(ctx context.Context, lease int64) (time.Duration, error) {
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
