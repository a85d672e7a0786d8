// Package etcdsource reads and watches a running etcd, or kine.
package etcdsource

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
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/pemfile"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// etcdTimeout bounds each request, as the client would wait for a lost server for ever.
	etcdTimeout = time.Minute
	keepAlive   = 10 * time.Second
	// kineHasNoLeases is kine's answer to a question about a lease. It keeps
	// none: the ID that it grants is the TTL that was asked for, as on our own endpoint.
	kineHasNoLeases = "lease time to live is not supported"
	// pageSize is the most keys that are read at once, as in kubectl's lists.
	pageSize = 500
	// kinePageSize is large because kine goes through all the keys that are left for
	// each page, and a pass has to end before the next compaction.
	kinePageSize = 10_000
)

// Reader reads at the revision that was current when it connected.
type Reader struct {
	client *clientv3.Client
	// prefix is a key that the credentials may read.
	prefix   string
	revision int64
	cluster  uint64
	seen     time.Time
	// isOurs means that the source is `spannerstore serve`. It is known only in the reader that Open returns.
	isOurs bool
}

// Config says how to reach a source.
type Config struct {
	// Endpoints are members of one cluster.
	Endpoints []string
	Security  clientv3.SecureConfig
	// User is empty unless etcd needs a password.
	User, Password string
	// Prefix is the start of the keys that will be read. The credentials need no access to others.
	Prefix string
}

// Open connects to a source.
func Open(ctx context.Context, source Config) (*Reader, error) {
	config := clientv3.Config{Endpoints: source.Endpoints, Logger: zap.NewNop()}
	if security := source.Security; security != (clientv3.SecureConfig{InsecureTransport: true}) {
		// etcd's own loader passes over the damaged parts of a file.
		loaded, err := pemfile.ClientConfig(security.Cacert, security.Cert, security.Key)
		if err != nil {
			return nil, fmt.Errorf("loading the TLS files for etcd: %w", err)
		}
		loaded.ServerName, loaded.InsecureSkipVerify = security.ServerName, security.InsecureSkipVerify
		config.TLS = loaded
	}
	if source.User != "" {
		// The client signs in at once, and would wait for ever.
		config.Username, config.Password, config.DialTimeout = source.User, source.Password, keepAlive
	}
	// A connection that is cut silently would otherwise be used for ever.
	config.DialKeepAliveTime, config.DialKeepAliveTimeout = keepAlive, keepAlive
	// gRPC's pauses between attempts grow to two minutes, in which a copy that follows the source would fall behind.
	reconnect := backoff.DefaultConfig
	reconnect.MaxDelay = 2 * time.Second
	config.DialOptions = append(config.DialOptions, grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: keepAlive}))
	client, err := clientv3.New(config)
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd: %w", err)
	}
	reader, err := (&Reader{client: client, prefix: cmp.Or(source.Prefix, "/")}).Now(ctx)
	if err == nil {
		reader.isOurs = !reader.isKine() && reader.keepsNoLeases(ctx)
		return reader, nil
	}
	_ = client.Close() // Reports only its own cancellation.
	advice := "check the URL and its scheme, --cacert, --cert and --key, and --user"
	if strings.Contains(err.Error(), rpctypes.ErrPermissionDenied.Error()) {
		advice = "if the credentials reach only some keys, name those with --prefix"
	}
	return nil, fmt.Errorf("cannot read etcd at %s; %s: %w", strings.Join(source.Endpoints, ","), advice, err)
}

// Now returns a reader at the current revision. It shares the connection.
func (r *Reader) Now(ctx context.Context) (*Reader, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	// The client's own calls wait for a connection, and then report only that
	// time ran out. The bare call fails at once, with the cause.
	response, err := etcdserverpb.NewKVClient(r.client.ActiveConnection()).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte(r.prefix), KeysOnly: true})
	if err != nil {
		return nil, fmt.Errorf("reading etcd: %s", status.Convert(err).Message())
	}
	return &Reader{client: r.client, prefix: r.prefix, revision: response.Header.Revision, cluster: response.Header.ClusterId, seen: time.Now()}, nil
}

func (r *Reader) keepsNoLeases(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	_, err := r.client.TimeToLive(ctx, 1)
	return status.Code(err) == codes.Unimplemented
}

// isKine relies on kine having no cluster ID, which every etcd has.
func (r *Reader) isKine() bool { return r.cluster == 0 }

// ValueAt returns the value that a key had at another revision.
func (r *Reader) ValueAt(ctx context.Context, key string, revision int64) (value []byte, found bool, err error) {
	response, err := r.get(ctx, key, revision)
	if err != nil || len(response.Kvs) == 0 {
		return nil, false, err
	}
	return response.Kvs[0].Value, true, nil
}

func (r *Reader) get(ctx context.Context, key string, revision int64, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	response, err := r.client.Get(ctx, key, append(options, clientv3.WithRev(revision))...)
	if errors.Is(err, rpctypes.ErrCompacted) {
		return nil, fmt.Errorf("%w %d while it was being read", ErrCompacted, revision)
	}
	if err != nil {
		return nil, fmt.Errorf("reading etcd: %w", err)
	}
	return response, nil
}

// Count returns the number of keys in a range.
func (r *Reader) Count(ctx context.Context, keys table.Range) (int64, error) {
	// To etcd a zero byte means no bound. kine compares keys as text in SQL.
	lowest, highest := "\x00", "\x00"
	if r.isKine() {
		lowest, highest = "\x01", "\x7f"
	}
	response, err := r.get(ctx, cmp.Or(keys.Start, lowest), r.revision, clientv3.WithRange(cmp.Or(keys.End, highest)), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return response.Count, nil
}

// Revision is the one that Entries and Count read.
func (r *Reader) Revision() int64 { return r.revision }

// Cluster is etcd's ID, or zero for kine.
func (r *Reader) Cluster() uint64 { return r.cluster }

// Seen is when etcd answered that Revision was current.
func (r *Reader) Seen() time.Time { return r.seen }

// Entries yields the keys under prefix in ascending order, and ends after the first error.
func (r *Reader) Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		from := prefix
		for {
			page, more, err := r.readPage(ctx, prefix, from)
			if err != nil {
				yield(table.Row{}, cmp.Or(ctx.Err(), err))
				return
			}
			for _, row := range page {
				if row.Key < from {
					yield(table.Row{}, fmt.Errorf("the source returned the key %q out of order", row.Key))
					return
				}
				if !strings.HasPrefix(row.Key, prefix) || !yield(row, nil) {
					return
				}
				from = row.Key + "\x00"
			}
			if !more {
				return
			}
		}
	}
}

func (r *Reader) readPage(ctx context.Context, prefix, from string) (page []table.Row, more bool, err error) {
	limit := int64(pageSize)
	if r.isKine() {
		limit = kinePageSize
	}
	response, err := r.get(ctx, from, r.revision, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(limit))
	if err != nil {
		return nil, false, err
	}
	ttls := LeaseTimes{}
	for _, kv := range response.Kvs {
		row, err := r.rowOf(ctx, kv, ttls)
		if err != nil {
			return nil, false, err
		}
		page = append(page, row)
	}
	return page, response.More, nil
}

// LeaseTimes remembers the time left on leases, for keys that are read together.
type LeaseTimes map[int64]time.Duration

// rowOf returns a key and its value, with the time left on its lease as the TTL.
func (r *Reader) rowOf(ctx context.Context, kv *mvccpb.KeyValue, ttls LeaseTimes) (row table.Row, err error) {
	if _, known := ttls[kv.Lease]; !known && kv.Lease != 0 {
		ttls[kv.Lease], err = r.timeLeft(ctx, kv.Lease)
	}
	return table.Row{Key: string(kv.Key), Value: kv.Value, TTL: ttls[kv.Lease]}, err
}

// RowOfEvent returns the key and the value of an event, with the time left on its lease as the TTL.
func (r *Reader) RowOfEvent(ctx context.Context, kv *mvccpb.KeyValue, ttls LeaseTimes) (table.Row, error) {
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
	return r.rowOf(ctx, kv, ttls)
}

func (r *Reader) timeLeft(ctx context.Context, lease int64) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	response, err := r.client.TimeToLive(ctx, clientv3.LeaseID(lease))
	switch {
	case err == nil:
		// A lease that has run out since the revision reports -1. Its keys were
		// there at the revision, so they are imported, and expire at once.
		return time.Duration(max(response.TTL, 1)) * time.Second, nil
	case strings.Contains(err.Error(), kineHasNoLeases), status.Code(err) == codes.Unimplemented:
		return time.Duration(lease) * time.Second, nil
	default:
		return 0, fmt.Errorf("reading lease %x from etcd: %w", lease, err)
	}
}

// Close ends the connection.
func (r *Reader) Close() error { return r.client.Close() }
