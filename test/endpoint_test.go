package test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// replica is a process of `spannerstore serve`, behind a proxy of its own.
type replica struct {
	binary, database, url string
	proxy                 *faultproxy.Proxy
	process               *exec.Cmd
}

func startReplica(t *testing.T, binary, database string) *replica {
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r := &replica{binary: binary, database: database, url: "http://" + free.Addr().String(), proxy: testkit.StartProxy(t)}
	require.NoError(t, free.Close())
	r.start(t)
	return r
}

func (r *replica) start(t *testing.T) {
	process := exec.CommandContext(t.Context(), r.binary, "serve", "--database="+r.database, "--listen-client-urls="+r.url, "--watch-progress-notify-interval=300ms")
	process.Env = append(os.Environ(), "SPANNER_EMULATOR_HOST="+r.proxy.Host)
	require.NoError(t, process.Start())
	t.Cleanup(func() { _ = process.Wait() }) // The test's context has killed it, if nothing else did.
	r.process = process
	testkit.Eventually(t, "the replica is ready", func() bool {
		response, err := http.Get(r.url + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
}

func (r *replica) end(t *testing.T, signal syscall.Signal) error {
	require.NoError(t, r.process.Process.Signal(signal))
	return r.process.Wait()
}

func TestEndpointProcesses(t *testing.T) {
	testkit.QuietLogs(t)
	binary := filepath.Join(t.TempDir(), "spannerstore")
	build := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", binary, "../cmd/spannerstore")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)

	for name, run := range map[string]func(*testing.T, *replica, *replica){"faults": endpointUnderFaults, "SIGTERM": endpointDrains} {
		t.Run(name, func(t *testing.T) {
			testkit.UseOwnEmulator(t)
			database := spannertest.NewDatabase(t)
			run(t, startReplica(t, binary, database), startReplica(t, binary, database))
		})
	}
}

// overEtcd suits upstream's store to the workload, which asks for progress even once its own watch has timed out.
type overEtcd struct{ storage.Interface }

func (o overEtcd) RequestWatchProgress(ctx context.Context) error {
	if err := o.Interface.RequestWatchProgress(ctx); !errors.Is(err, ctx.Err()) {
		return err
	}
	return nil
}

// endpointUnderFaults records one history through upstream's store on etcd's client,
// and through the library. Lists and watches keep moving between the two.
func endpointUnderFaults(t *testing.T, a, b *replica) {
	c := &faultyCluster{
		workload: &workload{t: t, pause: 50 * time.Millisecond, writers: 4, readers: 2, largeKiB: 1},
		proxies:  []*faultproxy.Proxy{a.proxy, b.proxy},
	}
	c.history.SpannerTime = func() revision.Timestamp { return revision.FromTime(time.Now()) }
	created := c.history.SpannerTime()
	library := open(t, spannerstore.Config{Database: a.database, ProgressInterval: 300 * time.Millisecond}, tuning.Tuning{})
	c.stores = []server{library}
	for _, urls := range [][]string{{a.url}, {b.url}, {a.url, b.url}} {
		store := pods.Etcd3StoreAt(t, storagebackend.Config{Prefix: prefix, Codec: pods.Codec}, urls...)
		c.stores = append(c.stores, server{Interface: overEtcd{store}, backend: library.backend, kv: library.kv})
	}
	isCommit := func(call faultproxy.Call) bool { return call.Method == "Commit" }
	c.run(func() {
		for _, loss := range lostReplies {
			c.spoil(5, 0.4, isCommit, faultproxy.Fault{LoseReply: loss})
		}
		c.spoil(10, 0.5, isCommit, faultproxy.Fault{Refuse: status.Error(codes.Aborted, "injected abort")})
		c.spoil(50, 0.3, func(faultproxy.Call) bool { return true }, faultproxy.Fault{Delay: 150 * time.Millisecond})
		for _, r := range []*replica{a, b, a} {
			r.proxy.Cut()
			c.awaitWrites(10)
			require.Error(t, r.end(t, syscall.SIGKILL))
			r.start(t)
			c.awaitWrites(20)
		}
	})
	c.settle(2 * testkit.Patience)
	truth := checker.Truth{Log: decodeLog(t, readLog(t, a.database)), Created: created, Keeps: time.Hour}
	require.NoError(t, c.history.Check(truth))
	t.Logf("%d operations, %d changes, %d lists and %d watches", len(c.history.Operations), len(truth.Log), len(c.history.Lists), len(c.history.Watches))
}

func endpointDrains(t *testing.T, a, b *replica) {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{a.url, b.url}, Logger: zap.NewNop()})
	require.NoError(t, err)
	defer client.Close()
	events := client.Watch(t.Context(), "/", clientv3.WithPrefix())
	var written atomic.Int64
	var stop atomic.Bool
	var writers sync.WaitGroup
	for writer := range 8 {
		writers.Go(func() {
			for !stop.Load() {
				_, err := client.Put(t.Context(), fmt.Sprint("/", writer), "")
				assert.NoError(t, err)
				written.Add(1)
			}
		})
	}
	awaitWrites := func() {
		goal := written.Load() + 50
		testkit.Eventually(t, "writes go on", func() bool { return written.Load() >= goal })
	}
	for _, r := range []*replica{a, b} {
		awaitWrites()
		assert.NoError(t, r.end(t, syscall.SIGTERM))
		awaitWrites()
		r.start(t)
	}
	stop.Store(true)
	writers.Wait()

	_, err = client.Put(t.Context(), "/last", "")
	require.NoError(t, err)
	seen := int64(0)
	for last := ""; last != "/last"; {
		response := <-events
		require.NotEmpty(t, response.Events, response.Err())
		seen, last = seen+int64(len(response.Events)), string(response.Events[len(response.Events)-1].Kv.Key)
	}
	require.Equal(t, written.Load()+1, seen)
}
