package kv

import (
	"slices"
	"sync"

	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// The queue holds about a second of work for four lanes. Past that, waiting
	// would only turn into timeouts.
	maxQueuedWrites = 10_000
	maxQueuedBytes  = 256 << 20
	// maxBatchBytes keeps small writes from waiting behind many large ones.
	maxBatchBytes = 4 << 20
)

// batch is the writes of one transaction, in order of arrival. Keys are distinct.
type batch struct {
	writes []*pendingWrite
	keys   []string
}

// queue hands waiting writes to committers. There is no timer: a batch is
// whatever arrived while the last commit was in flight.
type queue struct {
	metrics *metrics.Set

	mu sync.Mutex
	// anyWork wakes the first committer, and backlog the others.
	anyWork, backlog *sync.Cond
	waiting          []*pendingWrite
	bytes            int
	// inFlight keys stay out of other batches, which would abort each other.
	inFlight map[string]bool
	closed   bool
}

func newQueue(m *metrics.Set) *queue {
	q := &queue{metrics: m, inFlight: map[string]bool{}}
	q.anyWork, q.backlog = sync.NewCond(&q.mu), sync.NewCond(&q.mu)
	return q
}

func (q *queue) add(w *pendingWrite) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return ErrClosed
	}
	if len(q.waiting) >= maxQueuedWrites || q.bytes+w.size() > maxQueuedBytes {
		q.metrics.RefusedWrites.Inc()
		return ErrOverloaded
	}
	q.waiting = append(q.waiting, w)
	q.bytes += w.size()
	q.changed()
	return nil
}

// take waits for writes to at most limit keys. It returns false once the queue is closed.
func (q *queue) take(limit int, backlogOnly bool) (batch, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	wake := q.anyWork
	if backlogOnly {
		wake = q.backlog
	}
	for !q.closed {
		if !backlogOnly || q.backlogged() {
			if taken := q.fill(limit); len(taken.writes) > 0 {
				q.changed()
				return taken, true
			}
		}
		wake.Wait()
	}
	return batch{}, false
}

func (q *queue) fill(limit int) batch {
	var taken batch
	var passed []*pendingWrite
	bytes, scanned := 0, 0
	for _, w := range q.waiting {
		if len(taken.keys) == limit || bytes >= maxBatchBytes {
			break
		}
		scanned++
		switch {
		case w.ctx.Err() != nil:
			q.bytes -= w.size()
		case !q.inFlight[w.Key]:
			q.inFlight[w.Key] = true
			taken.keys = append(taken.keys, w.Key)
			bytes += w.size()
			fallthrough
		case slices.Contains(taken.keys, w.Key):
			taken.writes = append(taken.writes, w)
			q.bytes -= w.size()
		default:
			passed = append(passed, w)
		}
	}
	start := scanned - len(passed)
	clear(q.waiting[:start])
	copy(q.waiting[start:], passed)
	q.waiting = q.waiting[start:]
	return taken
}

// release frees a batch's keys, and puts writes that must run again first in line.
func (q *queue) release(done batch, again []*pendingWrite) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, key := range done.keys {
		delete(q.inFlight, key)
	}
	if q.closed {
		failAll(again, ErrClosed)
		return
	}
	q.waiting = slices.Insert(q.waiting, 0, again...)
	for _, w := range again {
		q.bytes += w.size()
	}
	q.changed()
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	failAll(q.waiting, ErrClosed)
	q.waiting, q.bytes = nil, 0
	q.anyWork.Broadcast()
	q.backlog.Broadcast()
}

func (q *queue) backlogged() bool {
	return len(q.waiting) >= revision.Slots || q.bytes >= maxBatchBytes
}

func (q *queue) changed() {
	q.metrics.QueuedWrites.Set(float64(len(q.waiting)))
	if len(q.waiting) > 0 {
		q.anyWork.Signal()
	}
	if q.backlogged() {
		q.backlog.Signal()
	}
}

func failAll(writes []*pendingWrite, err error) {
	for _, w := range writes {
		w.finish(Result{}, err)
	}
}
