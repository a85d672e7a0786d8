package kv

import (
	"slices"

	"github.com/spannerstore/spannerstore/internal/fair"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// maxBatchBytes counts old and new values, as both go into the change stream and
	// to every server. Only a commit of one write may be larger.
	maxBatchBytes = 4 << 20
	// flowBatchBytes is the limit for writes that have a flow, as flows wait for each other's batches.
	flowBatchBytes = 1 << 20
	// largeWriteBytes is the size from which a full batch would pass maxBatchBytes.
	largeWriteBytes = maxBatchBytes / revision.Slots
)

// The writes of one transaction are delayed or aborted together, so each kind has its own line.
const (
	ordinary = iota
	// contested writes are to keys that others are writing too, which aborts transactions.
	contested
	// heavy writes are slow to send, or come in such numbers that they would fill every transaction.
	heavy
	lineCount
)

// line is the waiting writes that may share a transaction.
type line struct {
	waiting fair.Queue[turnOwner, *pendingWrite]
	// inFlight counts the line's transactions, and onTime those of them that are not overdue.
	inFlight, onTime     int
	opening, transaction pace
}

// turnOwner keeps a flow's renewals from waiting behind its other writes.
type turnOwner struct {
	flow    string
	renewal bool
}

// ready reports whether the line should start a transaction. It normally has one
// in flight, so that writes collect meanwhile.
func (l *line) ready() bool {
	return l.waiting.Len() >= revision.Slots || l.waiting.Len() > 0 && l.onTime == 0
}

// batch is the writes of one transaction. Several may be to one key.
type batch struct {
	line   *line
	writes []*pendingWrite
	// keys are distinct, and bytes counts the first write to each.
	keys  []string
	bytes int
	// onTime is guarded by the queue's lock.
	onTime bool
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

// nextBatch takes the writes whose turn has come. It passes over the keys in busy, and adds its own.
// If shrink is set, each failure of the first write halves the batch, since one key alone either commits or conflicts.
func (l *line) nextBatch(busy map[string]bool, shrink bool) *batch {
	next, mostKeys := &batch{line: l}, revision.Slots
	next.writes = l.waiting.Serve(func(w *pendingWrite) fair.Choice {
		if len(next.keys) == mostKeys || !w.fitsAfter(next.bytes) {
			return fair.Stop
		}
		if w.ctx.Err() != nil {
			return fair.PassOver // Its caller is about to withdraw it.
		}
		if busy[w.Key] {
			if slices.Contains(next.keys, w.Key) {
				return fair.Take
			}
			return fair.PassOver
		}
		if shrink && len(next.keys) == 0 {
			mostKeys = max(mostKeys>>w.reruns, 1)
		}
		busy[w.Key] = true
		next.keys = append(next.keys, w.Key)
		next.bytes += w.commitBytes()
		return fair.Take
	})
	return next
}
