package checker

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/internal/table"
)

// checkLists wants each list to equal the replay of the log up to its revision,
// and 410 only where history was lost.
func checkLists(h *History, truth Truth) error {
	state, log := map[string]Object{}, truth.Log
	for _, list := range slices.SortedFunc(slices.Values(h.Lists), func(a, b List) int { return cmp.Compare(a.Revision, b.Revision) }) {
		if list.ExpiredAt != 0 {
			if !truth.mayExpire(list.Revision, list.ExpiredAt) {
				return fmt.Errorf("list at %d: it got 410 at time %d, within history", list.Revision, list.ExpiredAt)
			}
			continue
		}
		for ; len(log) > 0 && log[0].Revision <= list.Revision; log = log[1:] {
			if state[log[0].Key] = log[0].Object; log[0].Kind == table.Deleted {
				delete(state, log[0].Key)
			}
		}
		var want []Object
		for _, object := range state {
			if list.matches(object.Key, object.Value) {
				want = append(want, object)
			}
		}
		slices.SortFunc(want, func(a, b Object) int { return cmp.Compare(a.Key, b.Key) })
		if err := compare(list.Items, want); err != nil {
			return fmt.Errorf("list of %+v at %d: %w", list.Selector, list.Revision, err)
		}
		for received, remaining := range list.Remaining {
			if remaining != int64(len(want)-received) {
				return fmt.Errorf("list at %d: %d were said to remain after %d of %d", list.Revision, remaining, received, len(want))
			}
		}
	}
	return nil
}
