package kv

import (
	"slices"
	"sync"
	"time"

	"k8s.io/utils/lru"

	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// The queue holds about a second of work for four lanes. Past that, waiting
	// would only turn into timeouts.
	maxQueuedWrites = 10_000
	maxQueuedBytes  = 256 << 20
	// contestedFor is how long after a conflict a key's writes are kept from the others.
	contestedFor  = time.Second
	contestedKeys = 1024
)

// queue groups waiting writes into transactions. No write waits for a timer: a
// batch is whatever arrived while the last one was in flight.
//
// Invariants:
//  1. A write is in one line or one batch until it is finished, and returns to a
//     line only if it was certainly not applied.
//  2. A transaction that is overdue holds up nothing but its own writes: its line
//     and its keys are free again. Spanner still orders the writes to a key.
//  3. If there can be several transactions, one is always left for ordinary writes.
type queue struct {
	metrics *metrics.Set
	limit   int
	// commit finishes a batch's writes, except for those that it returns.
	commit  func(*batch) (again []*pendingWrite)
	running sync.WaitGroup

	mu    sync.Mutex
	lines [classes]line
	// turn is the line to look at first, so that none starves.
	turn          class
	writes, bytes int
	inFlight      int
	// busy keys are in a punctual transaction, which another with them would abort.
	busy map[string]bool
	// conflicts has the time of each key's last one.
	conflicts *lru.Cache
	closed    bool
}

func newQueue(m *metrics.Set, limit int, commit func(*batch) []*pendingWrite) *queue {
	return &queue{metrics: m, limit: limit, commit: commit, busy: map[string]bool{}, conflicts: lru.New(contestedKeys)}
}

// add queues writes in order, up to the first that does not fit, and returns how many did.
func (q *queue) add(writes ...*pendingWrite) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return 0, ErrClosed
	}
	defer q.dispatch()
	for i, w := range writes {
		if q.writes >= maxQueuedWrites || q.bytes+w.size() > maxQueuedBytes {
			q.metrics.RefusedWrites.Inc()
			return i, ErrOverloaded
		}
		l := &q.lines[q.admit(w)]
		l.waiting = append(l.waiting, w)
	}
	return len(writes), nil
}

// admit counts a write in, and returns its class.
func (q *queue) admit(w *pendingWrite) class {
	q.writes++
	q.bytes += w.size()
	if at, ok := q.conflicts.Get(w.Key); ok && time.Since(at.(time.Time)) < contestedFor {
		return contested
	}
	if w.Bulk {
		return bulk
	}
	if w.weight() >= largeWrite {
		return large
	}
	return ordinary
}

// noteConflict must come before the conflict is reported, as the caller writes again at once.
func (q *queue) noteConflict(key string) { q.conflicts.Add(key, time.Now()) }

// dispatch starts every transaction that is due. It needs the lock.
func (q *queue) dispatch() {
	for idle := class(0); idle < classes && q.inFlight < q.limit; q.turn = (q.turn + 1) % classes {
		if idle++; q.start(q.turn) {
			idle = 0
		}
	}
	q.metrics.QueuedWrites.Set(float64(q.writes))
}

func (q *queue) start(c class) bool {
	l, limit := &q.lines[c], revision.Slots
	if !l.ready() || c != ordinary && q.leavesNoneForOrdinary() {
		return false
	}
	if c == contested {
		// Fewer keys have a better chance, and one alone either commits or conflicts.
		limit = max(limit>>l.waiting[0].reruns, 1)
	}
	before := len(l.waiting)
	taken, bytes := l.take(limit, q.busy)
	q.writes -= before - len(l.waiting)
	if q.bytes -= bytes; len(taken.writes) == 0 {
		return false
	}
	taken.punctual = true
	l.punctual++
	l.inFlight++
	q.inFlight++
	q.running.Go(func() { q.run(taken) })
	return true
}

func (q *queue) leavesNoneForOrdinary() bool {
	return q.limit > 1 && q.inFlight-q.lines[ordinary].inFlight >= q.limit-1
}

func (q *queue) run(taken *batch) {
	overdue := time.AfterFunc(taken.line.transaction.patience(), func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.stopWaitingFor(taken)
		q.dispatch()
	})
	again := q.commit(taken)
	overdue.Stop()

	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopWaitingFor(taken)
	taken.line.inFlight--
	if q.inFlight--; q.closed {
		failAll(again, ErrClosed)
		return
	}
	var first [classes][]*pendingWrite
	for _, w := range again {
		c := q.admit(w)
		first[c] = append(first[c], w)
	}
	for c := range q.lines {
		q.lines[c].waiting = slices.Insert(q.lines[c].waiting, 0, first[c]...)
	}
	q.dispatch()
}

func (q *queue) stopWaitingFor(taken *batch) {
	if !taken.punctual {
		return
	}
	taken.punctual = false
	taken.line.punctual--
	for _, key := range taken.keys {
		delete(q.busy, key)
	}
}

// close fails the waiting writes, and returns once no transaction is in flight.
func (q *queue) close() {
	q.mu.Lock()
	q.closed = true
	for c := range q.lines {
		failAll(q.lines[c].waiting, ErrClosed)
		q.lines[c].waiting = nil
	}
	q.writes, q.bytes = 0, 0
	q.mu.Unlock()
	q.running.Wait()
}

func failAll(writes []*pendingWrite, err error) {
	for _, w := range writes {
		w.finish(Result{}, err)
	}
}
