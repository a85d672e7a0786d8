package engine

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRevisionSetHasExactlyTheLatestThatWereAdded(t *testing.T) {
	random, added := rand.New(rand.NewPCG(1, 0)), map[int64]bool{}
	var set RevisionSet
	var last int64
	for _, start := range []int64{2, 1 << 50} {
		for last = start; last < start+600_000; last += 1 + random.Int64N(3) {
			late := max(last-random.Int64N(50), 1)
			set.Add(late)
			added[late] = true
		}
		require.LessOrEqual(t, len(set.Bits), mostRevisionBytes)
		for revision := last - 250_000; revision < last+100; revision++ {
			if added[revision] != set.Has(revision) {
				t.Fatalf("revision %d: added is %t", revision, added[revision])
			}
		}
	}
}
