package feed

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

type discard struct{}

func (discard) Publish([]table.Change, revision.Revision) {}
func (discard) SkipChangesUpTo(revision.Revision)         {}
func (discard) EndWatchesBelow(revision.Revision)         {}

// failingDirectReads answers everything but direct reads.
type failingDirectReads struct {
	table.Client
	failing atomic.Bool
}

var errDenied = errors.New("denied")

func (c *failingDirectReads) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	if read.Tag == table.DirectReadTag && c.failing.Load() {
		return 0, errDenied
	}
	return c.Client.Read(ctx, read, visit)
}

func TestStalledFeedSaysWhyAndRecovers(t *testing.T) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		fake := fakespanner.New(fakespanner.Production)
		fake.SetFaults(fakespanner.Faults{RefuseStream: 1})
		client := &failingDirectReads{Client: fake.Connect("reader")}
		client.failing.Store(true)
		writer, reader := kv.New(fake.Connect("writer"), kv.Options{}), kv.New(client, kv.Options{})
		defer writer.Close()
		defer reader.Close()
		f, err := Start(t.Context(), reader, discard{}, Options{})
		require.NoError(t, err)
		defer f.Close()

		time.Sleep(time.Minute)
		require.NoError(t, f.Stalled(time.Second), "nothing is missing")
		_, err = writer.Write(t.Context(), table.Write{Key: "/a"})
		require.NoError(t, err)
		time.Sleep(2 * time.Second)
		require.ErrorIs(t, f.Stalled(time.Second), errDenied)
		client.failing.Store(false)
		time.Sleep(2 * retryPause)
		require.NoError(t, f.Stalled(0))
	})
}

func TestDelayedAnswerIsLetGoByAFeedThatIsStuck(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("server"), kv.Options{})
		defer store.Close()
		f, err := Start(t.Context(), store, discard{}, Options{})
		require.NoError(t, err)
		defer f.Close()

		started, neverPublished := time.Now(), store.Now().Add(time.Hour).Last()
		f.WaitUntilPublished(t.Context(), neverPublished, Useful)
		require.Equal(t, delayLimit, time.Since(started))
		f.WaitForOtherServers(t.Context(), neverPublished, Useful)
		require.Equal(t, delayLimit, time.Since(started), "there is no other server")
		f.WaitUntilPublished(t.Context(), neverPublished, Essential)
		require.Equal(t, delayLimit+essentialLimit, time.Since(started))
	})
}

// slowReads delays the reads outside transactions, as the emulator does.
type slowReads struct{ table.Client }

func (c slowReads) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	at, err := c.Client.Read(ctx, read, visit)
	time.Sleep(20 * time.Millisecond)
	return at, err
}

func TestOnlyAFloodOfUpdatesGoesWithoutItsEventsWhileReadsAreSlow(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		const updates = 200
		quick := fakespanner.Config{ReadLatency: time.Millisecond, CommitLatency: time.Millisecond}
		store := kv.New(slowReads{fakespanner.New(quick).Connect("server")}, kv.Options{})
		defer store.Close()
		f, err := Start(t.Context(), store, discard{}, Options{})
		require.NoError(t, err)
		defer f.Close()
		withEvents := func(need Need, pause time.Duration) (count int) {
			for range updates {
				written, err := store.Write(t.Context(), table.Write{Key: "/a", Expect: table.AnyRevision})
				require.NoError(t, err)
				f.WaitUntilPublished(t.Context(), written.Revision, need)
				if revision.Revision(f.published.Load()) >= written.Revision {
					count++
				}
				time.Sleep(pause)
			}
			return count
		}
		require.Equal(t, updates, withEvents(Useful, time.Second))
		require.Less(t, withEvents(Useful, 0), updates/4)
		require.Equal(t, updates, withEvents(Essential, 0))
	})
}
