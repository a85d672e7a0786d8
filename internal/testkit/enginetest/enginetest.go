// Package enginetest gives tests an engine together with the store beneath it,
// through which they play a writer that no record stops.
package enginetest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// FakeDatabase is the name of every database that is not on the emulator.
const FakeDatabase = "projects/test/instances/test/databases/test"

// Process is one process's connection to a database. It closes when the test ends.
type Process struct {
	*kv.Store
	Engine *engine.Engine
	t      testing.TB
}

// Connect opens a database on the emulator.
func Connect(t testing.TB, database string) Process {
	t.Helper()
	return Tuned(t, database, tuning.Tuning{})
}

// On opens a stand-in for Spanner.
func On(t testing.TB, client table.Client) Process {
	t.Helper()
	return Tuned(t, FakeDatabase, tuning.Tuning{Client: client, KV: kv.Options{Transactions: kv.ProductionTransactions}})
}

// Tuned opens a database as tuned says.
func Tuned(t testing.TB, database string, tuned tuning.Tuning) Process {
	t.Helper()
	name, err := spannerdb.ParseName(database)
	require.NoError(t, err)
	p := Process{t: t}
	tuned.Opened = func(store *kv.Store) { p.Store = store }
	p.Engine, err = engine.Open(tuned.In(t.Context()), name)
	require.NoError(t, err)
	t.Cleanup(p.Engine.Close)
	return p
}

// Inspect looks at a prefix now.
func (p Process) Inspect(prefix string) *engine.Inspection {
	p.t.Helper()
	found, err := p.Engine.Inspect(p.t.Context(), prefix)
	require.NoError(p.t, err)
	return found
}

// Busy reports whether an import or a drop is unfinished on any key under a prefix.
func (p Process) Busy(prefix string) bool {
	p.t.Helper()
	return len(p.Inspect(prefix).Unfinished()) > 0
}

// Claim begins an import or a drop, or takes one over.
func (p Process) Claim(prefix string, state engine.State) *engine.Work {
	p.t.Helper()
	work, err := p.Inspect(prefix).Claim(p.t.Context(), state, engine.Notes{}, nil)
	require.NoError(p.t, err)
	return work
}
