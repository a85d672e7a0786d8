//go:build migration

package e2e

import (
	"encoding/base64"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
)

var cutoverSeed = flag.Uint64("cutover-seed", 1, "the seed of TestCutoverSurvivesFaults")

// cutoverStep is a call of the command to Spanner: the commit that first writes a text into the record, or the call after that.
type cutoverStep struct {
	name, text string
	after      bool
}

var cutoverSteps = []cutoverStep{
	{"claiming", `"catching up"`, false},
	{"catching up", `"catching up"`, true},
	{"closing", `"closing"`, false},
	{"closed", `"closing"`, true},
	{"switching", `"moved"`, false},
	{"switched", `"moved"`, true},
}

func commits(call faultproxy.Call, text string) bool {
	commit, _ := call.Request.(*spannerpb.CommitRequest)
	for _, mutation := range commit.GetMutations() {
		for _, row := range mutation.GetInsertOrUpdate().GetValues() {
			for _, cell := range row.GetValues() {
				if value, _ := base64.StdEncoding.DecodeString(cell.GetStringValue()); strings.Contains(string(value), text) {
					return true
				}
			}
		}
	}
	return false
}

// The seed chooses the clients' calls, the replica, how long after its step each fault comes, and how long it lasts.
func TestCutoverSurvivesFaults(t *testing.T) {
	// gRPC logs each attempt to reach a process that the test has stopped.
	testkit.QuietLogs(t)
	cases := uint64(0)
	for _, step := range cutoverSteps {
		for _, victim := range []string{"cutover", "mirror", "replica", "leader"} {
			for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
				cases++
				random := rand.New(rand.NewPCG(*cutoverSeed, cases))
				t.Run(fmt.Sprintf("%s/%s/%s", step.name, victim, map[syscall.Signal]string{syscall.SIGKILL: "killed", syscall.SIGSTOP: "frozen"}[signal]), func(t *testing.T) {
					t.Parallel()
					testCutoverFault(t, step, victim, signal, random)
				})
			}
		}
	}
}

func testCutoverFault(t *testing.T, step cutoverStep, victim string, signal syscall.Signal, random *rand.Rand) {
	s := newMoveSite(t, "etcd")
	s.startReplicas()
	clients := s.record(random.Uint64())
	clients.awaitProgress(0, 1)
	mirror, leader, struck := s.follow(), s.leader(), random.IntN(2)
	proxy, err := faultproxy.Start(s.spannerHost)
	require.NoError(t, err)
	defer proxy.Close()

	// The proxy holds the step's call until the signal has been sent, or for the late ones until it is on its way.
	reached, release := make(chan struct{}), make(chan struct{})
	hold, written := sync.OnceFunc(func() {
		close(reached)
		<-release
	}), false
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if writes := commits(call, step.text); step.after && written || !step.after && writes {
			hold()
		} else if writes {
			written = true
		}
		return faultproxy.Fault{}
	})
	command := operator(local.Database).start(t, s.command(proxy.Host, "cutover", "--yes")...)
	process := map[string]*local.Process{"cutover": command, "mirror": mirror, "replica": s.replicas[struck].process, "leader": leader.process}[victim]
	select {
	case <-reached:
	case <-command.Exited():
		t.Fatal(command.Failure())
	}
	clients.longestWrite.Store(0)
	letGo := sync.OnceFunc(func() { close(release) })
	if random.IntN(2) == 0 {
		letGo()
		time.Sleep(time.Duration(random.IntN(10_000)) * time.Microsecond)
	}
	require.NoError(t, process.Signal(signal))
	letGo()

	// The cluster takes writes again with no help, and without the victim.
	time.Sleep(time.Second + time.Duration(random.IntN(4000))*time.Millisecond)
	clients.awaitProgress(1 - struck)
	if victim != "replica" {
		clients.awaitProgress(struck)
	}
	switch {
	case signal == syscall.SIGSTOP:
		require.NoError(t, process.Signal(syscall.SIGCONT))
	case victim == "replica":
		s.replicas[struck].start(t)
	case victim == "leader":
		leader.start(t)
	}
	s.leader()

	switchedAtOnce := command.Wait() == nil
	if !switchedAtOnce && victim == "mirror" && signal == syscall.SIGKILL {
		mirror = s.follow()
	}
	if victim == "cutover" || !switchedAtOnce {
		s.cutover()
	}
	clients.noteSwitch()
	if victim != "mirror" || signal == syscall.SIGSTOP {
		require.NoError(t, mirror.Wait())
	}
	clients.awaitProgress(0, 1)
	clients.check()
	_, err = s.etcd.Put(t.Context(), "/registry/late", "write")
	require.ErrorIs(t, err, rpctypes.ErrCorrupt)
	if victim == "cutover" || victim == "mirror" {
		require.Zero(t, clients.failed.Load(), "clients must see only a pause")
	}
	t.Logf("the first cutover ended well: %t; longest write %.2f s; %d calls failed", switchedAtOnce, time.Duration(clients.longestWrite.Load()).Seconds(), clients.failed.Load())
}
