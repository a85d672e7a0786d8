//go:build migration

package e2e

import (
	"context"
	"flag"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

var cutoverCases = flag.String("cutover-cases", "own,etcd,1000",
	"the runs of TestCutoverOfACluster, with spaces between. Each is own or a version of Kubernetes in bin/stock, a file of etcd in bin, and a number of ConfigMaps.")

func TestCutoverOfACluster(t *testing.T) {
	// gRPC logs each attempt to reach a process that the test has stopped.
	testkit.QuietLogs(t)
	for one := range strings.FieldsSeq(*cutoverCases) {
		t.Run(strings.ReplaceAll(one, "stock/", ""), func(t *testing.T) {
			parts := strings.Split(one, ",")
			objects, err := strconv.Atoi(parts[2])
			require.NoError(t, err)
			testCutoverOfACluster(newMoveSite(t, parts[1]), parts[0], objects)
		})
	}
}

func testCutoverOfACluster(s *moveSite, kubernetes string, objects int) {
	t := s.T
	s.fill(objects)
	a, b := newServer(t), newServer(t)
	addresses := map[*server]string{a: addressA, b: addressB}
	startOn := func(server *server, storage []string) {
		if kubernetes != "own" {
			server.Binary = stockBinary(kubernetes, "kube-apiserver")
		}
		if server.process != nil {
			server.stop(t)
		}
		server.EmulatorHost = s.spannerHost
		server.Flags = append([]string{"--etcd-compaction-interval=5s", "--endpoint-reconciler-type=lease", "--advertise-address=" + addresses[server]}, storage...)
		start(t, server)
	}
	startOn(a, s.apiserverFlags(s.etcdURLs()))
	startOn(b, s.apiserverFlags(s.etcdURLs()))
	defineWidgets(t, a, b)
	s.startReplicas()

	// The two run side by side, one on etcd and one on the replicas.
	startOn(a, s.apiserverFlags(s.replicaURLs()))
	controllers := local.NewComponents(t.Context())
	defer controllers.Kill()
	require.NoError(t, controllers.StartControllerManager(&a.APIServer, "--leader-elect=true"))
	scaleWorkload(t, b, 2)
	started := time.Now()
	mirror := s.follow()
	copied := time.Since(started)
	operator(local.Database).fails(t, "reaches etcd without a replica", s.command(s.spannerHost, "cutover", "--yes")...)
	startOn(b, s.apiserverFlags(s.replicaURLs()))

	a.createEvent(t, "before")
	leader := leaseOfControllers(t, a)
	ledgers, counter, clients := startLoad(t, []*server{a, b}), startCounter(t, a, b), s.record(1)
	ledgers.awaitProgress(t, a, b)
	output := s.cutover()
	clients.noteSwitch()
	t.Log(output)
	b.createEvent(t, "after")
	a.createEvent(t, "with-a-lease-from-before")
	require.NoError(t, mirror.Wait())

	// This outlasts a leader's lease, and several compactions.
	for deadline := time.Now().Add(16 * time.Second); time.Now().Before(deadline); {
		ledgers.awaitProgress(t, a, b)
	}
	scaleWorkload(t, b, 4)
	ledgers.stop()
	counter.requireExact(t, b)
	ledgers.verify(t)
	require.EqualValues(t, ledgers.sent.Load(), len(ledgers.acknowledged), "no request may fail")
	clients.check()
	require.Zero(t, clients.failed.Load())
	require.NoError(t, context.Cause(controllers.Lost))
	now := leaseOfControllers(t, a)
	require.Equal(t, leader.HolderIdentity, now.HolderIdentity)
	require.Equal(t, leader.AcquireTime, now.AcquireTime)
	s.requireEventsExpire(3)
	t.Logf("RESULT %s: etcd was closed for %s s before the switch; the longest write took %.2f s at a replica, and %.2f s at an apiserver; "+
		"the longest list took %.2f s; the copy took %.1f s",
		t.Name(), regexp.MustCompile(`waited for (\S+) s`).FindStringSubmatch(output)[1],
		time.Duration(clients.longestWrite.Load()).Seconds(), time.Duration(counter.longest.Load()).Seconds(),
		time.Duration(counter.longestList.Load()).Seconds(), copied.Seconds())

	s.requireClosedUntilLifted(output)
	s.killEtcd()
	for _, r := range s.replicas {
		require.NoError(t, r.process.Stop())
		r.start(t)
	}
	if kubernetes == "own" {
		startOn(b, local.SpannerFlags(local.Database, local.FakeFlags(s.spannerHost)...))
	}
	scaleWorkload(t, b, 1)
}

// fill writes ConfigMaps of 2 KB straight into etcd, as an apiserver would store them.
func (s *moveSite) fill(objects int) {
	const perTransaction = 100
	for first := 0; first < objects; first += perTransaction {
		var puts []clientv3.Op
		for i := first; i < min(first+perTransaction, objects); i++ {
			name := fmt.Sprintf("filler-%07d", i)
			value, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), &corev1.ConfigMap{
				TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
				ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: namespace, UID: uuid.NewUUID()}, Data: map[string]string{"text": strings.Repeat("x", 1900)},
			})
			require.NoError(s, err)
			puts = append(puts, clientv3.OpPut("/registry/configmaps/"+namespace+"/"+name, string(value)))
		}
		_, err := s.etcd.Txn(s.Context()).Then(puts...).Commit()
		require.NoError(s, err)
	}
}

// scaleWorkload returns once the controllers have given a Deployment that many pods.
func scaleWorkload(t *testing.T, s *server, pods int) {
	t.Helper()
	ctx, labels := t.Context(), map[string]string{"app": "web"}
	deployments := s.client.AppsV1().Deployments(namespace)
	_, err := deployments.Patch(ctx, "web", types.MergePatchType, fmt.Appendf(nil, `{"spec":{"replicas":%d}}`, pods), metav1.PatchOptions{})
	if apierrors.IsNotFound(err) {
		_, err = deployments.Create(ctx, &appsv1.Deployment{ObjectMeta: named("web"), Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(pods)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "web", Image: "web"}}}},
		}}, metav1.CreateOptions{})
	}
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) {
		list, err := s.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
		require.NoError(t, err)
		assert.Len(t, list.Items, pods)
	})
}

func leaseOfControllers(t *testing.T, s *server) coordinationv1.LeaseSpec {
	t.Helper()
	lease, err := s.client.CoordinationV1().Leases("kube-system").Get(t.Context(), "kube-controller-manager", metav1.GetOptions{})
	require.NoError(t, err)
	return lease.Spec
}

// counter raises a number in a Lease by compare-and-swap, through each apiserver. It also lists, which waits for the watch cache.
// Any error but a conflict fails the test.
type counter struct {
	raised, longest, longestList atomic.Int64
	stop                         func()
}

func startCounter(t *testing.T, servers ...*server) *counter {
	_, err := servers[0].client.CoordinationV1().Leases(namespace).Create(t.Context(),
		&coordinationv1.Lease{ObjectMeta: named("counter"), Spec: coordinationv1.LeaseSpec{LeaseTransitions: new(int32(0))}}, metav1.CreateOptions{})
	require.NoError(t, err)
	running, cancel := context.WithCancel(t.Context())
	var writers sync.WaitGroup
	c := &counter{stop: func() {
		cancel()
		writers.Wait()
	}}
	t.Cleanup(c.stop)
	for _, s := range servers {
		for _, request := range []func(context.Context, *server) error{c.list, c.raise} {
			writers.Go(func() {
				for running.Err() == nil && assert.NoError(t, request(context.WithoutCancel(running), s)) {
					time.Sleep(writePause)
				}
			})
		}
	}
	return c
}

func (c *counter) raise(ctx context.Context, s *server) error {
	leases, started := s.client.CoordinationV1().Leases(namespace), time.Now()
	defer func() { noteLongest(&c.longest, time.Since(started)) }()
	lease, err := leases.Get(ctx, "counter", metav1.GetOptions{})
	if err != nil {
		return err
	}
	*lease.Spec.LeaseTransitions++
	if _, err = leases.Update(ctx, lease, metav1.UpdateOptions{}); err == nil {
		c.raised.Add(1)
	} else if apierrors.IsConflict(err) {
		return nil
	}
	return err
}

func (c *counter) list(ctx context.Context, s *server) error {
	started, raised := time.Now(), c.raised.Load()
	list, err := s.client.CoordinationV1().Leases(namespace).List(ctx, metav1.ListOptions{})
	noteLongest(&c.longestList, time.Since(started))
	if err == nil && int64(*list.Items[0].Spec.LeaseTransitions) < raised {
		return fmt.Errorf("a list has the count %d, after %d had been acknowledged", *list.Items[0].Spec.LeaseTransitions, raised)
	}
	return err
}

func (c *counter) requireExact(t *testing.T, s *server) {
	c.stop()
	lease, err := s.client.CoordinationV1().Leases(namespace).Get(t.Context(), "counter", metav1.GetOptions{})
	require.NoError(t, err)
	require.EqualValues(t, c.raised.Load(), *lease.Spec.LeaseTransitions)
}

func (s *moveSite) requireEventsExpire(atLeast int) {
	events := 0
	for _, row := range s.spanner.Rows() {
		if strings.HasPrefix(row.Key, "/registry/events/") {
			require.InDelta(s, time.Hour, row.TTL, float64(20*time.Minute), row.Key)
			events++
		}
	}
	require.GreaterOrEqual(s, events, atLeast)
}

// requireClosedUntilLifted also checks that no refused write comes back from etcd's log.
func (s *moveSite) requireClosedUntilLifted(output string) {
	ctx := s.Context()
	refused := func() *clientv3.GetResponse {
		found, err := s.etcd.Get(ctx, "/registry/refused")
		require.NoError(s, err)
		return found
	}
	last := refused().Header.Revision
	for range 2 {
		for _, url := range s.etcdURLs() {
			client := s.connect(url)
			_, err := client.Put(ctx, "/registry/refused", "write")
			require.ErrorIs(s, err, rpctypes.ErrCorrupt)
			_, err = client.Delete(ctx, "/registry/namespaces/default")
			require.ErrorIs(s, err, rpctypes.ErrCorrupt)
		}
		s.killEtcd()
		s.startEtcd()
		require.Equal(s, last, refused().Header.Revision)
	}
	s.runPrinted(output)
	s.killEtcd()
	s.startEtcd()
	require.Empty(s, refused().Kvs)
	kept, err := s.etcd.Get(ctx, "/registry/namespaces/default")
	require.NoError(s, err)
	require.Len(s, kept.Kvs, 1)
	_, err = s.etcd.Put(ctx, "/opened", "again")
	require.NoError(s, err)
}
