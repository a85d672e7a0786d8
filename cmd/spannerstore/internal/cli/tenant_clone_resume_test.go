package cli

import (
	"context"
	"fmt"
	"iter"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/harmless"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// beforeVerifying interrupts an import that has written all its rows.
type beforeVerifying struct {
	progress.Silent
	interrupt context.CancelFunc
}

func (b beforeVerifying) Begin(phase string, _ int64) {
	if phase == "verifying" {
		b.interrupt()
	}
}

func (c cloudCluster) interruptClone(to string, exact bool) {
	ctx, interrupt := context.WithCancel(c.t.Context())
	defer interrupt()
	options := transfer.CloneOptions{From: "blue", To: to, Progress: beforeVerifying{interrupt: interrupt}}
	if !exact {
		options.Plan = func(rows iter.Seq2[table.Row, error], etcdPrefix string) (transfer.Changes, error) {
			plan, err := harmless.Plan(ctx, rows, harmless.Options{Copy: to, EtcdPrefix: etcdPrefix})
			return plan.Changes, err
		}
	}
	_, err := transfer.Clone(ctx, enginetest.Connect(c.t, c.database).Engine, options)
	require.ErrorContains(c.t, err, "unfinished")
}

func TestResumedCloneIsWhatItsLastRunAskedFor(t *testing.T) {
	c := newCloudCluster(t, "/registry/", "")
	for _, beganExact := range []bool{true, false} {
		safe, exact := fmt.Sprint("safe-", beganExact), fmt.Sprint("exact-", beganExact)
		c.interruptClone(safe, beganExact)
		c.run("tenant", "clone", "blue", safe)
		c.requireHarmless(safe)

		c.interruptClone(exact, beganExact)
		c.run("tenant", "clone", "blue", exact, "--exact")
		require.Equal(t, c.valuesOf("blue"), c.valuesOf(exact))
	}
}
