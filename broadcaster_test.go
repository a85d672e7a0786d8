package spannerstore

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// reader takes as a watcher would, with log in place of Spanner.
type reader struct {
	*subscription
	got      []revision.Revision
	promised revision.Revision
	asleep   bool
	replays  int
}

func (r *reader) matching(log []table.Change, from, through revision.Revision) (revisions []revision.Revision) {
	for _, change := range log {
		if from < change.Revision && change.Revision <= through && r.keys.Contains(change.Key) {
			revisions = append(revisions, change.Revision)
		}
	}
	return revisions
}

// step reports whether there was anything to do.
func (r *reader) step(t *testing.T, log []table.Change) bool {
	if r.asleep {
		select {
		case <-r.woken:
		default:
			return false
		}
	}
	next, err := r.take(nil)
	require.NoError(t, err)
	taken := r.matching(next.changes, 0, revision.Revision(len(log)+1))
	require.Len(t, taken, len(next.changes))
	if next.replayFrom != next.replayTo {
		taken = r.matching(log, next.replayFrom, next.replayTo)
		r.replayed(next.replayTo)
		r.replays++
	}
	if len(taken) > 0 {
		require.Greater(t, taken[0], r.promised, "a change followed its bookmark")
	}
	r.got, r.promised, r.asleep = append(r.got, taken...), max(r.promised, next.progress), next.idle
	return true
}

func TestSubscriptionsGetEachChangeOnceAtAnyPace(t *testing.T) {
	const limit = 16 << 10
	replays := 0
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		b := newBroadcaster(limit, metrics.For(t.Name()))
		b.JumpTo(1)
		var log []table.Change
		var readers []*reader
		for range 400 {
			switch action := random.IntN(20); {
			case action == 0 || len(readers) == 0:
				key := pick(random, "/a/", "/a/1/", "/b/", "/a/1/1", "/a/1")
				readers = append(readers, &reader{subscription: b.subscribe(key, key[len(key)-1] == '/', revision.Revision(1+random.IntN(len(log)+5)))})
			case action == 1:
				pick(random, readers...).reportProgress()
			case action < 10:
				published := len(log)
				for range random.IntN(5) {
					key := fmt.Sprintf("/%s/%d/%d", pick(random, "a", "ab", "b"), random.IntN(2), random.IntN(2))
					log = append(log, table.Change{Key: key, Revision: revision.Revision(len(log) + 2), Value: make([]byte, random.IntN(500))})
				}
				if through := revision.Revision(len(log) + 1); random.IntN(50) == 0 {
					b.JumpTo(through)
				} else {
					b.Publish(log[published:], through)
				}
				require.LessOrEqual(t, b.bytes, int64(limit))
			default:
				pick(random, readers...).step(t, log)
			}
		}
		for _, r := range readers {
			for working := true; working; {
				working = r.step(t, log)
			}
			require.Equal(t, r.matching(log, r.start, b.frontier), r.got, "seed %d", seed)
			replays += r.replays
			r.close()
		}
		require.Zero(t, len(b.byKey)+len(b.byPrefix)+len(b.unread)+len(b.awaitingProgress), "a subscription outlived close")
	}
	require.Positive(t, replays, "nobody fell behind the history")
}

func TestHistoryRestsWhileNobodyLags(t *testing.T) {
	const limit = 1 << 20
	b := newBroadcaster(limit, metrics.For(t.Name()))
	b.JumpTo(1)
	publish := func(changes int) {
		for range changes {
			b.Publish([]table.Change{{Key: "/a/1", Revision: b.frontier + 1, Value: make([]byte, 1000)}}, b.frontier+1)
		}
	}
	lagging := b.subscribe("/a/", true, 1)
	publish(2000)
	require.InDelta(t, limit, b.bytes, 2000)
	lagging.close()
	publish(2000)
	require.Less(t, b.bytes, int64(limit/restingShare*5/4))
}
