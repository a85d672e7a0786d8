package cli

import (
	"context"
	"io"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

const counterKey = "/registry/counter"

// move is a real etcd with a small cluster, and a fake Spanner to move it to.
type move struct {
	*testing.T
	etcd *etcdtest.Server
	fake *fakespanner.Spanner
}

func newMove(t *testing.T, options ...func(*embed.Config)) *move {
	m := &move{T: t, etcd: etcdtest.Start(t, options...), fake: fakespanner.New(fakespanner.Config{})}
	m.etcd.Set(t, "/registry/namespaces/default", "namespace")
	m.etcd.Set(t, counterKey, "0")
	return m
}

// job is a command that runs beside the test.
type job struct {
	stop context.CancelFunc
	// wait returns how it ended.
	wait func() error

	mu     sync.Mutex
	output strings.Builder
}

func (j *job) Write(text []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.output.Write(text)
}

func (j *job) said() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.output.String()
}

func (j *job) awaitLine(t *testing.T, line string) {
	t.Helper()
	testkit.Eventually(t, "the command says "+line, func() bool { return strings.Contains(j.said(), line) })
}

// start runs a command with --from-etcd, on its own connection to Spanner.
func (m *move) start(client table.Client, input io.Reader, args ...string) *job {
	ctx, stop := context.WithCancel(m.Context())
	cmd, ended := New(), make(chan error, 1)
	j := &job{stop: stop, wait: sync.OnceValue(func() error { return <-ended })}
	cmd.SetArgs(append([]string{args[0], "--database=" + enginetest.FakeDatabase, "--from-etcd=" + m.etcd.URL}, args[1:]...))
	cmd.SetIn(input)
	cmd.SetOut(j)
	cmd.SetErr(j)
	go func() { ended <- cmd.ExecuteContext(tuned(ctx, client)) }()
	m.Cleanup(func() { _ = j.wait() })
	return j
}

func (m *move) connect() table.Client { return m.fake.Connect("command") }

func (m *move) run(args ...string) string {
	m.Helper()
	j := m.start(m.connect(), strings.NewReader(""), args...)
	require.NoError(m, j.wait(), j.said())
	return j.said()
}

// tryOnDatabase runs a command that has no --from-etcd.
func (m *move) tryOnDatabase(args ...string) error {
	_, err := (&process{Client: m.fake.Connect("command"), onWrite: func() {}}).execute(m.Context(), args)
	return err
}

func (m *move) fails(message string, args ...string) {
	m.Helper()
	require.ErrorContains(m, m.start(m.connect(), strings.NewReader(""), args...).wait(), message)
}

func (m *move) follow(flags ...string) *job {
	m.Helper()
	j := m.start(m.connect(), nil, append([]string{"import", "--follow"}, flags...)...)
	j.awaitLine(m.T, "following: ")
	return j
}

// passingReplica is `serve --from-etcd`, with a client.
type passingReplica struct {
	*clientv3.Client
	job *job
}

func (m *move) serve(spanner table.Client, flags ...string) passingReplica {
	m.Helper()
	url := strings.Replace(freeURL(m.T), "https", "http", 1)
	j := m.start(spanner, nil, append([]string{"serve", "--listen-client-urls=" + url}, flags...)...)
	testkit.Eventually(m, "the replica is ready", func() bool { return askReadiness(url, nil) == nil })
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{url}, Logger: zap.NewNop()})
	require.NoError(m, err)
	m.Cleanup(func() { _ = client.Close() })
	return passingReplica{client, j}
}

func (m *move) refusesToServe(message string, flags ...string) {
	m.Helper()
	m.fails(message, append([]string{"serve", "--listen-client-urls=http://127.0.0.1:0"}, flags...)...)
}

// stored reads Spanner itself.
func (m *move) stored(key string) (row fakespanner.StoredRow) {
	for _, row := range m.fake.Rows() {
		if row.Key == key {
			return row
		}
	}
	return row
}

func (m *move) recordSays(text string) bool {
	return strings.Contains(string(m.stored(table.RecordPrefix+"/registry/").Value), text)
}

func (m *move) etcdIsClosed() bool {
	alarms, err := m.etcd.AlarmList(m.Context())
	require.NoError(m, err)
	return len(alarms.Alarms) > 0
}

func valueOf(t *testing.T, client *clientv3.Client, key string) string {
	t.Helper()
	found, err := client.Get(t.Context(), key)
	require.NoError(t, err)
	require.Len(t, found.Kvs, 1, key)
	return string(found.Kvs[0].Value)
}

// counting raises counterKey by compare-and-swap, and fails the test at any error.
type counting struct {
	raised  atomic.Int64
	stopped atomic.Bool
	writers sync.WaitGroup
}

func startCounting(t *testing.T, replicas ...passingReplica) *counting {
	c := &counting{}
	t.Cleanup(c.stop)
	for _, client := range replicas {
		c.writers.Go(func() {
			for !c.stopped.Load() && assert.NoError(t, c.raise(client.Client)) {
				time.Sleep(5 * time.Millisecond)
			}
		})
	}
	return c
}

func (c *counting) raise(client *clientv3.Client) error {
	ctx, cancel := context.WithTimeout(context.Background(), testkit.Patience)
	defer cancel()
	found, err := client.Get(ctx, counterKey)
	if err != nil {
		return err
	}
	value, _ := strconv.Atoi(string(found.Kvs[0].Value))
	swapped, err := client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(counterKey), "=", found.Kvs[0].ModRevision)).
		Then(clientv3.OpPut(counterKey, strconv.Itoa(value+1))).Commit()
	if err == nil && swapped.Succeeded {
		c.raised.Add(1)
	}
	return err
}

func (c *counting) awaitProgress(t *testing.T) {
	t.Helper()
	before := c.raised.Load()
	testkit.Eventually(t, "the counter rises", func() bool { return c.raised.Load() > before+10 })
}

func (c *counting) stop() {
	c.stopped.Store(true)
	c.writers.Wait()
}

func (c *counting) requireExactIn(m *move) {
	m.Helper()
	c.awaitProgress(m.T)
	c.stop()
	require.Equal(m, strconv.FormatInt(c.raised.Load(), 10), string(m.stored(counterKey).Value))
}

// freezable is a connection to Spanner that stops, as its process would, until it is thawed.
type freezable struct {
	table.Client
	// freezesNow is asked before each transaction and after each read.
	freezesNow     func() bool
	frozen, thawed chan struct{}
	thaw           func()
	once           sync.Once
}

func (m *move) freezeWhen(freezesNow func() bool) *freezable {
	f := &freezable{Client: m.connect(), freezesNow: freezesNow, frozen: make(chan struct{}), thawed: make(chan struct{})}
	f.thaw = sync.OnceFunc(func() { close(f.thawed) })
	context.AfterFunc(m.Context(), f.thaw)
	return f
}

func (f *freezable) pass() {
	if f.freezesNow() {
		f.once.Do(func() { close(f.frozen) })
	}
	select {
	case <-f.frozen:
		<-f.thawed
	default:
	}
}

func (f *freezable) Begin(ctx context.Context, keys []string) (table.Transaction, []table.Row, error) {
	f.pass()
	return f.Client.Begin(ctx, keys)
}

func (f *freezable) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	defer f.pass()
	return f.Client.Read(ctx, read, visit)
}
