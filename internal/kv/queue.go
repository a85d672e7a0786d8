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
//  4. In each line, a flow's write waits for no more of another flow's bytes than of its own.
type queue struct {
	metrics *metrics.Set
	limit   int
	// commit finishes a batch's writes, except for those that it returns.
	commit  func(*batch) (again []*pendingWrite)
	running sync.WaitGroup

	mu    sync.Mutex
	lines [classes]line
	// turn is the line to look at first, so that none starves.
	turn     class
	flows    map[string]*flow
	waiting  load
	inFlight int
	// waitingFlows counts those that have a write in a line.
	waitingFlows int
	// busy keys are in a punctual transaction, which another with them would abort.
	busy map[string]bool
	// conflicts has the time of each key's last one.
	conflicts *lru.Cache
	closed    bool
}

func newQueue(m *metrics.Set, limit int, commit func(*batch) []*pendingWrite) *queue {
	return &queue{metrics: m, limit: limit, commit: commit, flows: map[string]*flow{}, busy: map[string]bool{}, conflicts: lru.New(contestedKeys)}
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
		if q.flows[w.Flow] == nil {
			q.flows[w.Flow] = &flow{named: w.Flow != ""}
		}
		w.flow = q.flows[w.Flow]
		if q.overflows(w) {
			q.metrics.RefusedWrites.Inc()
			return i, ErrOverloaded
		}
		c := q.enter(w)
		w.turn = w.flow.nextTurn(c, w)
		w.line.insert(w)
	}
	return len(writes), nil
}

// overflows spares a flow that has less than its equal share of a full queue.
func (q *queue) overflows(w *pendingWrite) bool {
	fills := func(l load, shares int) bool {
		return l.writes*shares >= maxQueuedWrites || (l.bytes+w.size())*shares > maxQueuedBytes
	}
	return fills(q.waiting, 1) && fills(w.flow.waiting, q.waitingFlows)
}

func (q *queue) classOf(w *pendingWrite) class {
	large, floods := w.weight() >= largeWrite, w.flow.floods()
	at, conflicted := q.conflicts.Get(w.Key)
	switch {
	case large && w.flow.named:
		// It would hold up the other flows' contested writes.
		return heavy
	case conflicted && time.Since(at.(time.Time)) < contestedFor:
		return contested
	case large || floods:
		return heavy
	default:
		return ordinary
	}
}

// enter counts a write in, and chooses its line.
func (q *queue) enter(w *pendingWrite) class {
	c := q.classOf(w)
	w.line, w.counted = &q.lines[c], w.weight()
	w.countUnfinished(1)
	if w.flow.waiting.writes == 0 {
		q.waitingFlows++
	}
	q.waiting.add(1, w.size())
	w.flow.waiting.add(1, w.size())
	return c
}

// leftLine counts a write out of its line.
func (q *queue) leftLine(w *pendingWrite) {
	w.line = nil
	q.waiting.add(-1, w.size())
	w.flow.waiting.add(-1, w.size())
	if w.flow.waiting.writes == 0 {
		q.waitingFlows--
	}
}

// withdraw frees a write that nobody waits for any more, unless it is in a transaction.
func (q *queue) withdraw(w *pendingWrite) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if w.line == nil || q.closed {
		return
	}
	w.line.remove(w)
	q.leftLine(w)
	w.countUnfinished(-1)
	q.metrics.QueuedWrites.Set(float64(q.waiting.writes))
}

// noteConflict must come before the conflict is reported, as the caller writes again at once.
func (q *queue) noteConflict(key string) { q.conflicts.Add(key, time.Now()) }

// dispatch starts every transaction that is due. It needs the lock.
func (q *queue) dispatch() {
	for idle := class(0); idle < classes && q.inFlight < q.limit; q.turn = (q.turn + 1) % classes {
		idle++
		if q.start(q.turn) {
			idle = 0
		}
	}
	q.metrics.QueuedWrites.Set(float64(q.waiting.writes))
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
	taken := l.take(limit, q.busy)
	if len(taken.writes) == 0 {
		return false
	}
	for _, w := range taken.writes {
		q.leftLine(w)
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
	q.inFlight--
	if q.closed {
		failAll(again, ErrClosed)
		return
	}
	for _, w := range taken.writes {
		w.countUnfinished(-1)
	}
	var first [classes][]*pendingWrite
	for _, w := range again {
		if w.ctx.Err() == nil {
			c := q.enter(w)
			w.turn, first[c] = 0, append(first[c], w)
		}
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
	q.waiting = load{}
	q.mu.Unlock()
	q.running.Wait()
}

func failAll(writes []*pendingWrite, err error) {
	for _, w := range writes {
		w.finish(Result{}, err)
	}
}
