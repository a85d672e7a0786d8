// Package etcdsource reads and watches a running etcd or kine, and closes an etcd to writes.
package etcdsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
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
)

// Reader reads at the revision that was current when it was made, unless it comes from Latest.
type Reader struct {
	client *clientv3.Client
	// prefix is a key that the credentials may read.
	prefix   string
	revision int64
	// latest means that each call reads the revision that is current then.
	latest  bool
	cluster uint64
	seen    time.Time
	// isOurs means that the source is `spannerstore serve`.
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
	now := *r
	now.revision, now.latest, now.cluster, now.seen = response.Header.Revision, false, response.Header.ClusterId, time.Now()
	return &now, nil
}

// Latest returns a reader that no compaction can stop, as each of its calls and pages reads the present. It shares the connection.
func (r *Reader) Latest() *Reader {
	latest := *r
	latest.latest = true
	return &latest
}

// readAt returns the revision to ask for.
func (r *Reader) readAt() int64 {
	if r.latest {
		return 0
	}
	return r.revision
}

// Connection is for calls that are passed on as they are. It signs them with the reader's credentials.
func (r *Reader) Connection() grpc.ClientConnInterface { return r.client.ActiveConnection() }

func (r *Reader) keepsNoLeases(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	_, err := r.client.TimeToLive(ctx, 1)
	return status.Code(err) == codes.Unimplemented
}

// isKine relies on kine having no cluster ID, which every etcd has.
func (r *Reader) isKine() bool { return r.cluster == 0 }

func (r *Reader) isEtcd() bool { return !r.isKine() && !r.isOurs }

// ValueAt returns the value that a key had at a revision, or with zero has now.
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
	response, err := r.get(ctx, cmp.Or(keys.Start, lowest), r.readAt(), clientv3.WithRange(cmp.Or(keys.End, highest)), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return response.Count, nil
}

// FirstKey returns the lowest of an etcd's keys in a range, or "".
func (r *Reader) FirstKey(ctx context.Context, keys table.Range) (string, error) {
	response, err := r.get(ctx, cmp.Or(keys.Start, "\x00"), r.readAt(), clientv3.WithRange(cmp.Or(keys.End, "\x00")), clientv3.WithKeysOnly(), clientv3.WithLimit(1))
	if err != nil || len(response.Kvs) == 0 {
		return "", err
	}
	return string(response.Kvs[0].Key), nil
}

// Revision is the one that was current when the reader was made.
func (r *Reader) Revision() int64 { return r.revision }

// Cluster is etcd's ID, or zero for kine.
func (r *Reader) Cluster() uint64 { return r.cluster }

// Seen is when etcd answered that Revision was current.
func (r *Reader) Seen() time.Time { return r.seen }

// Close ends the connection.
func (r *Reader) Close() error { return r.client.Close() }
