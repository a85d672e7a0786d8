package cli

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
)

// asCommandVariable makes the test binary the command, for tests that need a process.
const asCommandVariable = "SPANNERSTORE_TEST_AS_COMMAND"

func TestCtrlCSaysInterruptedAndNoMore(t *testing.T) {
	o, _ := newCluster(t)
	for hung, args := range map[string][]string{
		"heads":   {"ls"},
		"list":    {"get", "pods"},
		"changes": {"history"},
		"Commit":  {"rm", "pods", "web", "--yes"},
	} {
		proxy, reached := testkit.StartProxy(t), make(chan struct{}, 1)
		proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
			if call.Tag != hung && call.Method != hung {
				return faultproxy.Fault{}
			}
			select {
			case reached <- struct{}{}:
			default:
			}
			return faultproxy.Fault{Delay: testkit.Patience}
		})
		var stderr strings.Builder
		process := exec.CommandContext(t.Context(), os.Args[0], append(args, "--database", o.database)...)
		process.Env, process.Stderr = append(os.Environ(), asCommandVariable+"=1", "SPANNER_EMULATOR_HOST="+proxy.Host), &stderr
		require.NoError(t, process.Start())
		testkit.Eventually(t, hung+" hangs", func() bool { return len(reached) > 0 })
		require.NoError(t, process.Process.Signal(os.Interrupt))
		require.EqualError(t, process.Wait(), "exit status 1")
		require.Regexp(t, `^Error: .*interrupted\n$`, stderr.String(), hung)
	}
}

func TestTheLibrarysErrorsReadAsWarnings(t *testing.T) {
	var printed strings.Builder
	log := klog.New(warningLog{to: &printed}).WithValues("database", "cluster")
	log.Info("Making every client list again")
	log.Error(errors.New("no route"), "Spanner has not answered", "attempt", 2)
	require.Equal(t, "Warning: Spanner has not answered: no route\n", printed.String())
}
