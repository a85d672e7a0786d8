package kv

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

func TestRememberedCountsHoldNoLongBounds(t *testing.T) {
	withStore(t, func(f fixture) {
		f.put("/a", "")
		snapshot, err := f.Latest(f.Context())
		require.NoError(f, err)
		before := testkit.LiveHeap()
		for i := range 50 {
			snapshot.RememberCount(table.Range{Start: "/", End: strings.Repeat(string(rune('A'+i)), 1<<20)}, 1)
		}
		require.Less(f, testkit.LiveHeap()-before, int64(5<<20))
	})
}
