package spannerstore

import (
	"sort"
	"sync"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// takeLimit bounds what a watcher holds outside the history, and scanLimit how
	// long it holds the broadcaster's lock.
	takeLimit = 10
	scanLimit = 1024
)

// subscription is one watcher's place in the broadcaster, whose lock guards the
// fields from position on.
type subscription struct {
	broadcaster *broadcaster
	keys        table.Range
	index       map[string]subscriptions
	filedAs     string
	woken       chan struct{}
	// since is start, unless that was in the future when the watch was made.
	since, start revision.Revision

	// position is the revision up to which every matching change has been taken.
	// Unless unread is set, so has every one up to the frontier.
	position revision.Revision
	unread   bool
	// progressAsked wants one report. progressGoal wants one for each advance
	// until the frontier is there.
	progressAsked bool
	progressGoal  revision.Revision
}

// delivery is what a watcher must do next, in the order of the fields.
type delivery struct {
	// replayFrom and replayTo, if they differ, bound changes that only Spanner has.
	replayFrom, replayTo revision.Revision
	changes              []table.Change
	// progress, unless it is zero, is a revision up to which nothing more will come.
	progress revision.Revision
	// asked is whether progress must be reported even if it is no news.
	asked bool
	// idle is whether to wait on woken before taking more.
	idle bool
}

// take returns the next delivery, whose changes it appends to buffer.
func (s *subscription) take(buffer []table.Change) (delivery, error) {
	b := s.broadcaster
	b.mu.Lock()
	defer b.mu.Unlock()
	if s.since < b.lastReset {
		return delivery{}, table.ErrBelowFloor
	}
	next := delivery{changes: buffer}
	if s.unread {
		if s.position < b.evicted {
			return delivery{replayFrom: s.position, replayTo: b.evicted}, nil
		}
		i := sort.Search(len(b.history), func(i int) bool { return b.history[i].Revision > s.position })
		for end := min(i+scanLimit, len(b.history)); i < end && len(next.changes) < takeLimit; i++ {
			change := &b.history[i]
			s.position = change.Revision
			if engine.Concerns(change, s.keys, s.start) {
				next.changes = append(next.changes, *change)
			}
		}
		if i < len(b.history) {
			return next, nil
		}
		s.unread = false
		delete(b.unread, s)
	}
	next.idle = true
	// A watch may start above the frontier, and progress must not go below its start.
	if (s.progressAsked || s.progressGoal != 0) && b.frontier >= s.start {
		next.progress, next.asked = b.frontier, s.progressAsked
		s.progressAsked = false
		if b.frontier >= s.progressGoal {
			s.progressGoal = 0
			delete(b.awaitingProgress, s)
		}
	}
	return next, nil
}

// replayed notes that the watcher has had the changes up to through from Spanner.
func (s *subscription) replayed(through revision.Revision) {
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	s.position = through
}

// rewind makes the changes above a revision unread again.
func (s *subscription) rewind(to revision.Revision) {
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	s.position, s.unread = to, true
	s.broadcaster.unread[s] = struct{}{}
}

// reportProgress asks for one report, as soon as the watcher has caught up.
func (s *subscription) reportProgress() { s.awaitProgress(func() { s.progressAsked = true }) }

// reportProgressUpTo asks for reports until one has reached goal.
func (s *subscription) reportProgressUpTo(goal revision.Revision) {
	s.awaitProgress(func() { s.progressGoal = max(s.progressGoal, goal) })
}

func (s *subscription) awaitProgress(note func()) {
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	note()
	s.broadcaster.awaitingProgress[s] = struct{}{}
	s.wake()
}

func (s *subscription) wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

func (s *subscription) close() {
	b := s.broadcaster
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(s.index[s.filedAs], s)
	if len(s.index[s.filedAs]) == 0 {
		delete(s.index, s.filedAs)
	}
	delete(b.unread, s)
	delete(b.awaitingProgress, s)
}

// progressAudience is a store's subscriptions that want progress. Its zero value is empty.
type progressAudience struct {
	mu      sync.Mutex
	members subscriptions
}

func (a *progressAudience) join(sub *subscription) (leave func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.members == nil {
		a.members = subscriptions{}
	}
	a.members[sub] = struct{}{}
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.members, sub)
	}
}

func (a *progressAudience) hasMembers() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.members) > 0
}

func (a *progressAudience) each(do func(*subscription)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for sub := range a.members {
		do(sub)
	}
}
