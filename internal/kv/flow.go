package kv

import (
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// With so much unfinished, large writes aside, a named flow is flooding.
	floodWrites = revision.Slots / 2
	floodWeight = 128 << 10
	// floodLasts bridges the moments when a flood's writes have all been answered together.
	floodLasts = time.Second
	// slotCost is what a write costs its flow beside its bytes, for its place in a commit.
	slotCost = 8 << 10
)

// flow is the writes of one tenant, or of one chore. Flows take turns in each line.
// The flow with no name is the database's only user, and so is never held back.
type flow struct {
	named bool
	// waiting counts its writes in the lines, and unfinished its small ones there or in a batch.
	waiting, unfinished load
	floodsUntil         time.Time
	// next is the turn of its next write in each line, and nextRenewal that of its next renewal.
	next, nextRenewal [classes]int64
}

type load struct{ writes, bytes int }

func (l *load) add(sign, bytes int) {
	l.writes += sign
	l.bytes += sign * bytes
}

// floods reports whether the flow's writes would crowd others out of the ordinary line.
func (f *flow) floods() bool {
	if f.named && (f.unfinished.writes >= floodWrites || f.unfinished.bytes > floodWeight) {
		f.floodsUntil = time.Now().Add(floodLasts)
	}
	return f.named && time.Now().Before(f.floodsUntil)
}

// nextTurn returns a write's place in a line. A flow that has been idle starts at the
// line's present turn, and one that sends more falls behind by its bytes.
func (f *flow) nextTurn(c class, w *pendingWrite) int64 {
	next := &f.next[c]
	if w.Renewal {
		next = &f.nextRenewal[c]
	}
	turn := max(*next, w.line.turn)
	*next = turn + int64(w.weight()) + slotCost
	return turn
}
