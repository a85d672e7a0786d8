package revision

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestStoredFormat(t *testing.T) {
	at := FromTime(time.Date(2026, 1, 2, 3, 4, 5, 678901000, time.UTC))
	require.Equal(t, Revision(1767323045678901_357), New(at, 7, 7))
	require.Equal(t, Revision(1767323045678901_999), at.Last())
}

func TestRevisionsOrderByTimeThenLaneThenSlot(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	base := FromTime(time.Date(2262, 1, 1, 0, 0, 0, 0, time.UTC))
	draw := func() (Timestamp, int, int) {
		return base + Timestamp(random.IntN(3)), random.IntN(Lanes), random.IntN(Slots)
	}
	for range 10_000 {
		atA, laneA, slotA := draw()
		atB, laneB, slotB := draw()
		a, b := New(atA, laneA, slotA), New(atB, laneB, slotB)
		require.Equal(t, cmp.Or(cmp.Compare(atA, atB), cmp.Compare(laneA, laneB), cmp.Compare(slotA, slotB)), cmp.Compare(a, b))
		require.Equal(t, a, OfRow(atA, int64(Position(laneA, slotA))))
	}
}

func FuzzRevision(f *testing.F) {
	f.Add(int64(1767323045678901), int64(357))
	f.Add(int64(0), int64(-1))
	f.Add(int64(math.MaxInt64/1000), int64(999))
	// The last time that a TIMESTAMP column can hold.
	f.Add(int64(253402300799999999), int64(math.MaxInt64))
	f.Fuzz(func(t *testing.T, commitTime, position int64) {
		r := OfRow(Timestamp(commitTime), position)
		require.Positive(t, r)
		require.Less(t, r.Lane(), Lanes)
		require.Equal(t, r, New(r.Timestamp(), r.Lane(), r.Slot()))
	})
}
