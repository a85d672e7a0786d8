package checker

import (
	"fmt"
	"slices"
	"sort"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// transitions is the log, with the value that each change replaced.
type transitions struct {
	Truth
	previous []string
}

func eachWatch(check func(*Watch, transitions) error) func(*History, Truth) error {
	return func(h *History, truth Truth) error {
		log := transitions{Truth: truth, previous: make([]string, len(truth.Log))}
		values := map[string]string{}
		for i, change := range truth.Log {
			log.previous[i], values[change.Key] = values[change.Key], change.Value
		}
		for _, watch := range h.Watches {
			if err := check(watch, log); err != nil {
				return fmt.Errorf("watch of %+v from %d: %w", watch.Selector, watch.Start, err)
			}
		}
		return nil
	}
}

// events returns what a watch must deliver above from and up to through.
func (t transitions) events(selector Selector, from, through revision.Revision) []Change {
	var events []Change
	first := sort.Search(len(t.Log), func(i int) bool { return t.Log[i].Revision > from })
	for i := first; i < len(t.Log) && t.Log[i].Revision <= through; i++ {
		change := t.Log[i]
		was := change.Kind != table.Created && selector.matches(change.Key, t.previous[i])
		is := change.Kind != table.Deleted && selector.matches(change.Key, change.Value)
		switch {
		case was && is:
		case is:
			change.Kind = table.Created
		case was:
			change.Kind, change.Value = table.Deleted, t.previous[i]
		default:
			continue
		}
		events = append(events, change)
	}
	return events
}

func (w *Watch) changes() (changes []Change) {
	for _, event := range w.Events {
		if event.Kind != 0 {
			changes = append(changes, Change{event.Kind, event.Object})
		}
	}
	return changes
}

func checkOrdered(w *Watch, _ transitions) error {
	last := w.Start + 1
	for _, change := range w.changes() {
		if change.Revision < last {
			return fmt.Errorf("%+v came after revision %d", change, last)
		}
		last = change.Revision
	}
	return nil
}

func checkUnique(w *Watch, _ transitions) error {
	seen := map[revision.Revision]bool{}
	for _, change := range w.changes() {
		if seen[change.Revision] {
			return fmt.Errorf("two events have revision %d", change.Revision)
		}
		seen[change.Revision] = true
	}
	return nil
}

func checkComplete(w *Watch, log transitions) error {
	return compare(w.changes(), log.events(w.Selector, w.Start, w.Position()))
}

// checkResumable wants a resumed watch to join the one before without a seam,
// and 410 only where history was lost.
func checkResumable(w *Watch, log transitions) error {
	if w.ExpiredAt != 0 && !log.mayExpire(w.Position(), w.ExpiredAt) {
		return fmt.Errorf("it expired at %d, which was still within history at time %d", w.Position(), w.ExpiredAt)
	}
	if w.Resumes == nil {
		return nil
	}
	return compare(slices.Concat(w.Resumes.changes(), w.changes()), log.events(w.Selector, w.Resumes.Start, w.Position()))
}

func checkBookmarks(w *Watch, _ transitions) error {
	position, promised := w.Start, revision.Revision(0)
	for _, event := range w.Events {
		switch {
		case event.Kind == 0 && event.Revision < position:
			return fmt.Errorf("bookmark %d went back from %d", event.Revision, position)
		case event.Kind == 0:
			promised = event.Revision
		case event.Revision <= promised:
			return fmt.Errorf("%+v followed bookmark %d", event, promised)
		}
		position = max(position, event.Revision)
	}
	return nil
}

func compare[T comparable](got, want []T) error {
	for i := range max(len(got), len(want)) {
		switch {
		case i == len(got):
			return fmt.Errorf("%+v is missing", want[i])
		case i == len(want):
			return fmt.Errorf("%+v should not be there", got[i])
		case got[i] != want[i]:
			return fmt.Errorf("got %+v in place of %+v", got[i], want[i])
		}
	}
	return nil
}
