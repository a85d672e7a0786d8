package transfer

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// patience bounds every wait.
const patience = 2 * time.Minute

// heldBy reads an etcd with its own client. It leaves out TTLs.
func heldBy(t testing.TB, etcd *clientv3.Client) (entries []table.Row) {
	t.Helper()
	response, err := etcd.Get(t.Context(), "/", clientv3.WithPrefix())
	require.NoError(t, err)
	for _, held := range response.Kvs {
		entries = append(entries, table.Row{Key: string(held.Key), Value: held.Value})
	}
	return entries
}

// relay is one address for whichever etcd the test puts behind it.
type relay struct {
	address string

	mu     sync.Mutex
	target string
	open   []net.Conn
}

func startRelay(t *testing.T, etcd *etcdtest.Server) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r := &relay{address: listener.Addr().String()}
	r.leadTo(etcd)
	var running sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		r.leadTo(nil)
		running.Wait()
	})
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := r.dial(client)
			if err != nil {
				client.Close()
				continue
			}
			running.Go(func() { _, _ = io.Copy(server, client); server.Close() })
			running.Go(func() { _, _ = io.Copy(client, server); client.Close() })
		}
	})
	return r
}

func (r *relay) dial(client net.Conn) (net.Conn, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.target == "" {
		return nil, net.ErrClosed
	}
	r.open = append(r.open, client)
	return net.Dial("tcp", r.target)
}

// leadTo cuts every connection. With nil, new ones are cut too.
func (r *relay) leadTo(etcd *etcdtest.Server) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, connection := range r.open {
		connection.Close()
	}
	if r.target, r.open = "", nil; etcd != nil {
		r.target = strings.TrimPrefix(etcd.URL, "http://")
	}
}

// follower is a running Follow. It is its own observer and progress.
type follower struct {
	progress.Silent
	interrupt                 context.CancelFunc
	wait                      func() error
	revision, copies, retries atomic.Int64
}

func (f *follower) Mirrored(lag Lag) { f.revision.Store(lag.Revision) }
func (f *follower) Retrying(error)   { f.retries.Add(1) }
func (f *follower) StandingBy()      {}

func (f *follower) Begin(phase string, _ int64) {
	if phase == "writing" {
		f.copies.Add(1)
	}
}

func follow(t testing.TB, store enginetest.Process, url string, options ImportOptions) *follower {
	etcd, ended := etcdtest.OpenSource(t, url), make(chan error, 1)
	ctx, interrupt := context.WithCancel(t.Context())
	f := &follower{interrupt: interrupt, wait: sync.OnceValue(func() error { return <-ended })}
	options.Progress = f
	go func() { ended <- Follow(ctx, store.Engine, etcd, options, f) }()
	t.Cleanup(func() { _ = f.wait() })
	return f
}

func (f *follower) stop(t *testing.T) {
	t.Helper()
	f.interrupt()
	require.ErrorIs(t, f.wait(), context.Canceled)
}

// await waits until the follower reports exactly a revision, which must be the source's last.
func (f *follower) await(t *testing.T, revision int64) {
	t.Helper()
	require.Eventually(t, func() bool { return f.revision.Load() == revision }, patience, 10*time.Millisecond)
}

// churn makes writes of every kind, and returns the last revision.
func churn(t *testing.T, etcd *etcdtest.Server, seed uint64, writes int) int64 {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	key := func() string { return fmt.Sprint("/registry/pods/", random.IntN(60)) }
	for i := range writes {
		value := fmt.Sprint(seed, "-", i)
		_, err := etcd.Do(t.Context(), []clientv3.Op{
			clientv3.OpPut(key(), value), clientv3.OpPut(key(), value), clientv3.OpPut(key(), "recurring"), clientv3.OpDelete(key()),
			clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut(key(), value), clientv3.OpPut(key()+"-twin", value)}, nil),
			clientv3.OpDelete(key()+"-", clientv3.WithPrefix()),
		}[random.IntN(6)])
		require.NoError(t, err)
	}
	return etcd.Set(t, "/registry/last", fmt.Sprint(seed))
}

func compact(t *testing.T, etcd *etcdtest.Server, revision int64) {
	t.Helper()
	_, err := etcd.Compact(t.Context(), revision, clientv3.WithCompactPhysical())
	require.NoError(t, err)
}

func finish(t *testing.T, store enginetest.Process, url string, options ImportOptions) ImportResult {
	t.Helper()
	result, err := Import(t.Context(), store.Engine, etcdtest.OpenSource(t, url), options)
	require.NoError(t, err)
	requireNoWork(t, store)
	return result
}

func TestFollowSurvivesWhatHappensToItsSource(t *testing.T) {
	t.Parallel()
	directory := filepath.Join(t.TempDir(), "etcd")
	sameData := func(config *embed.Config) { config.Dir = directory }
	etcd, store := etcdtest.Start(t, sameData), newStore(t)
	address := startRelay(t, etcd)
	churn(t, etcd, 1, 100)
	f := follow(t, store, address.address, everything)
	inStep := func(revision, copies int64) {
		t.Helper()
		f.await(t, revision)
		require.Equal(t, heldBy(t, etcd.Client), stored(t, store))
		require.Equal(t, copies, f.copies.Load())
	}
	inStep(churn(t, etcd, 2, 100), 1)
	require.True(t, store.Busy("/registry/"))
	require.False(t, store.Busy("/other/"))

	// A compaction up to what has been applied, after writes that are not followed, costs nothing.
	elsewhere := etcd.Set(t, "compact_rev_key", "1")
	inStep(elsewhere, 1)
	compact(t, etcd, elsewhere)
	address.leadTo(etcd)
	inStep(churn(t, etcd, 3, 100), 1)
	require.Positive(t, f.retries.Load())

	etcd.Stop()
	etcd = etcdtest.Start(t, sameData)
	last := churn(t, etcd, 4, 100)
	address.leadTo(etcd)
	inStep(last, 1)

	address.leadTo(nil)
	last = churn(t, etcd, 5, 100)
	compact(t, etcd, last)
	address.leadTo(etcd)
	inStep(last, 2)

	// A restore keeps the cluster's ID, and here its revision passes the follower's.
	backup := etcd.Save(t)
	inStep(churn(t, etcd, 6, 20), 2)
	etcd = etcdtest.Start(t, etcdtest.Restored(t, backup, 0))
	last = churn(t, etcd, 7, 100)
	address.leadTo(etcd)
	inStep(last, 3)

	last = churn(t, etcd, 8, 100)
	require.Equal(t, last, finish(t, store, address.address, everything).SourceRevision)
	require.ErrorIs(t, f.wait(), engine.ErrTakenOver)
	require.Equal(t, heldBy(t, etcd.Client), stored(t, store))
	require.Empty(t, storedUnder(t, store, table.LedgerKeyPrefix))
}

func TestFollowSurvivesFailedReadsAndResumesWithoutACopy(t *testing.T) {
	t.Parallel()
	database, etcd := fakespanner.New(fakespanner.Config{}), etcdtest.Start(t)
	store, options := storeOn(t, database), ImportOptions{Prefix: "/registry/", To: "/team-a/", Progress: progress.Silent{}}
	last := churn(t, etcd, 1, 50)
	f := follow(t, store, etcd.URL, options)
	f.await(t, last)

	database.SetFaults(fakespanner.Faults{FailRead: 1})
	last = churn(t, etcd, 2, 50)
	require.Eventually(t, func() bool { return f.retries.Load() > 0 }, patience, 10*time.Millisecond)
	database.SetFaults(fakespanner.Faults{})
	f.await(t, last)
	f.stop(t)

	etcd.Set(t, "/registry/events/default/a", "event", etcd.Expiring(t, time.Hour))
	last = churn(t, etcd, 3, 50)
	f = follow(t, store, etcd.URL, options)
	f.await(t, last)
	require.Zero(t, f.copies.Load())
	want := renamed(heldBy(t, etcd.Client), "/team-a/")
	want[0].TTL = time.Hour
	etcdtest.RequireRows(t, want, stored(t, store))

	_, err := Abort(t.Context(), store.Engine, "/team-a/", progress.Silent{})
	require.NoError(t, err)
	require.ErrorIs(t, f.wait(), engine.ErrTakenOver)
	require.Empty(t, stored(t, store))
}

func TestLastStepRefusesASourceInUse(t *testing.T) {
	t.Parallel()
	etcd, store := etcdtest.Start(t), newFakeStore(t)
	const heartbeat = "/registry/masterleases/10.0.0.1"
	etcd.Set(t, "/registry/events/masterleases/a", "an Event in a namespace of that name", etcd.Expiring(t, time.Hour))
	last := etcd.Set(t, heartbeat, "alive", etcd.Expiring(t, time.Hour))
	f := follow(t, store, etcd.URL, registry)
	f.await(t, last)

	_, err := Import(t.Context(), store.Engine, etcdtest.OpenSource(t, etcd.URL), registry)
	require.ErrorIs(t, err, errStillWritten)
	require.ErrorContains(t, err, heartbeat)

	_, err = etcd.Delete(t.Context(), heartbeat)
	require.NoError(t, err)
	started := etcdtest.OpenSource(t, etcd.URL)
	etcd.Set(t, "/registry/leases/scheduler", "renewed")
	_, err = Import(t.Context(), store.Engine, started, registry)
	require.ErrorIs(t, err, errStillWritten)
	require.ErrorContains(t, err, "started: 1)")

	// The follower has gone on, and an expiry is no sign of life.
	lease, err := etcd.Grant(t.Context(), 3600)
	require.NoError(t, err)
	f.await(t, etcd.Set(t, "/registry/events/default/brief", "event", clientv3.WithLease(lease.ID)))
	started = etcdtest.OpenSource(t, etcd.URL)
	_, err = etcd.Revoke(t.Context(), lease.ID)
	require.NoError(t, err)
	_, err = Import(t.Context(), store.Engine, started, registry)
	require.NoError(t, err)
	require.Len(t, stored(t, store), 2)
}

func TestLastStepReadsOnlyWhatIsLeft(t *testing.T) {
	t.Parallel()
	const objects, size = 3000, 1000
	etcd := etcdtest.Start(t, etcdtest.Restored(t, etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", objects, size)), 0))
	database := fakespanner.New(fakespanner.Config{})
	last := etcd.Set(t, "/registry/first", "write")
	f := follow(t, storeOn(t, database), etcd.URL, everything)
	f.await(t, last)
	f.stop(t)
	churn(t, etcd, 1, 50)

	client := database.Connect("last step")
	store := enginetest.On(t, client)
	// The same command may still have the flag that its first run needed.
	result := finish(t, store, etcd.URL, ImportOptions{Prefix: "/", Restart: true, Progress: progress.Silent{}})
	var read int64
	for _, bytes := range client.Traffic().Bytes {
		read += bytes
	}
	require.Less(t, read, int64(objects*size/20))
	require.EqualValues(t, objects+1, result.Objects)
	require.Equal(t, last, result.VerifiedRevision)
	require.Equal(t, heldBy(t, etcd.Client), stored(t, store))
}

func TestFollowStopsAtWhatItMustNotWrite(t *testing.T) {
	t.Parallel()
	etcd, store := etcdtest.Start(t), newFakeStore(t)
	options := ImportOptions{Prefix: "/registry/", To: "/team-a/", Progress: progress.Silent{}}
	last := etcd.Set(t, "/registry/a", "first")
	f := follow(t, store, etcd.URL, options)
	f.await(t, last)
	etcd.Set(t, "/registry/secret", "k8s:enc:aesgcm:v1:key:")
	require.ErrorContains(t, f.wait(), "binds it to its key")

	last = etcd.Set(t, "/registry/secret", "rewritten")
	f = follow(t, store, etcd.URL, options)
	f.await(t, last)
	write(t, store, table.Write{Key: "/team-a/a", Value: []byte("edited")})
	etcd.Set(t, "/registry/a", "second")
	require.ErrorContains(t, f.wait(), "is never overwritten")
	require.Equal(t, []table.Row{{Key: "/team-a/a", Value: []byte("edited")}, {Key: "/team-a/secret", Value: []byte("rewritten")}}, stored(t, store))

	// An etcd that has lost its data comes back with the same ID.
	_, err := Import(t.Context(), store.Engine, etcdtest.OpenSource(t, etcdtest.Start(t).URL), options)
	require.ErrorContains(t, err, "is not the etcd or kine that was being followed")
	require.Len(t, stored(t, store), 2)

	other := etcdtest.Start(t, func(config *embed.Config) { config.InitialClusterToken = "another" })
	other.Set(t, "/registry/b", "another cluster")
	_, err = Import(t.Context(), store.Engine, etcdtest.OpenSource(t, other.URL), options)
	require.ErrorContains(t, err, "another cluster ID")
}

func TestLagIsTheAgeOfWhatHasNotArrived(t *testing.T) {
	start := time.Unix(0, 0)
	meter := lagMeter{current: start}
	for second, step := range []struct {
		applied, source int64
		want            time.Duration
	}{{5, 5, 0}, {5, 9, time.Second}, {7, 12, 2 * time.Second}, {10, 15, 2 * time.Second}, {15, 15, 0}} {
		lag := meter.measure(step.applied, step.source, start.Add(time.Duration(second)*time.Second))
		assert.Equal(t, Lag{Revision: step.applied, Revisions: step.source - step.applied, Time: step.want}, lag)
	}
}

// compactingProgress writes to the source, and compacts it, between the parts of a copy.
type compactingProgress struct {
	*follower
	between func()
	done    int
}

func (p *compactingProgress) Advance(objects int) {
	if p.done += objects; p.done%400 == 0 {
		p.between()
	}
}

func TestCopyFinishesWhileItsSourceIsWrittenAndCompacted(t *testing.T) {
	t.Parallel()
	// So many keys make the reader narrow its ranges too.
	rows := etcdtest.Numbered("/registry/", 6000, 50)
	etcd, store := etcdtest.Start(t, etcdtest.Restored(t, etcdtest.WriteSnapshot(t, rows), 0)), newFakeStore(t)
	random := rand.New(rand.NewPCG(1, 0))
	ctx, stop := context.WithCancel(t.Context())
	f := &follower{}
	reporter := &compactingProgress{follower: f, between: func() {
		var last int64
		for i := range 30 {
			key := rows[random.IntN(len(rows))].Key
			op := []clientv3.Op{clientv3.OpPut(key, fmt.Sprint(random.Int())), clientv3.OpDelete(key), clientv3.OpPut(key+"-new", "new")}[i%3]
			if done, err := etcd.Txn(t.Context()).Then(op).Commit(); assert.NoError(t, err) {
				last = done.Header.Revision
			}
		}
		_, err := etcd.Compact(t.Context(), last)
		assert.NoError(t, err)
	}}
	ended := make(chan error)
	go func() {
		ended <- Follow(ctx, store.Engine, etcdtest.OpenSource(t, etcd.URL), ImportOptions{Progress: reporter}, f)
	}()
	require.Eventually(t, func() bool { return f.revision.Load() != 0 }, patience, 10*time.Millisecond)
	f.await(t, etcd.Set(t, "/registry/last", "write"))
	stop()
	require.ErrorIs(t, <-ended, context.Canceled)
	require.Equal(t, heldBy(t, etcd.Client), stored(t, store))
	require.EqualValues(t, 1, f.copies.Load())
}

func TestFollowResumesThoughEveryObjectHasChanged(t *testing.T) {
	t.Parallel()
	etcd, store := etcdtest.Start(t), newFakeStore(t)
	etcd.Set(t, "/registry/busy", "old")
	last := etcd.Set(t, "/registry/witness", "brief")
	f := follow(t, store, etcd.URL, registry)
	f.await(t, last)
	deleted, err := etcd.Delete(t.Context(), "/registry/witness")
	require.NoError(t, err)
	f.await(t, deleted.Header.Revision)
	f.stop(t)

	last = etcd.Set(t, "/registry/busy", "new")
	follow(t, store, etcd.URL, registry).await(t, last)
	require.Equal(t, heldBy(t, etcd.Client), stored(t, store))
}
