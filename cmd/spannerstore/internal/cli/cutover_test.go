package cli

import (
	"context"
	"errors"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func TestCutoverUnderWriters(t *testing.T) {
	t.Parallel()
	directory, ctx := filepath.Join(t.TempDir(), "etcd"), t.Context()
	sameData := func(config *embed.Config) { config.Dir = directory }
	m := newMove(t, sameData)
	a, b := m.serve(m.connect()), m.serve(m.connect())
	counter := startCounting(t, a, b)
	counter.awaitProgress(t)
	require.NotEqual(t, "0", valueOf(t, m.etcd.Client, counterKey))
	require.Empty(t, m.stored(counterKey).Key)

	passedLease, err := a.Grant(ctx, 3600)
	require.NoError(t, err)
	_, err = b.Put(ctx, "/registry/events/default/before", "event", clientv3.WithLease(passedLease.ID))
	require.NoError(t, err)
	etcdsLease := m.etcd.Expiring(t, 2*time.Hour)
	compaction := m.etcd.Set(t, "compact_rev_key", "1")
	m.etcd.Set(t, "compact_rev_key", "2")
	changes := a.Watch(ctx, "/registry/", clientv3.WithPrefix(), clientv3.WithRev(compaction))
	require.NotEmpty(t, (<-changes).Events)

	follower := m.follow()
	m.fails("nothing was changed", "cutover")
	require.False(t, m.etcdIsClosed())
	said := m.run("cutover", "--yes")
	for _, line := range []string{"Replicas:   2, on ", "Copy:       equals the source, in 3 objects", "Switched.", "etcdctl --endpoints " + m.etcd.URL + " alarm disarm"} {
		require.Contains(t, said, line)
	}
	require.NoError(t, follower.wait())
	require.Contains(t, follower.said(), "the cluster has moved")
	counter.requireExactIn(m)

	var ended error
	for response := range changes {
		ended = response.Err()
	}
	require.ErrorIs(t, ended, rpctypes.ErrCompacted)
	_, err = b.Get(ctx, "/registry/", clientv3.WithPrefix(), clientv3.WithRev(compaction))
	require.ErrorIs(t, err, rpctypes.ErrCompacted, "the next page of a list")

	// An apiserver's compactor takes the key's value without a look at whether there is one.
	compared, err := a.Txn(ctx).If(clientv3.Compare(clientv3.Version("compact_rev_key"), "=", 2)).Else(clientv3.OpGet("compact_rev_key")).Commit()
	require.NoError(t, err)
	require.Len(t, compared.Responses[0].GetResponseRange().Kvs, 1)

	_, err = a.Put(ctx, "/registry/events/default/straight", "event", etcdsLease)
	require.NoError(t, err)
	require.Equal(t, 2*time.Hour, m.stored("/registry/events/default/straight").TTL)
	require.InDelta(t, time.Hour, m.stored("/registry/events/default/before").TTL, float64(10*time.Minute))

	require.Contains(t, m.run("cutover"), "had been made already")
	m.fails("the switch has been made", "cutover", "--abort")
	m.fails("nothing is left to import", "import", "--follow")
	m.etcd.Stop()
	m.etcd = etcdtest.Start(t, sameData)
	_, err = m.etcd.Delete(ctx, counterKey)
	require.ErrorIs(t, err, rpctypes.ErrCorrupt)

	m.etcd.Stop()
	_, err = m.serve(m.connect()).Put(ctx, "/registry/events/default/after", "event", clientv3.WithLease(passedLease.ID))
	require.NoError(t, err)
	require.Equal(t, time.Hour, m.stored("/registry/events/default/after").TTL)
}

func TestReplicaPassesOnWhatToolsAsk(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t), t.Context()
	replica := m.serve(m.connect())
	require.Equal(t, map[string]string{"/registry/namespaces/default": "namespace", counterKey: "0"}, savedAndRestored(t, clientv3.Config{Endpoints: replica.Endpoints()}))

	pages, err := pb.NewKVClient(replica.ActiveConnection()).RangeStream(ctx, &pb.RangeRequest{Key: []byte("/"), RangeEnd: []byte("0")})
	require.NoError(t, err)
	keys := 0
	for page, err := pages.Recv(); err != io.EOF; page, err = pages.Recv() { //nolint:errorlint // gRPC returns it bare.
		require.NoError(t, err)
		keys += len(page.RangeResponse.Kvs)
	}
	require.Equal(t, 2, keys)

	now, err := replica.Delete(ctx, "/registry/namespaces/", clientv3.WithPrefix())
	require.NoError(t, err)
	_, err = replica.Compact(ctx, now.Header.Revision)
	require.NoError(t, err)
	_, err = replica.Get(ctx, counterKey, clientv3.WithRev(1))
	require.ErrorIs(t, err, rpctypes.ErrCompacted)

	members, err := replica.MemberList(ctx)
	require.NoError(t, err)
	require.Equal(t, replica.Endpoints(), members.Members[0].ClientURLs, "a client must not be led to etcd")
	_, err = pb.NewMaintenanceClient(replica.ActiveConnection()).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT})
	require.ErrorContains(t, err, "does not serve")
}

// announce writes an apiserver's key as an apiserver does, until the test ends or stop is called.
func announce(t *testing.T, client *clientv3.Client, key string, ttl int64) (stop func()) {
	write := func(ctx context.Context) {
		if lease, err := client.Grant(ctx, ttl); err == nil {
			_, _ = client.Put(ctx, key, time.Now().String(), clientv3.WithLease(lease.ID)) // A closed etcd refuses it.
		}
	}
	write(t.Context())
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for pause.For(ctx, time.Second) {
			write(context.WithoutCancel(ctx))
		}
	}()
	stop = func() {
		cancel()
		<-ended
	}
	t.Cleanup(stop)
	return stop
}

func TestCutoverLeavesNoApiserverBehind(t *testing.T) {
	t.Parallel()
	const address = "/registry/masterleases/10.0.0."
	m := newMove(t)
	m.etcd.Set(t, "/registry/leases/kube-system/apiserver-gone", "the identity of one that has stopped")
	stopDirect := announce(t, m.etcd.Client, address+"2", 3)
	m.follow()
	m.fails(`an apiserver has the key "`+address+`2"`, "cutover", "--yes")

	replica := m.serve(m.connect())
	defer announce(t, replica.Client, address+"1", 15)()
	m.fails(`whoever wrote "`+address+`2" reaches etcd without a replica`, "cutover", "--yes")
	stopDirect()
	require.False(t, m.etcdIsClosed())
	require.Contains(t, m.run("cutover", "--yes"), "the apiservers are 10.0.0.1\n")
}

func TestReplicaOnAnotherDatabaseStopsTheCutoverOrStopsServing(t *testing.T) {
	t.Parallel()
	m := newMove(t)
	m.serve(m.connect())
	m.follow()
	elsewhere := &move{T: t, etcd: m.etcd, fake: fakespanner.New(fakespanner.Config{})}
	astray := elsewhere.serve(elsewhere.connect())
	counter := startCounting(t, astray)
	m.fails(`whoever wrote "/registry/counter" reaches etcd without a replica on this database`, "cutover", "--yes")
	counter.stop()

	// Nothing shows a replica that gets no writes.
	m.run("cutover", "--yes")
	testkit.Eventually(t, "the replica refuses to read from the old etcd", func() bool {
		_, err := pb.NewKVClient(astray.ActiveConnection()).Range(t.Context(), &pb.RangeRequest{Key: []byte(counterKey)})
		return err != nil && strings.Contains(err.Error(), "check this replica's --database")
	})
	readiness, err := http.Get(astray.Endpoints()[0] + "/readyz")
	require.NoError(t, err)
	require.NoError(t, readiness.Body.Close())
	require.Equal(t, http.StatusServiceUnavailable, readiness.StatusCode)
	elsewhere.refusesToServe("CORRUPT alarm")
	require.True(t, m.etcdIsClosed(), "a replica on another database must not lift the alarm")
}

func TestWritesWhoseClientsGiveUpDoNotStopACutover(t *testing.T) {
	t.Parallel()
	m := newMove(t)
	replica := m.serve(m.connect())
	m.follow()
	running, stop := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	defer writer.Wait()
	defer stop()
	writer.Go(func() {
		for i := 0; pause.For(running, time.Millisecond); i++ {
			ctx, cancel := context.WithTimeout(running, time.Duration(i%100)*20*time.Microsecond)
			_, _ = replica.Put(ctx, counterKey, "impatient") // Many fail, some of them after etcd has taken them.
			cancel()
		}
	})
	m.run("cutover", "--yes")
}

func TestCutoverRefusesASharedEtcdThoughAllOfItIsCopied(t *testing.T) {
	t.Parallel()
	m := newMove(t)
	m.etcd.Set(t, "/other/pods/a", "another cluster's")
	m.follow()
	m.fails("this etcd is shared, as it has keys under /other/, /registry/", "cutover", "--yes")
}

func TestOnlyThoseWhoCanOpenEtcdAgainTakePartInACutover(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t, func(config *embed.Config) { config.BcryptCost = 4 }), t.Context()
	for _, name := range []string{"root", "kube"} {
		_, addUser := m.etcd.UserAdd(ctx, name, "secret")
		_, addRole := m.etcd.RoleAdd(ctx, name)
		_, grantKeys := m.etcd.RoleGrantPermission(ctx, name, "\x00", "\x00", clientv3.PermissionType(clientv3.PermReadWrite))
		_, grantRole := m.etcd.UserGrantRole(ctx, name, name)
		require.NoError(t, errors.Join(addUser, addRole, grantKeys, grantRole))
	}
	_, err := m.etcd.AuthEnable(ctx)
	require.NoError(t, err)
	m.refusesToServe("the role root", "--user=kube:secret")
	counter := startCounting(t, m.serve(m.connect(), "--user=root:secret"))
	m.follow("--user=kube:secret")
	m.fails("the role root", "cutover", "--yes", "--user=kube:secret")
	said := m.run("cutover", "--yes", "--user=root:secret")
	require.Contains(t, said, "--user root alarm disarm")
	require.NotContains(t, said, "secret")
	counter.requireExactIn(m)
}

func TestImportGoesOnIfAReplicaStartsAsItBegins(t *testing.T) {
	t.Parallel()
	m := newMove(t)
	store := enginetest.On(t, m.connect())
	seen := store.Inspect("/registry/")
	m.serve(m.connect())
	_, err := seen.Claim(t.Context(), engine.Importing, engine.Notes{}, nil)
	require.NoError(t, err)
}

func TestCutoverChecksTheSourceAndTheCopy(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t), t.Context()
	m.fails("no import into /registry/ is following", "cutover", "--yes")
	replica := m.serve(m.connect())
	m.fails("passes the calls for /registry/ on to an etcd", "import", "--rehearsal")
	onReplica := &move{T: t, fake: m.fake, etcd: &etcdtest.Server{URL: replica.Endpoints()[0]}}
	onReplica.fails("cannot be closed to writes; to move its cluster, stop the apiservers", "cutover", "--yes")

	m.follow("--prefix=/registry")
	m.fails("no import into /other/ is following", "cutover", "--yes", "--prefix=/other")
	for _, key := range []string{"/other/pods/a", "no-slash"} {
		m.etcd.Set(t, key, "another's")
		m.fails(`etcd has keys outside /registry/, such as "`+key, "cutover", "--yes")
		_, err := m.etcd.Delete(ctx, key)
		require.NoError(t, err)
	}
	// What changes during the question counts too.
	asked := m.start(m.connect(), slowAnswer(func() { _, _ = m.etcd.Put(ctx, "/other/pods/a", "another's") }), "cutover")
	require.ErrorContains(t, asked.wait(), "keys outside")
	_, err := m.etcd.Delete(ctx, "/other/pods/a")
	require.NoError(t, err)

	store := enginetest.On(t, m.connect())
	put(t, store.Store, "/registry/stray", "row")
	m.fails(`"/registry/stray" is in the database but not in the source`, "cutover", "--yes")
	_, err = store.WriteAll(ctx, []table.Write{{Key: "/registry/stray", Expect: table.AnyRevision, Delete: true}, {Key: counterKey, Expect: table.AnyRevision, Delete: true}})
	require.NoError(t, err)
	m.fails(`"/registry/counter" is in the source but not in the database`, "cutover", "--yes")
	follower := m.follow("--restart")

	follower.stop()
	require.NoError(t, follower.wait())
	_, err = replica.Put(ctx, counterKey, "1")
	require.NoError(t, err)
	m.fails("the mirror is over 5s behind", "cutover", "--yes")
	m.fails("finish with `spannerstore cutover`", "import")

	damaged := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT, MemberID: 7}
	_, err = pb.NewMaintenanceClient(m.etcd.ActiveConnection()).Alarm(ctx, damaged)
	require.NoError(t, err)
	m.fails("either it is damaged", "cutover", "--yes")
	m.fails("CORRUPT alarm", "cutover", "--abort")
	require.True(t, m.etcdIsClosed())
}

func TestCutoverFinishesAStoppedClusterUnderAnotherPrefix(t *testing.T) {
	t.Parallel()
	m := newMove(t)
	replica := m.serve(m.connect())
	follower := m.follow("--to=/team-a")
	m.fails("would be left behind", "cutover", "--yes", "--to=/team-a")
	for _, running := range []*job{replica.job, follower} {
		running.stop()
		require.NoError(t, running.wait())
	}
	m.etcd.Set(t, counterKey, "late")
	m.fails("the same --from-etcd, --prefix, --to and --tenant", "cutover", "--yes")
	require.Contains(t, m.run("cutover", "--yes", "--to=/team-a"), "1 revision behind, which this command will copy")
	require.Equal(t, "late", string(m.stored("/team-a/counter").Value))
	require.True(t, m.etcdIsClosed())
}

func TestReplicaStartsOnlyWhereEtcdAndTheDatabaseAgree(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t), t.Context()
	m.refusesToServe(`but has others, such as "/registry/counter"`, "--etcd-prefix=/kubernetes.io")
	m.refusesToServe("none of the others can be", "--tenants")
	o := operator{t: t, database: enginetest.FakeDatabase}
	o.fails("--from-etcd is empty", "serve", "--from-etcd=")
	o.fails("--cacert describes the etcd of --from-etcd", "serve", "--cacert=ca.crt")

	m.follow()
	m.refusesToServe("the same --etcd-prefix as the apiservers", "--etcd-prefix=/")
	m.run("cutover", "--yes")
	m.refusesToServe("the same --etcd-prefix as the apiservers", "--etcd-prefix=/")
	another := &move{T: t, fake: m.fake, etcd: etcdtest.Start(t, func(config *embed.Config) { config.InitialClusterToken = "another" })}
	another.refusesToServe("from another etcd")

	// The operator goes back, and later tries again.
	_, err := m.etcd.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	require.NoError(t, err)
	m.refusesToServe("etcd has been opened again")
	m.etcd.Set(t, counterKey, "back on etcd")
	m.fails("something has lifted the cutover's alarm", "cutover", "--yes")
	require.NoError(t, m.tryOnDatabase("drop", "--prefix=/registry", "--yes", "--quiet-for=1ms"))
	replica := m.serve(m.connect())
	require.Equal(t, "back on etcd", valueOf(t, replica.Client, counterKey))
	replica.job.stop()
	require.NoError(t, replica.job.wait())

	m.run("import", "--yes")
	m.refusesToServe("which no cutover has brought there")
}

func TestOnlyPassingReplicasServeAClusterThatIsStillInEtcd(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*move){
		"it moves": func(m *move) {
			m.follow()
			m.run("cutover", "--yes")
		},
		"it moves with keys beside it": func(m *move) {
			m.etcd.Set(m.T, "/bootstrap/key", "k3s")
			m.follow()
			m.run("cutover", "--yes")
		},
		"the move is called off": func(m *move) {
			require.NoError(m, m.tryOnDatabase("open", "--prefix=/registry", "--yes"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, ctx := newMove(t), t.Context()
			m.serve(m.connect())
			plain := enginetest.On(t, m.connect()).Engine
			_, err := plain.Cluster("").Get(ctx, counterKey)
			require.ErrorContains(t, err, "is still in an etcd")
			require.ErrorContains(t, plain.Cluster("/registry/").Enter(ctx), "is still in an etcd")

			end(m)
			require.NoError(t, plain.Cluster("/registry/").Enter(ctx))
			_, err = plain.Cluster("/registry/").Write(ctx, table.Write{Key: "/registry/new"})
			require.NoError(t, err)
			if name != "the move is called off" {
				require.Equal(t, "0", valueOf(t, m.serve(m.connect()).Client, counterKey))
			}
		})
	}
}
