package e2e

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	// soakVariable says how long to go on, such as 20m. Unset, there is one
	// kill and one freeze.
	soakVariable = "SPANNERSTORE_SOAK"
	// roundLength limits one database's history, all of which the emulator scans
	// for every change-stream query.
	roundLength = 90 * time.Second
)

func TestKillAndFreezeUnderLoad(t *testing.T) {
	var soak time.Duration
	if text := os.Getenv(soakVariable); text != "" {
		var err error
		soak, err = time.ParseDuration(text)
		require.NoError(t, err, "%s must be a duration, such as 20m", soakVariable)
	}
	end := time.Now().Add(soak)
	for round := 0; round == 0 || time.Now().Before(end) && !t.Failed(); round++ {
		t.Run(fmt.Sprint("round ", round), func(t *testing.T) {
			length := min(roundLength, time.Until(end)/2)
			onEachSpanner(t, func(t *testing.T) (string, []string) { return spannertest.NewDatabase(t), nil },
				func(t *testing.T, database string, flags ...string) {
					crashRound(t, length, local.SpannerFlags(database, flags...))
				})
		})
	}
}

func crashRound(t *testing.T, length time.Duration, flags []string) {
	servers := []*server{newServer(t, flags...), newServer(t, flags...), newServer(t, flags...)}
	start(t, servers...)
	defineWidgets(t, servers...)
	load := startLoad(t, servers)
	load.awaitProgress(t, servers...)

	faults := 0
	for end := time.Now().Add(length); faults == 0 || time.Now().Before(end); faults++ {
		a, b, c := servers[faults%3], servers[(faults+1)%3], servers[(faults+2)%3]

		a.process.Kill()
		load.awaitProgress(t, b, c)
		// With one dead and one frozen, perhaps inside a transaction, the last goes on alone.
		require.NoError(t, b.process.Signal(syscall.SIGSTOP))
		load.awaitProgress(t, c)
		start(t, a)
		load.awaitProgress(t, a, c)
		require.NoError(t, b.process.Signal(syscall.SIGCONT))
		load.awaitProgress(t, servers...)
	}

	load.stop()
	load.verify(t)
	for _, s := range servers {
		assert.NoError(t, s.WaitReady(t.Context(), s.process))
	}
	t.Logf("%d kills and freezes: %s", faults, load)
}
