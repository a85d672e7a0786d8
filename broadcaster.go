package spannerstore

import (
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// restingShare is the part of the history cap that is kept while nobody lags.
const restingShare = 16

// broadcaster holds recent changes, as bytes, and wakes the subscriptions that
// they concern. Subscriptions have no queues: each is a position in the shared
// history. So a slow one delays nobody, and when history
// moves past it, it reads from Spanner instead.
//
// Lock order: the feed's replays, or a store's progressAudience, and then mu.
type broadcaster struct {
	limit   int64
	metrics *metrics.Set

	mu sync.Mutex
	// Invariant: history is every change above evicted and up to frontier, in order.
	history           []table.Change
	bytes             int64
	evicted, frontier revision.Revision
	// lastReset ends every subscription that was made below it.
	lastReset revision.Revision
	// charged is the bytes that watches hold outside history: decoded events that wait
	// for clients, pages of initial events, and windows of replays. They count towards the limit.
	charged int64
	// trimAt is the size at which to look again for what nobody needs.
	trimAt int64

	// A watch of several keys is filed under the longest prefix of them all that is empty
	// or ends in a slash. So a change costs one lookup for each slash in its key,
	// however many subscriptions there are.
	byKey, byPrefix map[string]subscriptions
	// unread subscriptions may have changes to take. The others are at the frontier.
	unread subscriptions
	// awaitingProgress subscriptions are woken whenever the frontier moves.
	awaitingProgress subscriptions
}

type subscriptions map[*subscription]struct{}

func newBroadcaster(limit int64, m *metrics.Set) *broadcaster {
	return &broadcaster{
		limit: limit, metrics: m,
		byKey: map[string]subscriptions{}, byPrefix: map[string]subscriptions{},
		unread: subscriptions{}, awaitingProgress: subscriptions{},
	}
}

// Publish implements feed.Sink.
func (b *broadcaster) Publish(changes []table.Change, through revision.Revision) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.history = append(b.history, changes...)
	b.frontier = through
	for i := range changes {
		change := &changes[i]
		b.bytes += change.Size()
		if _, closes := engine.Closes(change); closes {
			for _, matching := range b.everyone() {
				b.markUnread(matching, change)
			}
		}
		b.markUnread(b.byKey[change.Key], change)
		for end := 0; ; {
			b.markUnread(b.byPrefix[change.Key[:end]], change)
			slash := strings.IndexByte(change.Key[end:], '/')
			if slash < 0 {
				break
			}
			end += slash + 1
		}
	}
	for sub := range b.awaitingProgress {
		sub.wake()
	}
	b.trim()
}

func (b *broadcaster) everyone() []subscriptions {
	return slices.AppendSeq(slices.Collect(maps.Values(b.byKey)), maps.Values(b.byPrefix))
}

func (b *broadcaster) markUnread(matching subscriptions, change *table.Change) {
	for sub := range matching {
		if !sub.unread && change.Revision > sub.position && engine.Concerns(change, sub.keys, sub.start) {
			sub.unread, sub.position = true, change.Revision-1
			b.unread[sub] = struct{}{}
			sub.wake()
		}
	}
}

// SkipChangesUpTo implements feed.Sink.
func (b *broadcaster) SkipChangesUpTo(at revision.Revision) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.restartHistory(at)
}

// EndWatchesBelow implements feed.Sink.
func (b *broadcaster) EndWatchesBelow(at revision.Revision) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lastReset = at
	b.restartHistory(at)
}

// restartHistory sends every subscription to Spanner for the changes up to at.
func (b *broadcaster) restartHistory(at revision.Revision) {
	for _, matching := range b.everyone() {
		for sub := range matching {
			if !sub.unread {
				sub.position = max(sub.position, b.frontier)
			}
			sub.unread, b.unread[sub] = true, struct{}{}
			sub.wake()
		}
	}
	b.history, b.bytes, b.trimAt = nil, 0, 0
	b.evicted, b.frontier = at, at
}

// trim evicts down to the cap, and further down to the resting size where no
// subscription still has to read.
func (b *broadcaster) trim() {
	resting := b.limit / restingShare
	limit := max(b.limit-b.charged, resting)
	look, readByAll := b.bytes > b.trimAt, revision.Revision(0)
	if look {
		readByAll = math.MaxInt64
		for sub := range b.unread {
			readByAll = min(readByAll, sub.position)
		}
	}
	drop := 0
	for ; b.bytes > limit || b.bytes > resting && b.history[drop].Revision <= readByAll; drop++ {
		b.bytes -= b.history[drop].Size()
		b.evicted = b.history[drop].Revision
	}
	clear(b.history[:drop])
	b.history = b.history[drop:]
	if look {
		b.trimAt = min(max(b.bytes, resting)+resting/8, limit-resting/8)
	}
	b.metrics.HistoryBytes.Set(float64(b.bytes))
}

// charge counts bytes against the limit, or with a negative number gives them back.
func (b *broadcaster) charge(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.charged += bytes
}

// reserve charges between least and most bytes. The share shrinks as the charges
// near a quarter of the limit, so that no number of callers takes much more than that.
func (b *broadcaster) reserve(least, most int64) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	share := min(max((b.limit/4-b.charged)/4, least), most)
	b.charged += share
	return share
}

// subscribe registers for the changes to keys above start, and for those above since that close them.
func (b *broadcaster) subscribe(keys table.Range, since, start revision.Revision) *subscription {
	sub := &subscription{
		broadcaster: b, keys: keys, index: b.byKey, filedAs: keys.Start,
		since: since, start: start, position: since, unread: true, woken: make(chan struct{}, 1),
	}
	if keys != table.Single(keys.Start) {
		sub.index, sub.filedAs = b.byPrefix, directoryOf(keys)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if sub.index[sub.filedAs] == nil {
		sub.index[sub.filedAs] = subscriptions{}
	}
	sub.index[sub.filedAs][sub] = struct{}{}
	b.unread[sub] = struct{}{}
	return sub
}

// directoryOf returns the longest prefix of all of keys that is empty or ends in a slash.
func directoryOf(keys table.Range) string {
	for directory := keys.Start; keys.End != ""; directory = directory[:len(directory)-1] {
		directory = directory[:strings.LastIndexByte(directory, '/')+1]
		if directory == "" || keys.End <= table.Prefix(directory).End {
			return directory
		}
	}
	return ""
}
