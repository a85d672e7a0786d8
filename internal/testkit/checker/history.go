// Package checker is test support: it records what clients saw, and checks that
// against the guarantees, with one checker for each.
package checker

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Object is one version of a key. It is absent if its Revision is zero.
type Object struct {
	Key, Value string
	Revision   revision.Revision
}

// Verb is what an operation does.
type Verb string

// The verbs.
const (
	Get    Verb = "get"
	Put    Verb = "put"
	Delete Verb = "delete"
)

// Outcome is what the client was told of a write.
type Outcome string

// The outcomes. Unknown stands for any error that is not a conflict.
const (
	Applied  Outcome = "applied"
	Conflict Outcome = "conflict"
	Unknown  Outcome = "unknown"
)

// Operation is a read or a conditional write of one key. Call and Return come from History.Now.
type Operation struct {
	Call, Return int64
	Verb         Verb
	// Object has a get's result, or a write's key, value and new revision.
	Object
	Expect  revision.Revision
	TTL     time.Duration
	Outcome Outcome
}

// Selector picks keys by prefix and, unless ValuePrefix is empty, by value.
type Selector struct{ KeyPrefix, ValuePrefix string }

func (s Selector) matches(key, value string) bool {
	return strings.HasPrefix(key, s.KeyPrefix) && strings.HasPrefix(value, s.ValuePrefix)
}

// List is all the pages of a list.
type List struct {
	Call, Return int64
	Selector
	Revision revision.Revision
	// Latest is whether the list asked for the current revision.
	Latest bool
	// ExpiredAt is when it got 410, or zero.
	ExpiredAt revision.Timestamp
	Items     []Object
	// Remaining maps a number of items received to the count of the rest that came with them.
	Remaining map[int]int64
}

// Event is a change, or with no Kind a bookmark. A delete has the object's last value.
type Event struct {
	Kind table.Kind
	Object
	Received int64
}

// Watch is one connection's events, without the initial ones.
type Watch struct {
	Selector
	Start  revision.Revision
	Events []Event
	// ExpiredAt is when it ended with 410, or zero.
	ExpiredAt revision.Timestamp
	// Resumes is the watch from whose last event or bookmark this one started.
	Resumes *Watch
}

// Position returns the revision to resume from.
func (w *Watch) Position() revision.Revision {
	if len(w.Events) == 0 {
		return w.Start
	}
	return w.Events[len(w.Events)-1].Revision
}

// Change is what really happened to a key.
type Change struct {
	Kind table.Kind
	// Object has no Value for a delete.
	Object
}

// Truth is what a history is checked against.
type Truth struct {
	// Log is every change in revision order, from an empty database on.
	Log []Change
	// Keeps is how long history must last, by the configuration: the version
	// retention, or the compaction interval if that is shorter. It starts at Created.
	Keeps   time.Duration
	Created revision.Timestamp
	// Reset is the last reset that had a cause, or zero.
	Reset revision.Revision
}

// mayExpire reports whether 410 was a fair answer for rev at a time.
func (t Truth) mayExpire(rev revision.Revision, at revision.Timestamp) bool {
	return rev < t.Reset || at.Sub(max(rev.Timestamp(), t.Created)) >= t.Keeps
}

// History is safe for concurrent recording.
type History struct {
	// SpannerTime dates each 410.
	SpannerTime func() revision.Timestamp
	// Recovery is set once the faults have ended.
	Recovery Recovery
	// Guest is a further cluster, which commands import and drop. It is set once they have ended.
	Guest Guest

	clock atomic.Int64

	mu         sync.Mutex
	Operations []Operation
	Lists      []List
	Watches    []*Watch
}

// Now returns a time that is later than every one it has returned. Virtual time would tie.
func (h *History) Now() int64 { return h.clock.Add(1) }

// AddOperation records an operation that has just returned.
func (h *History) AddOperation(operation Operation) {
	operation.Return = h.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Operations = append(h.Operations, operation)
}

// AddList records a list whose last page has just come.
func (h *History) AddList(list List) {
	list.Return = h.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Lists = append(h.Lists, list)
}

// AddWatch records a watch that has ended.
func (h *History) AddWatch(watch *Watch) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Watches = append(h.Watches, watch)
}

// Check runs every checker once recording is over. Each error starts with its checker's name.
func (h *History) Check(truth Truth) error {
	var failures []error
	for _, checker := range []struct {
		name  string
		check func(*History, Truth) error
	}{
		{"linearizable", checkLinearizable},
		{"rising revisions", checkRisingRevisions},
		{"ordered", eachWatch(checkOrdered)},
		{"unique", eachWatch(checkUnique)},
		{"complete", eachWatch(checkComplete)},
		{"resumable", eachWatch(checkResumable)},
		{"honest bookmarks", eachWatch(checkBookmarks)},
		{"exact lists", checkLists},
		{"live", checkLive},
		{"harmless", checkHarmless},
		{"confined", checkConfined},
	} {
		if err := checker.check(h, truth); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", checker.name, err))
		}
	}
	return errors.Join(failures...)
}
