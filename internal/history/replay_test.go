package history

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// replaying is a server that has none of a database's changes in memory.
type replaying struct {
	database
	windows *Windows
	client  *fakespanner.Client
	server  *kv.Store
	log     []table.Change
	held    atomic.Int64
}

// withReplays writes so many commits of one key each, and serves them through one partition.
func withReplays(t *testing.T, commits, valueBytes int, windowBytes, bandwidth int64, test func(*testing.T, *replaying)) {
	config := eightPartitions
	config.Partitions, config.Bandwidth = 1, bandwidth
	simulateOn(t, config, func(t *testing.T, d database) {
		for i := range commits {
			_, err := d.store.Write(t.Context(), table.Write{Key: fmt.Sprintf("/%c/%d", 'a'+i%2, i), Value: bytes.Repeat([]byte("x"), valueBytes)})
			require.NoError(t, err)
		}
		r := &replaying{database: d, client: d.Connect("server"), log: d.Log()}
		r.server = kv.New(r.client, kv.Options{})
		defer r.server.Close()
		r.refreshHeads()
		r.windows = NewWindows(r.server, Options{
			Bytes: windowBytes, OnRebuilt: func() {}, OnExternalWrite: func(changestream.Transaction) {},
			OnHeld: func(change int64) { r.held.Add(change) },
		})
		ctx, stop := context.WithCancel(t.Context())
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		running.Go(func() { r.windows.Run(ctx) })
		test(t, r)
	})
}

func (r *replaying) refreshHeads() {
	_, err := r.server.Heads(r.t.Context())
	require.NoError(r.t, err)
}

func (r *replaying) read(reader Reader, keys table.Range, from revision.Revision) (all []table.Change, err error) {
	wanted := func(change *table.Change) bool { return keys.Contains(change.Key) }
	replay, to := r.windows.NewReplay(wanted, reader), r.log[len(r.log)-1].Revision
	for from < to && err == nil {
		var changes []table.Change
		changes, from, err = replay.Next(r.t.Context(), from, to, make([]table.Change, 0, 7))
		all = append(all, changes...)
	}
	return all, err
}

// catchUp replays all that follows the nth change, and returns how long that took.
func (r *replaying) catchUp(reader Reader, n int) time.Duration {
	started := time.Now()
	changes, err := r.read(reader, table.Prefix("/"), r.log[n].Revision)
	assert.NoError(r.t, err)
	assert.Equal(r.t, r.log[n+1:], changes)
	return time.Since(started)
}

func TestReplayGivesItsKeysInOrderFromEitherSource(t *testing.T) {
	for name, faults := range map[string]fakespanner.Faults{
		"the stream": {}, "direct reads": {RefuseStream: 1}, "both": {DropRecord: 0.2, CutStream: 0.05},
	} {
		t.Run(name, func(t *testing.T) {
			withReplays(t, 100, 500, 8<<10, 0, func(t *testing.T, r *replaying) {
				r.SetFaults(faults)
				changes, err := r.read(Reader{}, table.Prefix("/a/"), 1)
				require.NoError(t, err)
				var described []string
				for _, change := range changes {
					described = append(described, describe(change))
				}
				require.Equal(t, r.loggedAbove(0), described)
				require.Equal(t, faults == fakespanner.Faults{}, r.client.Traffic().Calls[table.DirectReadTag] == 0)
			})
		})
	}
}

func TestReplaysShareWindowsWhichAreThenDropped(t *testing.T) {
	withReplays(t, 200, 500, 1<<20, 0, func(t *testing.T, r *replaying) {
		var watches sync.WaitGroup
		for n := range 100 {
			watches.Go(func() { r.catchUp(Reader{}, n) })
		}
		watches.Wait()
		downloaded := r.client.Traffic().Bytes[fakespanner.TagChanges]
		require.LessOrEqual(t, downloaded, int64(r.Stats().HistoryBytes))

		require.Zero(t, r.catchUp(Reader{Audience: ForWatchCache}, 0), "a kept window was read again")
		require.Positive(t, r.held.Load())
		time.Sleep(3 * keptFor)
		require.Zero(t, r.held.Load())
	})
}

func TestKeptWindowsStayUnderTheirCap(t *testing.T) {
	const windowBytes = 16 << 10
	withReplays(t, 200, 2000, windowBytes, 0, func(t *testing.T, r *replaying) {
		r.catchUp(Reader{}, 0)
		require.Positive(t, r.held.Load())
		require.LessOrEqual(t, r.held.Load(), int64(keptWindows*windowBytes))
	})
}

// The whole history takes 16 s to read, a window under half a second, and the last two commits 140 ms.
func TestNearWatchDoesNotWaitForOneFarBehind(t *testing.T) {
	for name, c := range map[string]struct {
		near   Reader
		within time.Duration
	}{
		"of the same reader, for more than a turn": {Reader{}, time.Second},
		"of another tenant":                        {Reader{Tenant: "blue"}, 150 * time.Millisecond},
		"of a watch cache":                         {Reader{Audience: ForWatchCache}, 150 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			withReplays(t, 200, 5000, 32<<10, 100e3, func(t *testing.T, r *replaying) {
				var far sync.WaitGroup
				defer far.Wait()
				far.Go(func() { assert.Greater(t, r.catchUp(Reader{}, 0), 10*time.Second) })
				time.Sleep(2 * time.Second)
				require.Less(t, r.catchUp(c.near, len(r.log)-2), c.within)
			})
		})
	}
}

func TestTenantsBeyondThoseAtOnceTakeTurns(t *testing.T) {
	withReplays(t, 200, 5000, 32<<10, 100e3, func(t *testing.T, r *replaying) {
		var far sync.WaitGroup
		defer far.Wait()
		for n := range tenantsAtOnce + 1 {
			far.Go(func() { r.catchUp(Reader{Tenant: fmt.Sprint(n)}, 30*n) })
		}
		time.Sleep(2 * time.Second)
		require.Less(t, r.catchUp(Reader{Tenant: "near"}, len(r.log)-2), time.Second)
		require.Equal(t, tenantsAtOnce, r.Stats().MostReaders)
	})
}

func TestReplayThatOutlastsItsBudgetIsGone(t *testing.T) {
	withReplays(t, 200, 5000, 32<<10, 40e3, func(t *testing.T, r *replaying) {
		started := time.Now()
		changes, err := r.read(Reader{}, table.Prefix("/"), r.log[0].Revision)
		require.ErrorIs(t, err, table.ErrHistoryGone)
		require.Equal(t, 25*time.Second, time.Since(started))
		require.NotEmpty(t, changes)
		require.Equal(t, r.log[1:1+len(changes)], changes)
	})
}

func TestReplayRefusesHistoryThatIsGone(t *testing.T) {
	withReplays(t, 20, 10, 1<<20, 0, func(t *testing.T, r *replaying) {
		time.Sleep(2 * time.Hour)
		r.refreshHeads()
		changes, err := r.read(Reader{}, table.Prefix("/"), r.log[5].Revision)
		require.ErrorIs(t, err, table.ErrHistoryGone)
		require.Empty(t, changes)
	})
}

func TestReplayGivesTheChangeAtTheFloor(t *testing.T) {
	withReplays(t, 20, 10, 1<<20, 0, func(t *testing.T, r *replaying) {
		require.NoError(t, maintain.Compact(t.Context(), r.store, r.log[10].Revision))
		r.refreshHeads()
		changes, err := r.read(Reader{}, table.Prefix("/"), r.log[10].Revision-1)
		require.NoError(t, err)
		require.Equal(t, r.log[10:], changes)
	})
}

func TestCommitsLargerThanAWindowAreCrossed(t *testing.T) {
	withReplays(t, 20, 100_000, 1<<10, 10e6, func(t *testing.T, r *replaying) {
		r.catchUp(Reader{}, 0)
		require.Less(t, r.client.Traffic().Bytes[fakespanner.TagChanges], 2*int64(r.Stats().HistoryBytes))
	})
}

func TestSlowWatchDoesNotReadOneWindowAgainAndAgain(t *testing.T) {
	withReplays(t, 200, 5000, 1<<20, 0, func(t *testing.T, r *replaying) {
		replay := r.windows.NewReplay(func(*table.Change) bool { return true }, Reader{})
		for from, to := r.log[0].Revision, r.log[len(r.log)-1].Revision; from < to; time.Sleep(3 * keptFor) {
			var err error
			_, from, err = replay.Next(t.Context(), from, to, make([]table.Change, 0, 7))
			require.NoError(t, err)
		}
		downloaded := r.client.Traffic().Bytes[fakespanner.TagChanges]
		t.Logf("it read %d bytes of a history of %d", downloaded, r.Stats().HistoryBytes)
		require.Less(t, downloaded, 4*int64(r.Stats().HistoryBytes))
	})
}
