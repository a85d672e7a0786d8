package kv

import (
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// maxBatchBytes counts old and new values, as both go into the change stream and
	// to every server. Only a commit of one write may be larger.
	maxBatchBytes = 4 << 20
	// largeWrite is the weight from which a full batch would pass maxBatchBytes.
	largeWrite = maxBatchBytes / revision.Slots
)

// class says which writes may share a transaction, and so share its fate.
type class int

const (
	ordinary class = iota
	// contested keys are being written by others too. They abort whatever they are in.
	contested
	// large writes are slow to send.
	large
	// bulk writes come in such numbers that they would fill every transaction.
	bulk
	classes
)

// line is the waiting writes of one class, in order of arrival.
type line struct {
	waiting []*pendingWrite
	// inFlight counts the line's transactions, and punctual those of them that are not yet overdue.
	inFlight, punctual   int
	opening, transaction pace
}

// batch is the writes of one transaction, in order of arrival. Keys are distinct.
type batch struct {
	line   *line
	writes []*pendingWrite
	keys   []string
	// punctual is guarded by the queue's lock.
	punctual bool
}

// ready reports whether the line should start a transaction. It normally has one
// in flight, so that writes gather meanwhile.
func (l *line) ready() bool {
	return len(l.waiting) >= revision.Slots || len(l.waiting) > 0 && l.punctual == 0
}

// take removes writes to at most limit keys, and those that nobody waits for any
// more. It passes over the keys in busy, and adds its own. It returns the bytes removed.
func (l *line) take(limit int, busy map[string]bool) (taken *batch, removed int) {
	taken = &batch{line: l}
	var passed []*pendingWrite
	weight, scanned := 0, 0
	for _, w := range l.waiting {
		if len(taken.keys) == limit || len(taken.keys) > 0 && weight+w.weight() > maxBatchBytes {
			break
		}
		scanned++
		switch {
		case w.ctx.Err() != nil:
			removed += w.size()
		case !busy[w.Key]:
			busy[w.Key] = true
			taken.keys = append(taken.keys, w.Key)
			weight += w.weight()
			fallthrough
		case slices.Contains(taken.keys, w.Key):
			taken.writes = append(taken.writes, w)
			removed += w.size()
		default:
			passed = append(passed, w)
		}
	}
	start := scanned - len(passed)
	clear(l.waiting[:start])
	copy(l.waiting[start:], passed)
	l.waiting = l.waiting[start:]
	return taken, removed
}
