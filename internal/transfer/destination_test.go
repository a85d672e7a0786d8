package transfer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func sorted(lists ...[]Entry) []Entry {
	return slices.SortedFunc(slices.Values(slices.Concat(lists...)), func(a, b Entry) int { return strings.Compare(a.Key, b.Key) })
}

func TestImportFinishesBesideARowThatAppeared(t *testing.T) {
	entries, store := numbered("/registry/", flushWrites+1, 50), newFakeStore(t)
	created := []Entry{{Key: "/registry/configmaps/default/mine", Value: []byte("made meanwhile")}}
	result, err := Import(t.Context(), store, sourceOf(t, entries), onceWritten(1, func() { fill(t, store, created) }))
	require.NoError(t, err)
	require.Equal(t, Kept{Objects: 1, First: created[0].Key}, result.Kept)
	require.Equal(t, sorted(entries, created), stored(t, store))
}

func TestNoCommandOfAnImportTouchesAnothersRow(t *testing.T) {
	entries := numbered("/registry/", flushWrites+2, 50)
	source, other := sourceOf(t, entries), sourceOf(t, entries[1:])
	restart := registry
	restart.Restart = true
	for name, key := range map[string]string{"imported already": entries[1].Key, "still to be imported": entries[flushWrites+1].Key} {
		t.Run(name, func(t *testing.T) {
			store := newFakeStore(t)
			theirs := []Entry{{Key: key, Value: []byte("edited")}, {Key: "/registry/z", Value: []byte("created")}}
			_, err := Import(t.Context(), store, source, onceWritten(1, func() { fill(t, store, theirs) }))
			require.ErrorContains(t, err, key)
			_, err = Import(t.Context(), store, source, registry)
			require.ErrorContains(t, err, "is never overwritten")
			_, err = Import(t.Context(), store, other, restart)
			require.ErrorContains(t, err, "is never overwritten")

			aborted, err := Abort(t.Context(), store, "/", Silent{})
			require.NoError(t, err)
			require.Equal(t, Kept{Objects: 2, First: key}, aborted.Kept)
			require.Equal(t, theirs, stored(t, store))
			require.Empty(t, storedUnder(t, store, table.LedgerKeyPrefix))
		})
	}
}

// Commits fail before and after they are applied, so imports end at every step, with outcomes unknown.
func TestAbortAfterAnyFailureLeavesExactlyTheRowsOfOthers(t *testing.T) {
	entries := numbered("/registry/", 120, 50)
	sources := []Source{sourceOf(t, entries), sourceOf(t, numbered("/registry/", 90, 60))}
	aborts := 0
	for seed := range uint64(40) {
		database, random := fakespanner.New(fakespanner.Config{Seed: seed}), rand.New(rand.NewPCG(seed, 0))
		server, theirs := storeOn(t, database), map[string]Entry{}
		finished := false
		for run := 0; run < 3 && !finished; run++ {
			database.SetFaults(fakespanner.Faults{LoseReply: 0.15, LoseRequest: 0.1})
			command := storeOn(t, database)
			_, err := Import(t.Context(), command, sources[random.IntN(2)], ImportOptions{Prefix: "/registry/", Restart: true, Progress: Silent{}})
			command.Close()
			database.SetFaults(fakespanner.Faults{})
			if finished = err == nil || !heads(t, server).Importing("/registry/"); !finished {
				edit := Entry{Key: entries[random.IntN(len(entries))].Key, Value: fmt.Append(nil, "edit ", run)}
				fill(t, server, []Entry{edit})
				theirs[edit.Key] = edit
			}
		}
		if finished {
			continue
		}
		aborts++
		_, err := Abort(t.Context(), server, "/", Silent{})
		require.NoError(t, err, seed)
		left := map[string]Entry{}
		for _, entry := range stored(t, server) {
			left[entry.Key] = entry
		}
		require.Equal(t, theirs, left, seed)
	}
	require.Greater(t, aborts, 5)
}

func TestSuccessorWaitsOutTheWritesOfAKilledFollower(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store, late := newFakeStore(t), Entry{Key: "/registry/late", Value: []byte("in flight")}
		killed, err := claimDestination(t.Context(), store, &Marker{Prefix: "/registry/", Follow: &checkpoint{}})
		require.NoError(t, err)
		killed.marker.Busy = true
		require.NoError(t, killed.marker.save(t.Context(), store))
		require.NoError(t, killed.stage(&late, nil))
		var arriving sync.WaitGroup
		arriving.Go(func() {
			time.Sleep(busyTimeout)
			assert.NoError(t, killed.write(t.Context()))
		})

		_, err = Abort(t.Context(), store, "/", Silent{})
		require.NoError(t, err)
		arriving.Wait()
		require.Empty(t, stored(t, store))
	})
}

func TestUnfinishedImportOfTheFirstRelease(t *testing.T) {
	entries := numbered("/registry/", 3, 50)
	source := sourceOf(t, entries)
	done, err := Import(t.Context(), newFakeStore(t), source, registry)
	require.NoError(t, err)
	// That release kept no ledger.
	leftBehind := func(prefix string, others ...Entry) *kv.Store {
		store := newFakeStore(t)
		fill(t, store, slices.Concat(entries[:2], others, []Entry{{Key: table.ImportKey, Value: []byte(prefix + "\n" + done.Checksum)}}))
		return store
	}

	store := leftBehind("/")
	_, err = Import(t.Context(), store, source, everything)
	require.NoError(t, err)
	require.Equal(t, entries, stored(t, store))
	require.Empty(t, heads(t, store).Imports)

	store = leftBehind("/")
	_, err = Abort(t.Context(), store, "/", Silent{})
	require.NoError(t, err)
	require.Empty(t, stored(t, store))

	// Inside a cluster, any of the rows may be an apiserver's.
	store = leftBehind("/registry/configmaps/default/", Entry{Key: "/registry/namespaces/default"})
	aborted, err := Abort(t.Context(), store, "/", Silent{})
	require.NoError(t, err)
	require.EqualValues(t, 2, aborted.Kept.Objects)
	require.Len(t, stored(t, store), 3)
}

func TestLedgerFollowsTheObjectsAndNotTheirChanges(t *testing.T) {
	ctx, store := t.Context(), newFakeStore(t)
	written, err := openLedger(ctx, store, "/registry/")
	require.NoError(t, err)
	steady, changing := &table.Row{Key: "/registry/steady"}, &table.Row{Key: "/registry/changing"}
	require.NoError(t, written.record(ctx, []fingerprint{fingerprintOf(steady.Key, nil)}))
	for i := range 3 * sparePages {
		old := fingerprintOf(changing.Key, changing.Value)
		changing.Value = fmt.Append(nil, i)
		require.NoError(t, written.record(ctx, []fingerprint{fingerprintOf(changing.Key, changing.Value)}))
		written.forget([]fingerprint{old})
	}
	require.LessOrEqual(t, len(storedUnder(t, store, table.LedgerKeyPrefix)), sparePages)

	read, err := openLedger(ctx, store, "/registry/")
	require.NoError(t, err)
	require.True(t, read.owns(steady))
	require.True(t, read.owns(changing))
	require.False(t, read.owns(&table.Row{Key: changing.Key, Value: []byte("0")}))
}
