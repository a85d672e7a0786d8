// Package fair has the queue in which tenants take turns, at commits, at expiry and for memory.
package fair

import (
	"maps"
	"slices"
	"sort"
)

// Queue orders items so that their owners take turns by cost. Each item has a turn,
// which is a number. An owner's next turn is its last plus that item's cost, so an
// owner that asks for much falls behind the others. One that was idle starts at the present turn.
//
// Invariant: an owner's items keep their order, and one of them waits for about as much
// of each other owner's cost as of its own owner's.
//
// The zero value is empty. It is not safe for concurrent use.
type Queue[Owner comparable, Item any] struct {
	// waiting is in the order of the turns.
	waiting []entry[Item]
	// present is the highest turn that has been taken.
	present int64
	// next has each owner's next turn, while that is after the present one.
	next map[Owner]int64
}

type entry[Item any] struct {
	item Item
	turn int64
}

// Len returns the number of items that wait.
func (q *Queue[Owner, Item]) Len() int { return len(q.waiting) }

// Push adds an item at its owner's next turn.
func (q *Queue[Owner, Item]) Push(owner Owner, item Item, cost int64) {
	if q.next == nil {
		q.next = map[Owner]int64{}
	}
	turn := max(q.next[owner], q.present)
	q.next[owner] = turn + cost
	at := sort.Search(len(q.waiting), func(i int) bool { return q.waiting[i].turn > turn })
	q.waiting = slices.Insert(q.waiting, at, entry[Item]{item, turn})
}

// PutBack adds an item that has had its turn already, before all others.
func (q *Queue[Owner, Item]) PutBack(item Item) {
	q.waiting = slices.Insert(q.waiting, 0, entry[Item]{item: item})
}

// Remove removes the first item that matches, and reports whether there was one.
func (q *Queue[Owner, Item]) Remove(matches func(Item) bool) bool {
	at := slices.IndexFunc(q.waiting, func(e entry[Item]) bool { return matches(e.item) })
	if at >= 0 {
		q.waiting = slices.Delete(q.waiting, at, at+1)
	}
	return at >= 0
}

// Choice is what to do with the item whose turn has come.
type Choice int

const (
	// Take removes the item.
	Take Choice = iota
	// PassOver leaves the item in its place.
	PassOver
	// Stop leaves the item and all after it.
	Stop
)

// Serve offers the items to choose in turn, and returns those that it took.
func (q *Queue[Owner, Item]) Serve(choose func(Item) Choice) (taken []Item) {
	var skipped []entry[Item]
	for _, e := range q.waiting {
		choice := choose(e.item)
		if choice == Stop {
			break
		}
		if choice == PassOver {
			skipped = append(skipped, e)
			continue
		}
		taken = append(taken, e.item)
		q.present = max(q.present, e.turn)
	}
	// The skipped items move up to the rest, so that a long queue is not copied.
	clear(q.waiting[:len(taken)])
	q.waiting = q.waiting[len(taken):]
	copy(q.waiting, skipped)

	// When nothing waits, no owner is behind another.
	maps.DeleteFunc(q.next, func(_ Owner, turn int64) bool { return turn <= q.present || len(q.waiting) == 0 })
	return taken
}

// Pop takes up to count items, in turn.
func (q *Queue[Owner, Item]) Pop(count int) []Item {
	return q.Serve(func(Item) Choice {
		if count == 0 {
			return Stop
		}
		count--
		return Take
	})
}
