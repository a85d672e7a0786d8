package fair

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// letters is a queue of items such as a1, whose owner is their first letter.
type letters struct{ Queue[byte, string] }

func (q *letters) push(cost int64, items string) {
	for item := range strings.FieldsSeq(items) {
		q.Push(item[0], item, cost)
	}
}

func (q *letters) take(count int) string { return strings.Join(q.Pop(count), " ") }

func TestOwnersTakeTurnsByCost(t *testing.T) {
	var q letters
	q.push(2, "a1 a2 a3")
	q.push(1, "b1 b2 b3 b4")
	require.Equal(t, "a1 b1 b2 a2 b3 b4 a3", q.take(q.Len()))
}

func TestIdleOwnerNeitherWaitsForABacklogNorSavesUpTurns(t *testing.T) {
	var q letters
	q.push(1, "a1 a2 a3 a4 a5 a6")
	q.take(3)
	q.push(1, "b1 b2 b3")
	require.Equal(t, "b1 a4 b2 a5 b3 a6", q.take(q.Len()))
}

func TestSkippedItemsKeepTheirPlace(t *testing.T) {
	var q letters
	q.push(1, "a1 a2 a3 a4 a5 a6")
	choices := map[string]Choice{"a1": PassOver, "a3": PassOver, "a5": Stop}
	require.Equal(t, []string{"a2", "a4"}, q.Serve(func(item string) Choice { return choices[item] }))
	require.Equal(t, "a1 a3 a5 a6", q.take(q.Len()))
}

func TestItemsThatArePutBackGoFirst(t *testing.T) {
	var q letters
	q.push(1, "a1 a2")
	q.PutBack("b1")
	q.PutBack("b2")
	require.Equal(t, "b2 b1 a1 a2", q.take(q.Len()))
}

func TestRemovedItemIsNotServed(t *testing.T) {
	var q letters
	q.push(1, "a1 a2 a3")
	second := func(item string) bool { return item == "a2" }
	require.True(t, q.Remove(second))
	require.False(t, q.Remove(second))
	require.Equal(t, "a1 a3", q.take(q.Len()))
}

func TestOwnersWithNothingWaitingAreForgotten(t *testing.T) {
	var q letters
	q.push(1, "a1 a2 a3 b1 c1")
	q.take(4)
	require.Len(t, q.next, 1)
	q.take(1)
	require.Empty(t, q.next)
}
