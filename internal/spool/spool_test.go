package spool

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

func newMap(t *testing.T) *Map {
	m, err := New()
	require.NoError(t, err)
	t.Cleanup(m.Close)
	return m
}

// Runs of deletes empty whole pages, both in the file and in the open batch.
func TestMapAgreesWithGosOwn(t *testing.T) {
	m, model := newMap(t), map[string]string{}
	random := rand.New(rand.NewPCG(1, 2))
	keyAt := func(i int) string { return fmt.Sprintf("%05d", i) }
	for round := range 60 {
		first, deleting := random.IntN(2000), random.IntN(2) == 0
		for i := range random.IntN(500) {
			key := keyAt(first + i)
			if deleting {
				delete(model, key)
				require.NoError(t, m.Delete(key))
			} else {
				model[key] = fmt.Sprintf("%0100d", round)
				require.NoError(t, m.Put(key, []byte(model[key])))
			}
		}
		start := keyAt(first)
		var got []string
		for key, value := range m.From(start) {
			require.Equal(t, model[key], string(value))
			got = append(got, key)
		}
		want := slices.DeleteFunc(slices.Sorted(maps.Keys(model)), func(key string) bool { return key < start })
		require.True(t, slices.Equal(want, got), "round %d", round)
		require.Equal(t, model[start] != "", m.Has(start))
		value, found := m.Get(start)
		require.Equal(t, model[start] != "", found)
		require.Equal(t, model[start], string(value))
	}
}

func TestMemoryDoesNotFollowTheContents(t *testing.T) {
	const valueBytes, total = 16 << 10, 64 << 20
	m := newMap(t)
	before := testkit.LiveHeap()
	for i := range total / valueBytes {
		require.NoError(t, m.Put(fmt.Sprint(i), make([]byte, valueBytes)))
	}
	require.Less(t, testkit.LiveHeap()-before, int64(total/4))
}
