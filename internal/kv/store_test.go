package kv

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

const ms = time.Millisecond

// fixture is a store on the fake, in virtual time.
type fixture struct {
	*testing.T
	*Store
	fake   *fakespanner.Spanner
	client *fakespanner.Client
}

func withStore(t *testing.T, run func(fixture)) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		f := fixture{T: t, fake: fakespanner.New(fakespanner.Production)}
		f.client = f.fake.Connect("a")
		f.Store = New(f.client, Options{Database: t.Name(), Transactions: ProductionTransactions, Seed: 1})
		defer f.Close()
		run(f)
	})
}

func (f fixture) apply(w table.Write) revision.Revision {
	f.Helper()
	result, err := f.Write(f.Context(), w)
	require.NoError(f, err)
	require.True(f, result.Applied)
	return result.Revision
}

func (f fixture) put(key, value string) revision.Revision {
	f.Helper()
	return f.apply(table.Write{Key: key, Expect: table.AnyRevision, Value: []byte(value)})
}

func (f fixture) calls(tag string) int { return int(f.client.Traffic().Calls[tag]) }

func timed(work func()) time.Duration {
	started := time.Now()
	work()
	return time.Since(started)
}

func numbered(count int, template table.Write) (writes []table.Write) {
	for i := range count {
		template.Key = fmt.Sprintf("/%05d", i)
		writes = append(writes, template)
	}
	return writes
}
