package transfer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func sorted(lists ...[]table.Row) []table.Row {
	return slices.SortedFunc(slices.Values(slices.Concat(lists...)), func(a, b table.Row) int { return strings.Compare(a.Key, b.Key) })
}

func TestImportFinishesBesideARowThatAppeared(t *testing.T) {
	entries, store := etcdtest.Numbered("/registry/", engine.BatchWrites+1, 50), newFakeStore(t)
	created := []table.Row{{Key: "/registry/configmaps/default/mine", Value: []byte("made meanwhile")}}
	result, err := Import(t.Context(), store.Engine, sourceOf(t, entries), onceWritten(1, func() { fill(t, store, created) }))
	require.NoError(t, err)
	require.Equal(t, Kept{Objects: 1, First: created[0].Key}, result.Kept)
	require.Equal(t, sorted(entries, created), stored(t, store))
}

func TestNoCommandOfAnImportTouchesAnothersRow(t *testing.T) {
	entries := etcdtest.Numbered("/registry/", engine.BatchWrites+2, 50)
	source, other := sourceOf(t, entries), sourceOf(t, entries[1:])
	restart := registry
	restart.Restart = true
	for name, key := range map[string]string{"imported already": entries[1].Key, "still to be imported": entries[engine.BatchWrites+1].Key} {
		t.Run(name, func(t *testing.T) {
			store := newFakeStore(t)
			theirs := []table.Row{{Key: key, Value: []byte("edited")}, {Key: "/registry/z", Value: []byte("created")}}
			_, err := Import(t.Context(), store.Engine, source, onceWritten(1, func() { fill(t, store, theirs) }))
			require.ErrorContains(t, err, key)
			_, err = Import(t.Context(), store.Engine, source, registry)
			require.ErrorContains(t, err, "is never overwritten")
			_, err = Import(t.Context(), store.Engine, other, restart)
			require.ErrorContains(t, err, "is never overwritten")

			aborted, err := Abort(t.Context(), store.Engine, "/", progress.Silent{})
			require.NoError(t, err)
			require.Equal(t, Kept{Objects: 2, First: key}, aborted.Kept)
			require.Equal(t, theirs, stored(t, store))
			require.Empty(t, storedUnder(t, store, table.LedgerKeyPrefix))
		})
	}
}

// Commits fail before and after they are applied, so imports end at every step, with outcomes unknown.
func TestAbortAfterAnyFailureLeavesExactlyTheRowsOfOthers(t *testing.T) {
	entries := etcdtest.Numbered("/registry/", 120, 50)
	sources := []Source{sourceOf(t, entries), sourceOf(t, etcdtest.Numbered("/registry/", 90, 60))}
	aborts := 0
	for seed := range uint64(40) {
		database, random := fakespanner.New(fakespanner.Config{Seed: seed}), rand.New(rand.NewPCG(seed, 0))
		server, theirs := storeOn(t, database), map[string]table.Row{}
		finished := false
		for run := 0; run < 3 && !finished; run++ {
			database.SetFaults(fakespanner.Faults{LoseReply: 0.15, LoseRequest: 0.1})
			command := storeOn(t, database)
			_, err := Import(t.Context(), command.Engine, sources[random.IntN(2)], ImportOptions{Prefix: "/registry/", Restart: true, Progress: progress.Silent{}})
			command.Close()
			database.SetFaults(fakespanner.Faults{})
			if finished = err == nil || !server.Busy("/registry/"); !finished {
				edit := table.Row{Key: entries[random.IntN(len(entries))].Key, Value: fmt.Append(nil, "edit ", run)}
				fill(t, server, []table.Row{edit})
				theirs[edit.Key] = edit
			}
		}
		if finished {
			continue
		}
		aborts++
		_, err := Abort(t.Context(), server.Engine, "/", progress.Silent{})
		require.NoError(t, err, seed)
		left := map[string]table.Row{}
		for _, entry := range stored(t, server) {
			left[entry.Key] = entry
		}
		require.Equal(t, theirs, left, seed)
	}
	require.Greater(t, aborts, 5)
}

// The first release kept no ledger, and inside a cluster any of the rows may be an apiserver's.
func TestAbortWithoutALedgerSparesAPartOfACluster(t *testing.T) {
	store := newFakeStore(t)
	fill(t, store, cluster("/registry/", 2))
	_, err := store.Inspect("/registry/configmaps/").Claim(t.Context(), engine.Importing, engine.Notes{NoLedger: true}, nil)
	require.NoError(t, err)
	aborted, err := Abort(t.Context(), store.Engine, "/", progress.Silent{})
	require.NoError(t, err)
	require.EqualValues(t, 2, aborted.Kept.Objects)
	require.Len(t, stored(t, store), 3)
}

func TestLedgerFollowsTheObjectsAndNotTheirChanges(t *testing.T) {
	ctx, store := t.Context(), newFakeStore(t)
	d, err := claimDestination(ctx, store.Inspect("/registry/"), engine.Notes{}, nil, nil)
	require.NoError(t, err)
	steady, changing := &table.Row{Key: "/registry/steady"}, &table.Row{Key: "/registry/changing"}
	d.ledger.add(steady)
	for i := range 3 * sparePages {
		old := *changing
		changing.Value = fmt.Append(nil, i)
		d.ledger.add(changing)
		require.NoError(t, d.ledger.store(ctx))
		d.ledger.forget(&old)
	}
	require.LessOrEqual(t, len(storedUnder(t, store, table.LedgerKeyPrefix)), sparePages)

	require.NoError(t, d.open(ctx))
	read := d.ledger
	require.True(t, read.owns(steady))
	require.True(t, read.owns(changing))
	require.False(t, read.owns(&table.Row{Key: changing.Key, Value: []byte("0")}))
}
