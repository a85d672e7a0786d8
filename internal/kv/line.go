package kv

import (
	"slices"
	"sort"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// maxBatchBytes counts old and new values, as both go into the change stream and
	// to every server. Only a commit of one write may be larger.
	maxBatchBytes = 4 << 20
	// sharedBatchBytes is the limit for named flows, which wait for each other's batches.
	sharedBatchBytes = 1 << 20
	// largeWrite is the weight from which a full batch would pass maxBatchBytes.
	largeWrite = maxBatchBytes / revision.Slots
)

// class says which writes may share a transaction, and so share its fate.
type class int

const (
	ordinary class = iota
	// contested keys are being written by others too. They abort whatever they are in.
	contested
	// heavy writes are slow to send, or come in such numbers that they would fill every transaction.
	heavy
	classes
)

// line is the waiting writes of one class, in the order of their turns.
type line struct {
	waiting []*pendingWrite
	// turn is the highest that has been served.
	turn int64
	// inFlight counts the line's transactions, and punctual those of them that are not yet overdue.
	inFlight, punctual   int
	opening, transaction pace
}

// batch is the writes of one transaction. Keys are distinct.
type batch struct {
	line   *line
	writes []*pendingWrite
	keys   []string
	// punctual is guarded by the queue's lock.
	punctual bool
}

// keysToRead returns the batch's keys and those of its guards, once each.
func (b *batch) keysToRead() []string {
	keys := slices.Clone(b.keys)
	for _, w := range b.writes {
		keys = append(keys, w.Guard.Keys...)
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

// ready reports whether the line should start a transaction. It normally has one
// in flight, so that writes gather meanwhile.
func (l *line) ready() bool {
	return len(l.waiting) >= revision.Slots || len(l.waiting) > 0 && l.punctual == 0
}

func (l *line) insert(w *pendingWrite) {
	at := sort.Search(len(l.waiting), func(i int) bool { return l.waiting[i].turn > w.turn })
	l.waiting = slices.Insert(l.waiting, at, w)
}

func (l *line) remove(w *pendingWrite) {
	at := slices.Index(l.waiting, w)
	l.waiting = slices.Delete(l.waiting, at, at+1)
}

// take removes writes to at most limit keys. It passes over the keys in busy, and adds its own.
func (l *line) take(limit int, busy map[string]bool) *batch {
	taken := &batch{line: l}
	var passed []*pendingWrite
	weight, scanned := 0, 0
	for _, w := range l.waiting {
		if len(taken.keys) == limit || len(taken.keys) > 0 && weight+w.weight() > w.batchBytes() {
			break
		}
		scanned++
		switch {
		case w.ctx.Err() != nil:
			// Its caller is about to withdraw it.
			passed = append(passed, w)
		case !busy[w.Key]:
			busy[w.Key] = true
			taken.keys = append(taken.keys, w.Key)
			weight += w.weight()
			fallthrough
		case slices.Contains(taken.keys, w.Key):
			taken.writes = append(taken.writes, w)
			l.turn = max(l.turn, w.turn)
		default:
			passed = append(passed, w)
		}
	}
	start := scanned - len(passed)
	clear(l.waiting[:start])
	copy(l.waiting[start:], passed)
	l.waiting = l.waiting[start:]
	return taken
}
