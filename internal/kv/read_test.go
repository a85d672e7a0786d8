package kv

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func TestNoReadWaitsLongForAHungCall(t *testing.T) {
	scan := func(f fixture) error {
		snapshot, err := f.Latest(f.Context())
		if err != nil {
			return err
		}
		return snapshot.Each(f.Context(), table.Prefix("/"), func(table.Row) error { return nil })
	}
	for tag, c := range map[string]struct {
		read   func(fixture) error
		within time.Duration
	}{
		"heads":              {func(f fixture) error { _, err := f.Heads(f.Context()); return err }, 50 * ms},
		"mend":               {func(f fixture) error { _, err := f.RowsAt(f.Context(), 0, []string{"/a"}, "mend"); return err }, 50 * ms},
		"expiry":             {func(f fixture) error { _, _, err := f.Expiring(f.Context(), 0, 1); return err }, 50 * ms},
		fakespanner.TagBegin: {func(f fixture) error { _, err := f.Write(f.Context(), Write{Key: "/b"}); return err }, 60 * ms},
		"get":                {func(f fixture) error { _, err := f.Get(f.Context(), "/a"); return err }, 3 * time.Second},
		"list":               {scan, 3 * time.Second},
		"count":              {func(f fixture) error { _, err := f.Count(f.Context(), 0, table.Prefix("/")); return err }, 11 * time.Second},
	} {
		t.Run(tag, func(t *testing.T) {
			withStore(t, func(f fixture) {
				f.put("/a", "")
				before := f.calls(tag)
				f.client.HangNext(tag, fakespanner.HangReply)
				require.Less(f, timed(func() { require.NoError(f, c.read(f)) }), c.within)
				require.Equal(f, before+2, f.calls(tag))
			})
		})
	}
}

func TestSlowSpannerIsNotAskedTwice(t *testing.T) {
	withStore(t, func(f fixture) {
		f.fake.SetFaults(fakespanner.Faults{SlowCall: 1})
		for range 200 {
			_, err := f.Heads(f.Context())
			require.NoError(f, err)
		}
		require.Less(f, f.calls("heads"), 210)
	})
}

func TestLongAnswerIsNotAskedForTwice(t *testing.T) {
	withStore(t, func(f fixture) {
		writes, keys := numbered(40, Write{Value: make([]byte, 1e6)}), []string{}
		_, err := f.WriteAll(f.Context(), writes)
		require.NoError(f, err)
		for _, w := range writes {
			keys = append(keys, w.Key)
		}
		rows, err := f.RowsAt(f.Context(), 0, keys, "long")
		require.NoError(f, err)
		require.Len(f, rows, len(keys))
		require.Equal(f, 1, f.calls("long"))
	})
}

// silentAfterTwo stops answering in the middle of its first read of a list.
type silentAfterTwo struct {
	table.Client
	done bool
}

func (c *silentAfterTwo) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	rows := 0
	return c.Client.Read(ctx, read, func(row table.Row) error {
		if rows++; read.Tag == "list" && rows > 2 && !c.done {
			c.done = true
			<-ctx.Done()
			return ctx.Err()
		}
		return visit(row)
	})
}

func TestScanGoesOnAfterASilenceWithEachRowOnce(t *testing.T) {
	withStore(t, func(f fixture) {
		_, err := f.WriteAll(f.Context(), numbered(5, Write{}))
		require.NoError(f, err)
		store := New(&silentAfterTwo{Client: f.client}, Options{})
		defer store.Close()
		snapshot, err := store.Latest(f.Context())
		require.NoError(f, err)
		var keys []string
		more, err := snapshot.Scan(f.Context(), table.Prefix("/"), 4, func(row table.Row) error {
			// The caller's own time is not Spanner's silence.
			time.Sleep(time.Minute)
			keys = append(keys, row.Key)
			return nil
		})
		require.NoError(f, err)
		require.True(f, more)
		require.Equal(f, []string{"/00000", "/00001", "/00002", "/00003"}, keys)
		require.Equal(f, 2, f.calls("list"))
	})
}

func TestFetchRebuildsCommitsAsTheyWereMade(t *testing.T) {
	withStore(t, func(f fixture) {
		random := rand.New(rand.NewPCG(1, 0))
		for round := range 40 {
			writes := numbered(1+random.IntN(6), Write{Expect: AnyRevision, Value: fmt.Append(nil, round)})
			for i := 1; i < len(writes); i++ {
				if random.IntN(3) == 0 {
					writes[i].Delete, writes[i].Value = true, nil
				}
			}
			_, err := f.WriteAll(f.Context(), writes)
			require.NoError(f, err)
		}
		heads, err := f.Heads(f.Context())
		require.NoError(f, err)
		var fetched []table.Change
		for lane, head := range heads.Lanes {
			run := table.Run{Lane: lane, First: 1, Last: head.Sequence, At: heads.ReadAt}
			require.NoError(f, f.Fetch(f.Context(), run, func(commit *table.Commit) { fetched = append(fetched, commit.Changes...) }))
		}
		slices.SortFunc(fetched, func(a, b table.Change) int { return cmp.Compare(a.Revision, b.Revision) })
		require.Equal(f, f.fake.Log(), fetched)
		require.Equal(f, revision.Lanes+2*40, f.calls(FetchTag), "two reads a commit, and one to start each lane")
	})
}
