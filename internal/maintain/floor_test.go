package maintain

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

func TestPrefixFloorSparesOtherKeysAndGoesOnceItIsPassed(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		store := kv.New(fakespanner.New(fakespanner.Production).Connect("a"), kv.Options{})
		defer store.Close()
		heads := func() *kv.Heads {
			heads, err := store.Heads(t.Context())
			require.NoError(t, err)
			return heads
		}
		require.NoError(t, PrepareToWrite(t.Context(), store))
		before, err := store.Write(t.Context(), kv.Write{Key: "/b/1"})
		require.NoError(t, err)
		require.True(t, heads().Serves(1, table.Prefix("/a/")))
		require.False(t, heads().Serves(12345, table.Prefix("/a/")), "a revision from before the origin")

		require.NoError(t, RaiseFloorOf(t.Context(), store, "/a/"))
		raised := heads()
		for keys, served := range map[table.Range]bool{
			table.Prefix("/a/"): false, table.Single("/a/1"): false, table.Prefix("/"): false, table.Prefix("/b/"): true, table.Prefix("/aa/"): true,
		} {
			require.Equal(t, served, raised.Serves(before.Revision, keys), keys)
			require.True(t, raised.Serves(raised.Revision, keys))
		}
		require.Equal(t, raised.Origin, raised.Floor)

		require.NoError(t, Compact(t.Context(), store, raised.Revision))
		require.NoError(t, advanceFloor(t.Context(), store, 0))
		require.Empty(t, heads().PrefixFloors)
	})
}
