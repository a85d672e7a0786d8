package transfer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func TestUndoneDropKeepsEachKeysDeadline(t *testing.T) {
	// After two hours, only the change stream has the keys.
	for _, waited := range []time.Duration{time.Minute, 2 * time.Hour} {
		testkit.InVirtualTime(t, func(t *testing.T) {
			ctx, store := t.Context(), enginetest.On(t, fakespanner.New(fakespanner.Production).Connect("command"))
			require.NoError(t, maintain.PrepareToWrite(ctx, store.Store))
			for key, ttl := range map[string]time.Duration{"/a/lasting": 0, "/a/event": 3 * time.Hour, "/a/heartbeat": 15 * time.Second} {
				_, err := store.Engine.Cluster("/a/").Write(ctx, table.Write{Key: key, Value: []byte(key), TTL: ttl})
				require.NoError(t, err)
			}
			drop, err := PlanDrop(ctx, store.Inspect("/a/"))
			require.NoError(t, err)
			require.NoError(t, Drop(ctx, store.Engine, drop, 0, progress.Silent{}))
			time.Sleep(waited)

			undo, err := PlanUndo(ctx, store.Inspect("/a/"), 0, func(string) error { return nil })
			require.NoError(t, err)
			defer undo.Close()
			require.EqualValues(t, 1, undo.Expired)
			require.NoError(t, undo.Apply(ctx, progress.Silent{}))
			left := map[string]time.Duration{}
			for row, err := range store.Inspect("/a/").Present.All(ctx) {
				require.NoError(t, err)
				left[row.Key] = row.TTL.Round(10 * time.Second)
			}
			require.Equal(t, map[string]time.Duration{"/a/lasting": 0, "/a/event": 3*time.Hour - waited}, left)
		})
	}
}
