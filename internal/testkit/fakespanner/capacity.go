package fakespanner

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Google's estimates of what 1,000 processing units do in a second. A row counts once for each KB.
const (
	rowsASecond    = 22_500
	commitsASecond = 3_500
	// commitCost is in rows.
	commitCost = float64(rowsASecond)/commitsASecond - 1
)

// Neither figure is documented.
const (
	// longestQueue is the wait from which a call is pushed back.
	longestQueue = time.Second
	// retryDelay comes with the pushback. Spanner's client sleeps for it, and sends the call again unseen.
	retryDelay = time.Second
)

// WritesASecond returns the capacity for small writes that share their commits so many at a
// time: each row is read, written, recorded in the change stream, and read from it by every server.
func (c Config) WritesASecond(inACommit, servers int) float64 {
	// A commit writes one row more, for its lane.
	cost := commitCost + float64((inACommit+1)*(3+servers))
	return float64(c.ProcessingUnits) / 1000 * rowsASecond / cost * float64(inACommit)
}

func costOf(rows, bytes int) float64 { return max(float64(rows), float64(bytes)/1000) }

// work waits for the instance's CPU, and uses it for so many rows. Work that has been
// queued is done even if its caller leaves. At low priority it starts only on an idle instance.
func (k *call) work(ctx context.Context, rows float64) error {
	s := k.client.spanner
	if s.config.ProcessingUnits == 0 || rows == 0 {
		return nil
	}
	takes := time.Duration(rows * float64(time.Second) / rowsASecond * 1000 / float64(s.config.ProcessingUnits))
	for {
		until, queued := k.enqueue(takes, table.IsLowPriority(ctx))
		if err := s.sleepUntil(ctx, until); err != nil || queued {
			return err
		}
	}
}

// enqueue returns when the work will be done, or else when to ask again.
func (k *call) enqueue(takes time.Duration, lowPriority bool) (until revision.Timestamp, queued bool) {
	s := k.client.spanner
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.Now()
	switch wait := s.busyUntil.Sub(now); {
	case lowPriority && wait > 0:
		return s.busyUntil, false
	case wait > longestQueue:
		s.stats.Pushbacks++
		return now.Add(k.around(retryDelay, "pushback")), false
	default:
		s.busyUntil = max(s.busyUntil, now).Add(takes)
		return s.busyUntil, true
	}
}
