package maintain

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// transactionsToExpire returns how many the servers began, for objects that fall due evenly over a time.
func transactionsToExpire(t *testing.T, servers, objects int, over time.Duration) (transactions int64) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		fake := fakespanner.New(fakespanner.Production)
		writer := kv.New(fake.Connect("writer"), kv.Options{Transactions: kv.ProductionTransactions, Seed: 99})
		defer writer.Close()
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		var clients []*fakespanner.Client
		for i := range servers {
			clients = append(clients, fake.Connect(fmt.Sprint(i)))
			store := kv.New(clients[i], kv.Options{Transactions: kv.ProductionTransactions, Seed: uint64(i + 1)})
			defer store.Close()
			require.NoError(t, PrepareToWrite(ctx, store))
			_, err := store.Heads(ctx)
			require.NoError(t, err)
			running.Go(func() { Run(ctx, store, 0, &ExternalWrites{}) })
		}
		defer running.Wait()
		defer stop()

		const groups = 100
		for group := range groups {
			writes := make([]table.Write, objects/groups)
			for i := range writes {
				writes[i] = table.Write{Key: fmt.Sprintf("/%03d/%d", group, i), TTL: 5 * time.Second}
			}
			running.Go(func() {
				_, err := writer.WriteAll(ctx, writes)
				assert.NoError(t, err)
			})
			time.Sleep(over / groups)
		}
		time.Sleep(10 * time.Second)

		created := map[string]revision.Timestamp{}
		for _, change := range fake.Log() {
			if change.Kind == table.Created {
				created[change.Key] = change.Revision.Timestamp()
				continue
			}
			require.InDelta(t, 6, change.Revision.Timestamp().Sub(created[change.Key]).Seconds(), 1, "seconds that it lived")
			delete(created, change.Key)
		}
		require.Len(t, fake.Log(), 2*objects)
		for _, client := range clients {
			transactions += client.Traffic().Calls[fakespanner.TagBegin] - 1 // The first was to prepare.
		}
	})
	return transactions
}

func TestTenServersExpireWithAtMostTwiceTheTransactionsOfOne(t *testing.T) {
	for name, over := range map[string]time.Duration{"all at once": 0, "steadily": 20 * time.Second} {
		t.Run(name, func(t *testing.T) {
			one, ten := transactionsToExpire(t, 1, 5000, over), transactionsToExpire(t, 10, 5000, over)
			t.Logf("one server began %d transactions, and ten %d", one, ten)
			require.LessOrEqual(t, ten, 2*one)
		})
	}
}

func TestOfServersThatStepInAtOneMomentOnlyOneGoesOn(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		const servers, objects = 10, 4 * expiryPage
		fake := fakespanner.New(fakespanner.Production)
		writer := kv.New(fake.Connect("writer"), kv.Options{})
		defer writer.Close()
		writes := make([]table.Write, objects)
		for i := range writes {
			writes[i] = table.Write{Key: fmt.Sprint("/", i), TTL: time.Second}
		}
		_, err := writer.WriteAll(t.Context(), writes)
		require.NoError(t, err)
		time.Sleep(2 * time.Second)

		reapers := map[*fakespanner.Client]*reaper{}
		for i := range servers {
			client := fake.Connect(fmt.Sprint(i))
			store := kv.New(client, kv.Options{Transactions: kv.ProductionTransactions, Seed: uint64(i + 1)})
			defer store.Close()
			_, err := store.Heads(t.Context())
			require.NoError(t, err)
			reapers[client] = &reaper{store: store}
			require.NoError(t, reapers[client].poll(t.Context()))
		}
		var running sync.WaitGroup
		for _, r := range reapers {
			running.Go(func() { assert.NoError(t, r.poll(t.Context())) })
		}
		running.Wait()

		require.Len(t, fake.Log(), 2*objects)
		atWork := 0
		for client, r := range reapers {
			if r.atWork {
				atWork++
				continue
			}
			// The delete that loses is aborted, and then finds its object gone.
			require.LessOrEqual(t, client.Traffic().Calls[fakespanner.TagBegin], int64(2), "transactions of a server that lost")
		}
		require.Equal(t, 1, atWork)
	})
}

func TestServerThatStandsByTakesOverWhatNobodyDeletes(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("a"), kv.Options{})
		defer store.Close()
		_, err := store.Write(t.Context(), table.Write{Key: "/a", TTL: time.Second})
		require.NoError(t, err)
		time.Sleep(2 * time.Second)

		r := &reaper{store: store}
		for _, remains := range []bool{true, false} {
			require.NoError(t, r.poll(t.Context()))
			row, err := store.Get(t.Context(), "/a")
			require.NoError(t, err)
			require.Equal(t, remains, row != nil)
		}
		require.True(t, r.atWork)
	})
}

func TestServerThatStandsByLeavesABacklogThatAnotherHasBegunOn(t *testing.T) {
	var due []table.Row
	for slot := range 3 {
		due = append(due, table.Row{Revision: revision.New(1, 0, slot), TTL: time.Second})
	}
	r, now := &reaper{}, due[0].Deadline().Add(time.Minute)
	neglected := func(due []table.Row) bool {
		found, err := r.neglected(t.Context(), due, false, now)
		require.NoError(t, err)
		return found
	}
	require.False(t, neglected(due), "at its first look")
	require.False(t, neglected(due[1:]))
	require.True(t, neglected(due[1:]), "once the other has stopped")
}

func TestFloodDoesNotHideANeglectedObjectFromAServerThatStandsBy(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("a"), kv.Options{})
		defer store.Close()
		written, err := store.Write(t.Context(), table.Write{Key: "/quiet", TTL: time.Second})
		require.NoError(t, err)
		quiet := table.Row{Key: "/quiet", Revision: written.Revision, TTL: time.Second}
		flood := []table.Row{{Key: "/flood", Revision: written.Revision + 1, TTL: 2 * time.Second}}
		for _, stillThere := range []bool{true, false} {
			neglected, err := (&reaper{store: store, firstDue: quiet}).neglected(t.Context(), flood, true, flood[0].Deadline())
			require.NoError(t, err)
			require.Equal(t, stillThere, neglected)
			_, err = store.Write(t.Context(), table.Write{Key: "/quiet", Expect: table.AnyRevision, Delete: true})
			require.NoError(t, err)
		}
	})
}

func TestYoungerObjectsDoNotPutOffAServerThatStandsBy(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("a"), kv.Options{})
		defer store.Close()
		written, err := store.Write(t.Context(), table.Write{Key: "/old", TTL: time.Second})
		require.NoError(t, err)
		old := table.Row{Key: "/old", Revision: written.Revision, TTL: time.Second}
		young := table.Row{Key: "/young", Revision: revision.New(written.Revision.Timestamp().Add(interval), 0, 0), TTL: time.Second}

		r := &reaper{store: store}
		for look, page := range []table.Row{old, young, young} {
			neglected, err := r.neglected(t.Context(), []table.Row{page}, true, old.Deadline().Add(time.Duration(look)*interval))
			require.NoError(t, err)
			require.Equal(t, look == 2, neglected, "at look %d", look)
		}
	})
}

func TestOfServersThatRaceTheOneAheadStaysAtWork(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("a"), kv.Options{})
		defer store.Close()
		var due []table.Row
		for _, key := range []string{"/a", "/b", "/c"} {
			written, err := store.Write(t.Context(), table.Write{Key: key})
			require.NoError(t, err)
			due = append(due, table.Row{Key: key, Revision: written.Revision})
		}
		require.NoError(t, (&reaper{store: store}).delete(t.Context(), due[:1]))

		ahead, behind := &reaper{store: store}, &reaper{store: store, atWork: true}
		require.NoError(t, ahead.delete(t.Context(), due))
		require.NoError(t, behind.delete(t.Context(), due[:2]))
		require.True(t, ahead.atWork, "although it lost its first delete")
		require.False(t, behind.atWork)
	})
}

func TestPollsSkipDeletedEntriesAndTheSweepFindsOldOnes(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		const objects = 1000
		fake := fakespanner.New(fakespanner.Production)
		store := kv.New(fake.Connect("a"), kv.Options{})
		defer store.Close()
		var writes []table.Write
		for i := range objects {
			writes = append(writes, table.Write{Key: fmt.Sprint("/", i), TTL: time.Second})
		}
		_, err := store.WriteAll(t.Context(), writes)
		require.NoError(t, err)
		time.Sleep(5 * time.Minute)

		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		running.Go(func() { Run(ctx, store, 0, &ExternalWrites{}) })
		time.Sleep(3 * time.Second)
		require.Len(t, fake.Log(), 2*objects, "what expired while no server ran is still there")

		before := fake.Stats().ExpiryEntriesRead
		time.Sleep(time.Minute)
		require.Equal(t, before, fake.Stats().ExpiryEntriesRead, "entries that the polls passed")

		fake.WriteExternally(table.Mutation{Key: "/backdated", TTL: time.Second, ExpiryHint: 1})
		time.Sleep(sweepInterval)
		require.Zero(t, fake.LastWritten("/backdated"))
	})
}

func TestDeletesThatOutlastTheirRoundAreCounted(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		config := fakespanner.Production
		config.CommitLatency = 3 * interval
		store := kv.New(fakespanner.New(config).Connect("server"), kv.Options{Database: t.Name(), Seed: 1})
		defer store.Close()
		_, err := store.WriteAll(t.Context(), []table.Write{{Key: "/a", TTL: time.Second}, {Key: "/b", TTL: time.Second}})
		require.NoError(t, err)
		time.Sleep(2 * time.Second)
		before := testkit.Counted(t, store.Metrics().Expired)

		require.NoError(t, (&reaper{store: store, atWork: true}).poll(t.Context()))
		time.Sleep(time.Minute)
		require.Equal(t, before+2, testkit.Counted(t, store.Metrics().Expired))
	})
}
