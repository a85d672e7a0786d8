package kv

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func TestRacingWritesHaveOneWinner(t *testing.T) {
	withStore(t, func(f fixture) {
		race := table.Write{Key: "/a", Expect: f.put("/a", "first"), Value: []byte("second")}
		results, err := f.WriteAll(f.Context(), []table.Write{race, race, {Key: "/missing", Expect: table.AnyRevision, Delete: true}})
		require.NoError(f, err)
		won := results[0].Revision
		require.Equal(f, []table.Result{{Applied: true, Revision: won}, {Current: &table.Row{Key: "/a", Value: race.Value, Revision: won}}, {}}, results)
		require.Equal(f, 2, f.calls(fakespanner.TagCommit))
	})
}

func TestWriteThatItsGuardRefusesIsNotShownTheRow(t *testing.T) {
	withStore(t, func(f fixture) {
		f.put("/secret", "value")
		refuse := table.Guard{Keys: []string{"/record"}, Check: func([]table.Row, *table.Row) error { return assert.AnError }}
		results, err := f.WriteAll(f.Context(), []table.Write{{Key: "/record"}, {Key: "/secret", Guard: refuse}})
		require.ErrorIs(f, err, assert.AnError)
		require.Zero(f, results[1])
	})
}

func TestLockedRowDelaysNoOtherWriteOfTheSameCall(t *testing.T) {
	for name, after := range map[string]time.Duration{"before the hang is noticed": 50 * ms, "after": 2 * time.Second} {
		t.Run(name, func(t *testing.T) {
			withStore(t, func(f fixture) {
				const hangsFor = 5 * time.Second
				_, err := f.Heads(f.Context())
				require.NoError(f, err)
				f.WatchForHungCommits()
				other := fixture{T: f.T, client: f.fake.Connect("b")}
				other.Store = New(other.client, Options{Database: "other", Transactions: ProductionTransactions, Seed: 2})
				defer other.Close()
				other.client.HoldNextCommit(fakespanner.Hold{Where: fakespanner.HoldAfterDecision, For: hangsFor})
				var writing sync.WaitGroup
				defer writing.Wait()
				writing.Go(func() { other.put("/00001", "held") })
				time.Sleep(20 * ms)
				f.RefreshHeads()
				time.Sleep(after)

				var applied atomic.Int64
				writes := numbered(3, table.Write{Expect: table.AnyRevision, Applied: func() { applied.Add(1) }})
				writing.Go(func() {
					_, err := f.WriteAll(f.Context(), writes)
					assert.NoError(f, err)
				})
				time.Sleep(time.Second)
				require.EqualValues(f, 2, applied.Load())
				writing.Wait()
				require.EqualValues(f, 3, applied.Load())
			})
		})
	}
}

func TestBatchesCountOldValues(t *testing.T) {
	value := make([]byte, table.MaxValueBytes)
	for name, known := range map[string]int{"whose size the caller knows": len(value), "that only the opening read shows": 0} {
		t.Run(name, func(t *testing.T) {
			withStore(t, func(f fixture) {
				_, err := f.WriteAll(f.Context(), numbered(revision.Slots, table.Write{Value: value}))
				require.NoError(f, err)
				results, err := f.WriteAll(f.Context(), numbered(revision.Slots, table.Write{Expect: table.AnyRevision, Delete: true, Replaces: known}))
				require.NoError(f, err)
				for _, result := range results {
					require.True(f, result.Applied)
				}
				// Spanner counts a new value twice: in the row, and in its change record.
				require.LessOrEqual(f, f.fake.Stats().LargestCommit, 2*maxBatchBytes)
			})
		})
	}
}

func TestBatchWhoseOpeningReadFailedRunsAgain(t *testing.T) {
	withStore(t, func(f fixture) {
		f.fake.SetFaults(fakespanner.Faults{FailRead: 1})
		time.AfterFunc(3*time.Second, func() { f.fake.SetFaults(fakespanner.Faults{}) })
		f.apply(table.Write{Key: "/a"})
		require.Len(f, f.fake.Log(), 1)
		require.Less(f, f.calls(fakespanner.TagBegin), 30, "it did not back off")
	})
}

func TestWriteThatCannotBeginGetsTheCause(t *testing.T) {
	withStore(t, func(f fixture) {
		f.fake.SetFaults(fakespanner.Faults{FailRead: 1})
		_, err := f.Write(f.Context(), table.Write{Key: "/a"})
		require.ErrorIs(f, err, fakespanner.ErrInjected)
		require.NotErrorIs(f, err, table.ErrUnknownOutcome)
	})
}

func TestHungCommitIsNeverSentAgainAndFreesItsKey(t *testing.T) {
	withStore(t, func(f fixture) {
		f.client.HangNext(fakespanner.TagCommit, fakespanner.HangReply)
		hung := make(chan error)
		go func() {
			_, err := f.Write(f.Context(), table.Write{Key: "/a", Value: []byte("hung")})
			hung <- err
		}()
		time.Sleep(20 * ms)
		require.Less(f, timed(func() { f.put("/a", "next") }), 100*ms)
		require.ErrorIs(f, <-hung, table.ErrUnknownOutcome)
		require.Len(f, f.fake.Log(), 2)
		require.Equal(f, 2, f.calls(fakespanner.TagCommit))
	})
}

func TestOrdinaryWritePassesLargeOnes(t *testing.T) {
	withStore(t, func(f fixture) {
		var large sync.WaitGroup
		large.Go(func() {
			_, err := f.WriteAll(f.Context(), numbered(100, table.Write{Value: make([]byte, table.MaxValueBytes)}))
			assert.NoError(f, err)
		})
		time.Sleep(100 * ms)
		require.Less(f, timed(func() { f.put("/lease", "") }), 25*ms)
		large.Wait()
	})
}

func TestQueueRefusesPastItsBytes(t *testing.T) {
	withStore(t, func(f fixture) {
		refused := make(chan error)
		f.client.Freeze(time.Hour)
		go func() {
			_, err := f.WriteAll(f.Context(), numbered(150, table.Write{Value: make([]byte, table.MaxValueBytes-100)}))
			refused <- err
		}()
		synctest.Wait()
		require.Positive(f, testkit.Counted(f.T, f.Metrics().RefusedWrites))
		f.Close()
		require.ErrorIs(f, <-refused, table.ErrOverloaded)
		_, err := f.Write(f.Context(), table.Write{Key: "/late"})
		require.ErrorIs(f, err, table.ErrClosed)
	})
}

func TestLargeWriteWaitsLittleForAnotherFlowsLargeOnes(t *testing.T) {
	withStore(t, func(f fixture) {
		var loud sync.WaitGroup
		defer loud.Wait()
		loud.Go(func() {
			_, err := f.WriteAll(f.Context(), numbered(400, table.Write{Flow: "loud", Value: make([]byte, 500<<10)}))
			assert.NoError(f, err)
		})
		time.Sleep(100 * ms)
		took := timed(func() { f.apply(table.Write{Key: "/quiet", Flow: "quiet", Value: make([]byte, 100<<10)}) })
		t.Logf("it took %s", took)
		require.Less(f, took, 40*ms)
	})
}

func TestEachWriteIsRefusedPostponedOrChosen(t *testing.T) {
	var conflicts []string
	p := &plan{
		rows:         map[string]*table.Row{"/stale": {Revision: 7}, "/large": {Revision: 7, Value: make([]byte, maxBatchBytes)}},
		changed:      map[string]bool{},
		noteConflict: func(key string) { conflicts = append(conflicts, key) },
	}
	decide := func(write table.Write) *pendingWrite {
		w := &pendingWrite{Write: write, done: make(chan struct{})}
		p.decide(w)
		return w
	}
	refuse := func([]table.Row, *table.Row) error { return assert.AnError }

	first := decide(table.Write{Key: "/a"})
	sameKey := decide(table.Write{Key: "/a"})
	guardChanges := decide(table.Write{Key: "/b", Guard: table.Guard{Keys: []string{"/a"}, Check: refuse}})
	tooLarge := decide(table.Write{Key: "/large", Expect: 7, Delete: true})
	require.ErrorIs(t, decide(table.Write{Key: "/c", Guard: table.Guard{Check: refuse}}).err, assert.AnError)
	require.Equal(t, table.Result{Current: p.rows["/stale"]}, decide(table.Write{Key: "/stale", Expect: 6}).result)
	last := decide(table.Write{Key: "/d"})

	require.Equal(t, []*pendingWrite{first, last}, p.chosen)
	require.Equal(t, []*pendingWrite{sameKey, guardChanges, tooLarge}, p.postponed)
	require.Equal(t, []string{"/a", "/stale"}, conflicts)
}
