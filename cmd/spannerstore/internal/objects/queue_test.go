package objects

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/table"
)

func TestSlowOutputEndsTheWatchWithoutAGap(t *testing.T) {
	queue := new(Selection).NewQueue()
	queue.Publish(make([]table.Change, backlog+2), 0)
	seen := 0
	require.ErrorIs(t, queue.Drain(t.Context(), func(table.Change) error { seen++; return nil }), errOutputTooSlow)
	require.Equal(t, backlog, seen)
}

func TestSkippedChangesEndTheWatch(t *testing.T) {
	queue := new(Selection).NewQueue()
	queue.SkipChangesUpTo(1)
	queue.Publish(make([]table.Change, 1), 2)
	queue.SkipChangesUpTo(3)
	queue.Publish(make([]table.Change, 1), 4)
	seen := 0
	require.ErrorIs(t, queue.Drain(t.Context(), func(table.Change) error { seen++; return nil }), errHistoryBroken)
	require.Equal(t, 1, seen)
}
