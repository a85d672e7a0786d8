package cli

import (
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

func TestFrozenCutoverIsUndoneAndNeverSwitches(t *testing.T) {
	t.Parallel()
	for name, undo := range map[string]func(m *move, follower *job){
		"by a replica": func(m *move, follower *job) {
			follower.stop()
			_, err := m.serve(m.connect()).Put(m.Context(), counterKey, "waits for etcd")
			require.NoError(m, err)
		},
		"by the follower": func(*move, *job) {},
		"by --abort": func(m *move, follower *job) {
			follower.stop()
			require.ErrorContains(m, m.tryOnDatabase("import", "--abort"), "end it first")
			require.Contains(m, m.run("cutover", "--abort"), "Stopped the cutover")
		},
		"by the next cutover": func(m *move, follower *job) {
			follower.stop()
			m.fails("nothing was changed", "cutover")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMove(t)
			follower := m.follow()
			spanner := m.freezeWhen(func() bool { return m.recordSays(`"closing"`) })
			frozen := m.start(spanner, nil, "cutover", "--yes")
			<-spanner.frozen
			testkit.Eventually(t, "etcd is closed", m.etcdIsClosed)

			undo(m, follower)
			testkit.Eventually(t, "etcd is open", func() bool { return !m.etcdIsClosed() })
			m.etcd.Set(t, "/registry/late", "write")
			spanner.thaw()
			require.ErrorContains(t, frozen.wait(), "the cluster stays in etcd")
			require.True(t, m.recordSays(`"importing"`))
			require.False(t, m.etcdIsClosed())
			if name == "by the follower" {
				testkit.Eventually(t, "the follower goes on", func() bool { return m.stored("/registry/late").Key != "" })
			}
		})
	}
}

func TestAbortStopsACutoverThatHasNotClosedEtcdYet(t *testing.T) {
	t.Parallel()
	for name, abortDuring := range map[string]func(m *move, abort func()) *job{
		"while it checks": func(m *move, abort func()) *job {
			var running atomic.Pointer[job]
			spanner := m.freezeWhen(func() bool { return running.Load() != nil && strings.Contains(running.Load().said(), "Mirror:") })
			running.Store(m.start(spanner, nil, "cutover", "--yes"))
			<-spanner.frozen
			abort()
			spanner.thaw()
			return running.Load()
		},
		"while it asks": func(m *move, abort func()) *job {
			asked, answered := make(chan struct{}), make(chan struct{})
			defer close(answered)
			running := m.start(m.connect(), slowAnswer(func() {
				close(asked)
				<-answered
			}), "cutover")
			<-asked
			abort()
			return running
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMove(t)
			m.serve(m.connect())
			follower := m.follow()
			running := abortDuring(m, func() { require.Contains(t, m.run("cutover", "--abort"), "The cluster stays in etcd") })
			require.ErrorContains(t, running.wait(), "--abort` has stopped this cutover")
			require.True(t, m.recordSays(`"importing"`))
			require.False(t, m.etcdIsClosed())

			require.Contains(t, m.run("cutover", "--yes"), "Switched.", "a cutover that begins after the abort")
			require.NoError(t, follower.wait())
		})
	}
}

func TestReplicaLiftsAnAlarmThatArrivesLate(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t), t.Context()
	replica := m.serve(m.connect())
	counter := startCounting(t, replica)
	m.follow()
	spanner := m.freezeWhen(func() bool { return m.recordSays(`"closing"`) })
	interrupted := m.start(spanner, nil, "cutover", "--yes")
	<-spanner.frozen
	testkit.Eventually(t, "etcd is closed", m.etcdIsClosed)
	alarms, err := m.etcd.AlarmList(ctx)
	require.NoError(t, err)
	interrupted.stop()
	spanner.thaw()
	require.ErrorContains(t, interrupted.wait(), "the cluster stays in etcd")
	counter.awaitProgress(t)

	late := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT, MemberID: alarms.Alarms[0].MemberID}
	_, err = pb.NewMaintenanceClient(m.etcd.ActiveConnection()).Alarm(ctx, late)
	require.NoError(t, err)
	counter.awaitProgress(t)
	require.Contains(t, m.run("cutover", "--abort"), "The cluster stays in etcd, which takes writes. Any cutover")

	first, second := m.start(m.connect(), nil, "cutover", "--yes"), m.start(m.connect(), nil, "cutover", "--yes")
	assert.NoError(t, first.wait())
	assert.NoError(t, second.wait())
	require.Equal(t, 1, strings.Count(first.said()+second.said(), "Switched."))
	counter.requireExactIn(m)
	require.True(t, m.etcdIsClosed())
}

func TestFrozenReplicaWritesToSpannerThoughEtcdIsOpenAgain(t *testing.T) {
	t.Parallel()
	m, ctx := newMove(t), t.Context()
	var freezing atomic.Bool
	spanner := m.freezeWhen(freezing.Load)
	frozen := m.serve(spanner)
	m.serve(m.connect())
	m.follow()
	freezing.Store(true)
	written := make(chan error)
	go func() {
		_, err := frozen.Put(ctx, counterKey, "from the frozen replica")
		written <- err
	}()
	<-spanner.frozen

	m.run("cutover", "--yes")
	_, err := m.etcd.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	require.NoError(t, err)
	spanner.thaw()
	require.NoError(t, <-written)
	require.Equal(t, "from the frozen replica", string(m.stored(counterKey).Value))
}
