package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/test/bufconn"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

const administrator = "root"

// world is a fake Spanner with one replica, in virtual time. Each command is a process of its own.
type world struct {
	*testing.T
	fake        *fakespanner.Spanner
	connections map[string]*grpc.ClientConn
	processes   atomic.Int64
}

func newWorld(t *testing.T, seed uint64, names ...string) *world {
	config := fakespanner.Production
	config.Seed, config.Partitions = seed, 2
	w := &world{T: t, fake: fakespanner.New(config), connections: map[string]*grpc.ClientConn{}}
	backend, err := spannerstore.Open(tuned(t.Context(), w.fake.Connect("replica")), spannerstore.Config{Database: enginetest.FakeDatabase, Poller: spannerstore.PollerFollow})
	require.NoError(t, err)
	endpoint := backend.NewEtcdEndpoint(spannerstore.EtcdConfig{Tenants: true, AdminNames: []string{administrator}})
	authority, listener := certs.NewAuthority(), bufconn.Listen(64<<10)
	secured := authority.Config("server")
	secured.NextProtos = []string{"http/1.1", "h2"}
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, endpoint.Serve(tls.NewListener(listener, secured))) })
	t.Cleanup(func() {
		endpoint.Close()
		serving.Wait()
		backend.Close()
	})
	for _, name := range append([]string{administrator}, names...) {
		connection, err := grpc.NewClient("passthrough:///127.0.0.1:1", grpc.WithTransportCredentials(credentials.NewTLS(authority.Config(name))),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
		require.NoError(t, err)
		t.Cleanup(func() { _ = connection.Close() })
		w.connections[name] = connection
	}
	return w
}

func tuned(ctx context.Context, client table.Client) context.Context {
	return tuning.Tuning{Client: client, KV: kv.Options{Transactions: kv.ProductionTransactions}}.In(ctx)
}

func (w *world) kv(name string) pb.KVClient { return pb.NewKVClient(w.connections[name]) }

// list returns the values that a client finds in a range, now or at a revision.
func (w *world) list(name string, keys table.Range, at int64) (values sets.Set[string], current int64, err error) {
	found, err := w.kv(name).Range(w.Context(), &pb.RangeRequest{Key: []byte(keys.Start), RangeEnd: []byte(keys.End), Revision: at})
	values = sets.New[string]()
	for _, one := range found.GetKvs() {
		values.Insert(string(one.Value))
	}
	return values, found.GetHeader().GetRevision(), err
}

// process is a command's connection to Spanner, to which something can happen once the command has begun to write.
type process struct {
	*fakespanner.Client
	onWrite func()
	once    sync.Once
	killed  atomic.Bool
}

var errKilled = errors.New("the process has been killed")

func (p *process) Begin(ctx context.Context, keys []string) (table.Transaction, []table.Row, error) {
	p.once.Do(p.onWrite)
	if p.killed.Load() {
		return nil, nil, errKilled
	}
	return p.Client.Begin(ctx, keys)
}

func (w *world) newProcess() *process {
	return &process{Client: w.fake.Connect(fmt.Sprint("command ", w.processes.Add(1))), onWrite: func() {}}
}

func (p *process) execute(ctx context.Context, args []string) (stdout string, err error) {
	var out strings.Builder
	cmd := New()
	cmd.SetArgs(append([]string{"--database=" + enginetest.FakeDatabase}, args...))
	cmd.SetIn(strings.NewReader(""))
	cmd.SetOut(&out)
	cmd.SetErr(io.Discard)
	err = cmd.ExecuteContext(tuned(ctx, p))
	return out.String(), err
}

func (w *world) run(args ...string) (stdout string, err error) {
	return w.newProcess().execute(w.Context(), args)
}

// kill runs a command until a delay after its first write. It gets no chance to clean up.
func (w *world) kill(delay time.Duration, args []string) error {
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	p := w.newProcess()
	p.onWrite = func() {
		time.AfterFunc(delay, func() {
			p.killed.Store(true)
			cancel()
		})
	}
	_, err := p.execute(ctx, args)
	// A commit may still be on its way.
	time.Sleep(100 * time.Millisecond)
	return err
}

// freeze returns once a command has ended, or has been frozen a delay after its first write. It goes on by itself later.
func (w *world) freeze(delay, lasting time.Duration, args []string, running *sync.WaitGroup) {
	p, stopped := w.newProcess(), make(chan struct{}, 2)
	p.onWrite = func() {
		time.AfterFunc(delay, func() {
			p.Freeze(lasting)
			stopped <- struct{}{}
		})
	}
	running.Go(func() {
		_, _ = p.execute(w.Context(), args) // What it leaves behind is what counts.
		stopped <- struct{}{}
	})
	<-stopped
	time.Sleep(100 * time.Millisecond)
}
