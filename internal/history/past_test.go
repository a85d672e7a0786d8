package history

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

const streamRetention = 24 * time.Hour

// expiringStream adds what the fake lacks: a change stream that forgets.
type expiringStream struct {
	table.Client
	spanner *fakespanner.Spanner
}

func (c expiringStream) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	if query.Start < c.spanner.Now().Add(-streamRetention) {
		return table.ErrPartitionGone
	}
	return c.Client.Changes(ctx, query, visit)
}

type database struct {
	*fakespanner.Spanner
	t     *testing.T
	store *kv.Store
}

var eightPartitions = fakespanner.Config{Seed: 7, Tick: 5 * time.Millisecond, ReadLatency: time.Millisecond, CommitLatency: 3 * time.Millisecond, Partitions: 8}

func simulate(t *testing.T, test func(t *testing.T, d database)) {
	simulateOn(t, eightPartitions, test)
}

func simulateOn(t *testing.T, config fakespanner.Config, test func(t *testing.T, d database)) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		spanner := fakespanner.New(config)
		store := kv.New(expiringStream{spanner.Connect("operator"), spanner}, kv.Options{Database: "past", Transactions: kv.ProductionTransactions, Seed: 7})
		defer store.Close()
		time.Sleep(time.Minute)
		require.NoError(t, maintain.PrepareToWrite(t.Context(), store))
		test(t, database{spanner, t, store})
	})
}

// churn writes and deletes a few keys in bursts, while partitions split and merge.
func (d database) churn(rounds int, pause time.Duration) {
	random := rand.New(rand.NewPCG(uint64(d.Now()), 0))
	for round := range rounds {
		var writes []table.Write
		for _, n := range random.Perm(150)[:1+random.IntN(120)] {
			writes = append(writes, table.Write{
				Key: fmt.Sprintf("/%c/%d", 'a'+n%2, n), Expect: table.AnyRevision, Delete: random.IntN(3) == 0, Value: fmt.Append(nil, random.IntN(3)),
			})
		}
		_, err := d.store.WriteAll(d.t.Context(), writes)
		require.NoError(d.t, err)
		[]func(int){d.Merge, d.Split}[round%2](round)
		time.Sleep(pause)
	}
}

func (d database) open() *Past { return d.openOn(d.store) }

func (d database) openOn(store *kv.Store) *Past {
	heads, err := store.Heads(d.t.Context())
	require.NoError(d.t, err)
	return Until(store, heads, table.Prefix(""), 0)
}

func underA(key string) bool { return strings.HasPrefix(key, "/a/") }

func describe(c table.Change) string {
	if c.Kind == table.Deleted {
		c.Value = nil
	}
	return fmt.Sprintf("%d %d %s %s>%s", c.Revision, c.Kind, c.Key, c.Previous, c.Value)
}

func (d database) changesAbove(rev revision.Revision) (changes []string, err error) {
	err = d.open().Changes(d.t.Context(), rev, underA, func(change Change) error {
		changes = append(changes, describe(change.Change))
		return nil
	})
	return changes, err
}

func (d database) loggedAbove(rev revision.Revision) (changes []string) {
	for _, change := range d.Log() {
		if change.Revision > rev && underA(change.Key) {
			changes = append(changes, describe(change))
		}
	}
	return changes
}

func (d database) stateAt(rev revision.Revision) (rows []string, err error) {
	state, err := d.open().StateAt(d.t.Context(), rev, underA)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	for row, err := range state.Rows(d.t.Context(), table.Prefix("/")) {
		if err != nil {
			return nil, err
		}
		if row.Unknown {
			row.Value = []byte("unknown")
		}
		rows = append(rows, row.Key+" "+string(row.Value))
	}
	return rows, nil
}

func (d database) replayUpTo(rev revision.Revision) (rows []string) {
	values := map[string]string{}
	for _, change := range d.Log() {
		if change.Revision <= rev && underA(change.Key) {
			if values[change.Key] = string(change.Value); change.Kind == table.Deleted {
				delete(values, change.Key)
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		rows = append(rows, key+" "+values[key])
	}
	return rows
}

func TestThePastMatchesTheLogOnBothSidesOfVersionRetention(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.churn(24, 7*time.Minute)
		log := d.Log()
		require.NoError(t, maintain.Compact(t.Context(), d.store, log[len(log)-1].Revision))
		require.Less(t, log[len(log)/3].Revision.Timestamp(), d.Horizon())
		d.SetFaults(fakespanner.Faults{OmitChildren: 0.05, CutStream: 0.002})
		for i := 0; i < len(log); i += len(log) / 7 {
			changes, err := d.changesAbove(log[i].Revision)
			require.NoError(t, err)
			require.Equal(t, d.loggedAbove(log[i].Revision), changes)
			rows, err := d.stateAt(log[i].Revision)
			require.NoError(t, err)
			require.Equal(t, d.replayUpTo(log[i].Revision), rows)
		}
		require.Positive(t, d.Stats().OmittedChildren)
		require.Positive(t, d.Stats().SpanningCommits)
	})
}

func TestLostRecordsAreAnErrorPastVersionRetention(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.churn(10, time.Minute)
		time.Sleep(2 * time.Hour)
		d.SetFaults(fakespanner.Faults{DropRecord: 0.2})
		_, err := d.changesAbove(d.Log()[0].Revision)
		require.ErrorContains(t, err, "left out commits")
	})
}

func TestATimeOutOfReachNamesOneThatWorks(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.churn(2, time.Hour)
		origin := d.open().heads.Origin
		var refusal *OutOfReachError
		_, err := d.stateAt(origin - 1)
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, origin.Timestamp().Time(), refusal.Earliest)
		changes, err := d.changesAbove(d.open().Earliest())
		require.NoError(t, err)
		require.Equal(t, d.loggedAbove(0), changes)

		d.churn(4, 10*time.Hour)
		_, err = d.changesAbove(origin)
		require.ErrorAs(t, err, &refusal)
		_, err = d.stateAt(origin)
		require.ErrorAs(t, err, &refusal)
		require.WithinDuration(t, d.Now().Add(time.Minute-streamRetention).Time(), refusal.Earliest, 2*time.Second)
		time.Sleep(30 * time.Second)
		earliest := revision.FromTime(refusal.Earliest).Last()
		rows, err := d.stateAt(earliest)
		require.NoError(t, err)
		require.Equal(t, d.replayUpTo(earliest), rows)

		_, err = d.stateAt(d.Now().Add(time.Hour).Last())
		require.ErrorContains(t, err, "in the future")
	})
}

func TestAnExternalWriteHidesAValueOnlyPastVersionRetention(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		written, err := d.store.Write(t.Context(), table.Write{Key: "/a/1", Value: []byte("kept")})
		require.NoError(t, err)
		d.WriteExternally(table.Mutation{Key: "/a/1", Delete: true})
		rows, err := d.stateAt(written.Revision)
		require.NoError(t, err)
		require.Equal(t, []string{"/a/1 kept"}, rows)

		time.Sleep(2 * time.Hour)
		rows, err = d.stateAt(written.Revision)
		require.NoError(t, err)
		require.Equal(t, []string{"/a/1 unknown"}, rows)
	})
}

func TestMemoryDoesNotFollowTheHistory(t *testing.T) {
	const changes, valueBytes = 20_000, 1000
	simulate(t, func(t *testing.T, d database) {
		writeAll := func(fill string) {
			writes, value := make([]table.Write, 1000), []byte(strings.Repeat(fill, valueBytes))
			for n := range changes {
				if writes[n%1000] = (table.Write{Key: fmt.Sprintf("/a/%06d", n), Expect: table.AnyRevision, Value: value}); n%1000 == 999 {
					_, err := d.store.WriteAll(t.Context(), writes)
					require.NoError(t, err)
				}
			}
		}
		writeAll("a")
		then := d.open().heads.Revision
		writeAll("b")
		time.Sleep(2 * time.Hour)

		past := d.open()
		var mu sync.Mutex
		before, most, seen := testkit.LiveHeap(), int64(0), 0
		state, err := past.StateAt(t.Context(), then, func(string) bool {
			mu.Lock()
			defer mu.Unlock()
			if seen++; seen%(changes/10) == 0 {
				most = max(most, testkit.LiveHeap()-before)
			}
			return true
		})
		require.NoError(t, err)
		defer state.Close()
		t.Logf("at most %d KiB stayed in memory", most>>10)
		require.GreaterOrEqual(t, seen, changes)
		require.Less(t, most, int64(10<<20), "the old and new values take 40 MB")
	})
}
