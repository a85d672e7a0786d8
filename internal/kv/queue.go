package kv

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// These limits are about a second of work for four lanes. Past them, waiting
	// would only turn into timeouts.
	maxQueuedWrites = 10_000
	maxQueuedBytes  = 256 << 20

	// slotCost is what a write costs its flow beside its bytes, for its place in a commit.
	slotCost = 8 << 10
	// floodCost is half a commit. A flow whose small writes cost so much is flooding.
	floodCost = revision.Slots / 2 * slotCost

	// keptApartFor is how long a conflict keeps a key, or a flood keeps a flow, out of the ordinary line.
	keptApartFor  = time.Second
	mostKeptApart = 1024

	// A load is light once it has been under lightLoad writes a second for lightAfter.
	lightLoad  = 200
	lightAfter = time.Second
)

// queue groups waiting writes into batches, and starts their transactions. It does no I/O.
//
// Invariants:
//  1. A write is in one line or one batch until it is finished, and returns to a
//     line only if it was certainly not applied.
//  2. A transaction that is overdue delays nothing but its own writes: its line
//     and its keys are free again. Spanner still orders the writes to a key.
//  3. If there can be several transactions, one is always left for ordinary writes.
//  4. In each line, flows take turns by cost.
type queue struct {
	metrics *metrics.Set
	// limit is the most transactions in flight. The lock guards it.
	limit int
	// commit finishes a batch's writes, except for those that it returns.
	commit  func(*batch) (again []*pendingWrite)
	running sync.WaitGroup

	contestedKeys, floodingFlows *cache.LRUExpireCache

	mu    sync.Mutex
	lines [lineCount]line
	// nextLine is the one to look at first, so that none starves.
	nextLine int
	inFlight int
	// total counts the writes in lines and batches. flows has an entry for each flow that has any.
	total load
	flows map[string]load
	// busy keys are in a transaction that is on time, which another with them would abort.
	busy   map[string]bool
	closed bool
	// lightWrites has a token for each write of a light load. lightFrom is also put off by a transaction that is overdue or runs again.
	lightWrites *rate.Limiter
	lightFrom   time.Time
}

type load struct{ writes, bytes, costOfSmall int }

func (l load) plus(sign int, other load) load {
	return load{l.writes + sign*other.writes, l.bytes + sign*other.bytes, l.costOfSmall + sign*other.costOfSmall}
}

func newQueue(m *metrics.Set, limit int, commit func(*batch) []*pendingWrite) *queue {
	return &queue{
		metrics: m, limit: limit, commit: commit, flows: map[string]load{}, busy: map[string]bool{}, lightWrites: rate.NewLimiter(lightLoad, lightLoad),
		contestedKeys: cache.NewLRUExpireCache(mostKeptApart), floodingFlows: cache.NewLRUExpireCache(mostKeptApart),
	}
}

// add queues writes in order, up to the first that does not fit, and returns how many did.
func (q *queue) add(writes ...*pendingWrite) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return 0, table.ErrClosed
	}
	defer q.dispatch()
	if !q.lightWrites.AllowN(time.Now(), len(writes)) {
		q.endLightLoad()
	}
	for i, w := range writes {
		if q.overflows(w) {
			q.metrics.RefusedWrites.Inc()
			return i, table.ErrOverloaded
		}
		q.enter(w)
		w.line.waiting.Push(turnOwner{w.Flow, kubekeys.KindOf(w.Key) == kubekeys.Lease}, w, int64(w.cost()))
	}
	return len(writes), nil
}

// overflows lets a flow into a full queue while it has less than an equal share of it.
func (q *queue) overflows(w *pendingWrite) bool {
	fills := func(l load, shares int) bool {
		return l.writes*shares >= maxQueuedWrites || (l.bytes+w.size())*shares > maxQueuedBytes
	}
	return fills(q.total, 1) && fills(q.flows[w.Flow], len(q.flows))
}

// enter chooses a write's line, and counts it until leave.
func (q *queue) enter(w *pendingWrite) {
	w.line = &q.lines[q.chooseLine(w)]
	w.counted = load{writes: 1, bytes: w.size()}
	if !w.isLarge() {
		w.counted.costOfSmall = w.cost()
	}
	q.count(+1, w)
}

func (q *queue) leave(w *pendingWrite) { q.count(-1, w) }

func (q *queue) count(sign int, w *pendingWrite) {
	q.total = q.total.plus(sign, w.counted)
	q.flows[w.Flow] = q.flows[w.Flow].plus(sign, w.counted)
	if q.flows[w.Flow].writes == 0 {
		delete(q.flows, w.Flow)
	}
}

func (q *queue) chooseLine(w *pendingWrite) int {
	_, conflicted := q.contestedKeys.Get(w.Key)
	switch {
	case w.isLarge() && w.Flow != "":
		// Even if it is contested, as it would delay the other flows' contested writes.
		return heavy
	case conflicted:
		return contested
	case w.isLarge() || q.isFlooding(w.Flow):
		return heavy
	default:
		return ordinary
	}
}

// isFlooding stays true a while, because a flood's writes are often all answered together.
func (q *queue) isFlooding(flow string) bool {
	if flow == "" {
		return false
	}
	if q.flows[flow].costOfSmall >= floodCost {
		q.floodingFlows.Add(flow, nil, keptApartFor)
	}
	_, flooding := q.floodingFlows.Get(flow)
	return flooding
}

// noteConflict must come before the conflict is reported, as the caller writes again at once.
func (q *queue) noteConflict(key string) { q.contestedKeys.Add(key, nil, keptApartFor) }

// withdraw frees a write that nobody waits for any more, unless it is in a transaction.
func (q *queue) withdraw(w *pendingWrite) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if w.line != nil && w.line.waiting.Remove(func(other *pendingWrite) bool { return other == w }) {
		q.leave(w)
		q.reportWaiting()
	}
}

func (q *queue) reportWaiting() {
	waiting := 0
	for i := range q.lines {
		waiting += q.lines[i].waiting.Len()
	}
	q.metrics.QueuedWrites.Set(float64(waiting))
}

// dispatch starts every transaction that is due. It needs the lock.
func (q *queue) dispatch() {
	for idle := 0; idle < lineCount && q.inFlight < q.limit; q.nextLine = (q.nextLine + 1) % lineCount {
		idle++
		if q.start(q.nextLine) {
			idle = 0
		}
	}
	q.reportWaiting()
}

// start reports whether it started a transaction for a line.
func (q *queue) start(kind int) bool {
	l := &q.lines[kind]
	onlyOrdinaryMay := q.limit > 1 && q.inFlight-q.lines[ordinary].inFlight >= q.limit-1
	if !l.ready() && !q.startsEarly(kind) || onlyOrdinaryMay && kind != ordinary {
		return false
	}
	next := l.nextBatch(q.busy, kind == contested)
	if len(next.writes) == 0 {
		return false
	}
	next.onTime = true
	l.onTime++
	l.inFlight++
	q.inFlight++
	q.running.Go(func() { q.run(next) })
	return true
}

// startsEarly lets small writes go without waiting for the transaction in flight, which nearly halves their time.
// That takes more commits and more lanes, so it is only for a server that has few writes, and meets no trouble.
func (q *queue) startsEarly(kind int) bool {
	return kind != heavy && q.lines[kind].waiting.Len() > 0 && time.Now().After(q.lightFrom)
}

func (q *queue) endLightLoad() { q.lightFrom = time.Now().Add(lightAfter) }

func (q *queue) run(b *batch) {
	overdue := time.AfterFunc(b.line.transaction.overdueAfter(), func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.endLightLoad()
		q.stopWaitingFor(b)
		q.dispatch()
	})
	again := q.commit(b)
	overdue.Stop()

	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopWaitingFor(b)
	b.line.inFlight--
	q.inFlight--
	if q.closed {
		failAll(again, table.ErrClosed)
		return
	}
	for _, w := range b.writes {
		q.leave(w)
	}
	for _, w := range slices.Backward(again) {
		if w.reruns > 0 {
			q.endLightLoad()
		}
		if w.ctx.Err() == nil {
			q.enter(w)
			w.line.waiting.PutBack(w)
		}
	}
	q.dispatch()
}

func (q *queue) stopWaitingFor(b *batch) {
	if !b.onTime {
		return
	}
	b.onTime = false
	b.line.onTime--
	for _, key := range b.keys {
		delete(q.busy, key)
	}
}

// close fails the waiting writes, and returns once no transaction is in flight.
func (q *queue) close() {
	q.mu.Lock()
	q.closed = true
	for i := range q.lines {
		waiting := &q.lines[i].waiting
		failAll(waiting.Pop(waiting.Len()), table.ErrClosed)
	}
	q.mu.Unlock()
	q.running.Wait()
}
