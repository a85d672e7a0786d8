package table

import (
	"cmp"
	"iter"
)

// Keyed is a Row, or a type that embeds one.
type Keyed interface{ key() string }

func (r Row) key() string { return r.Key }

// Pair is what two sequences have at one key. A side that lacks the key is nil.
type Pair[L, R Keyed] struct {
	Key   string
	Left  *L
	Right *R
}

// Join yields every key of two sequences that are in key order. It ends at the
// first error, after which the rest of that side would pass for absent.
func Join[L, R Keyed](left iter.Seq2[L, error], right iter.Seq2[R, error]) iter.Seq2[Pair[L, R], error] {
	return func(yield func(Pair[L, R], error) bool) {
		nextLeft, stopLeft := iter.Pull2(left)
		defer stopLeft()
		nextRight, stopRight := iter.Pull2(right)
		defer stopRight()
		l, leftErr, hasLeft := nextLeft()
		r, rightErr, hasRight := nextRight()
		for hasLeft || hasRight {
			var pair Pair[L, R]
			if err := cmp.Or(leftErr, rightErr); err != nil {
				yield(pair, err)
				return
			}
			if hasLeft && (!hasRight || l.key() <= r.key()) {
				pair.Key, pair.Left = l.key(), new(l)
			}
			if hasRight && (!hasLeft || r.key() <= l.key()) {
				pair.Key, pair.Right = r.key(), new(r)
			}
			if !yield(pair, nil) {
				return
			}
			if pair.Left != nil {
				l, leftErr, hasLeft = nextLeft()
			}
			if pair.Right != nil {
				r, rightErr, hasRight = nextRight()
			}
		}
	}
}
