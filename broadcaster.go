package spannerstore

import (
	"cmp"
	"context"
	"maps"
	"math"
	"net"
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// While no watch lags, the history is kept to its limit divided by restingShare.
	restingShare = 16
	// takeLimit bounds the changes that a watch copies out of the history, and scanLimit how long it holds the lock.
	takeLimit = 10
	scanLimit = 1024
)

// broadcaster keeps recent changes, as bytes, and wakes the subscriptions that want them.
// A subscription has no queue, only a position in the shared history. So a slow one
// delays nobody, and when the history moves past it, it reads from Spanner instead.
//
// An event goes from Publish to a subscription's Next, and from there to watcher.go or to the endpoint.
type broadcaster struct {
	limit            int64
	progressInterval time.Duration
	metrics          *metrics.Set
	// await asks the feed to publish a revision at once.
	await func(revision.Revision)

	// The feed's replays call charge while they hold their own lock.
	mu sync.Mutex
	// Invariant: history is every change above evicted and up to published, in order.
	history            []engine.Change
	bytes              int64
	evicted, published revision.Revision
	// lastReset ends every subscription that was made below it.
	lastReset revision.Revision
	// charged is the memory that watches use outside the history: decoded events that wait
	// for clients, pages of initial events, and windows of replays. It counts towards the limit.
	charged int64
	// trimAt is the size at which to look again for changes that nobody needs.
	trimAt int64

	// A watch of several keys is filed under a directory that contains them all: a prefix that is empty or ends
	// in a slash. So a change costs one lookup for each slash in its key, however many subscriptions there are.
	byKey, byDirectory index
	// unread subscriptions may have changes to take. The others have had every published one.
	unread subscriptions
	// awaitingProgress subscriptions are woken whenever published rises.
	awaitingProgress subscriptions

	// caches has the subscriptions of watch caches, by their resource's directory. Gets and updates
	// look there, so it has a lock of its own, which is taken before mu.
	cachesMu sync.RWMutex
	caches   index
}

type subscriptions map[*subscription]struct{}

// index files subscriptions under a key or a directory.
type index map[string]subscriptions

func (x index) add(name string, sub *subscription) {
	if x[name] == nil {
		x[name] = subscriptions{}
	}
	x[name][sub] = struct{}{}
}

func (x index) remove(name string, sub *subscription) {
	delete(x[name], sub)
	if len(x[name]) == 0 {
		delete(x, name)
	}
}

func newBroadcaster(config Config, m *metrics.Set, await func(revision.Revision)) *broadcaster {
	return &broadcaster{
		limit: config.HistoryBytes, progressInterval: config.ProgressInterval, metrics: m, await: await,
		byKey: index{}, byDirectory: index{}, caches: index{},
		unread: subscriptions{}, awaitingProgress: subscriptions{},
	}
}

// Publish implements feed.Sink.
func (b *broadcaster) Publish(changes []table.Change, through revision.Revision) {
	prepared := make([]engine.Change, len(changes))
	for i := range changes {
		prepared[i] = engine.NewChange(changes[i])
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.history = append(b.history, prepared...)
	b.published = through
	for i := range prepared {
		b.bytes += prepared[i].Size()
		b.announce(&prepared[i])
	}
	for sub := range b.awaitingProgress {
		sub.wake()
	}
	b.trim()
}

// announce wakes the subscriptions that want a change, or that it ends.
func (b *broadcaster) announce(change *engine.Change) {
	offer := func(candidates subscriptions) {
		for sub := range candidates {
			if sub.unread || change.Revision <= sub.position {
				continue
			}
			if wanted, err := sub.watch.Wants(change); wanted || err != nil {
				sub.moveTo(change.Revision - 1)
			}
		}
	}
	if change.EndsWatches {
		for _, candidates := range b.everyone() {
			offer(candidates)
		}
	}
	offer(b.byKey[change.Key])
	offer(b.byDirectory[""])
	for i := range len(change.Key) {
		if change.Key[i] == '/' {
			offer(b.byDirectory[change.Key[:i+1]])
		}
	}
}

func (b *broadcaster) everyone() []subscriptions {
	return slices.AppendSeq(slices.Collect(maps.Values(b.byKey)), maps.Values(b.byDirectory))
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
	for _, filed := range b.everyone() {
		for sub := range filed {
			if !sub.unread {
				sub.moveTo(max(sub.position, b.published))
			}
		}
	}
	b.history, b.bytes, b.trimAt = nil, 0, 0
	b.evicted, b.published = at, at
}

// trim evicts down to the limit, and further down to the resting size as far as every subscription has read.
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

// HurryCaches is for a client that is about to wait for the watch cache of a resource's directory to reach
// a revision. The cache itself asks for progress only every 100 ms.
func (b *broadcaster) HurryCaches(directory string, current revision.Revision) {
	behind := false
	b.eachCache(directory, func(sub *subscription) {
		if revision.Revision(sub.reported.Load()) < current {
			behind = true
			sub.awaitProgress(current, false)
		}
	})
	if behind {
		b.await(current)
	}
}

// HasCache reports whether a client has a watch cache of a resource's directory here.
func (b *broadcaster) HasCache(directory string, client net.Conn) (found bool) {
	b.eachCache(directory, func(sub *subscription) { found = found || sub.client == client })
	return found
}

func (b *broadcaster) eachCache(directory string, visit func(*subscription)) {
	b.cachesMu.RLock()
	defer b.cachesMu.RUnlock()
	for sub := range b.caches[directory] {
		visit(sub)
	}
}

// Subscribe implements etcdapi.Broadcaster.
func (b *broadcaster) Subscribe(watch engine.Watch, forCache bool, client net.Conn) etcdapi.Subscription {
	return b.subscribe(watch, forCache, "", client)
}

// subscribe takes the directory of the watch's resource, if that is known.
func (b *broadcaster) subscribe(watch engine.Watch, forCache bool, resource string, client net.Conn) *subscription {
	sub := &subscription{broadcaster: b, watch: watch, client: client, woken: make(chan struct{}, 1)}
	sub.reported.Store(int64(watch.After))
	sub.index, sub.filedAs = b.byDirectory, directoryOf(watch.Keys)
	if watch.Keys == table.Single(watch.Keys.Start) {
		sub.index, sub.filedAs = b.byKey, watch.Keys.Start
	}
	if forCache {
		sub.ticks, sub.resource = time.Tick(b.progressInterval), cmp.Or(resource, sub.filedAs)
		b.cachesMu.Lock()
		defer b.cachesMu.Unlock()
		b.caches.add(sub.resource, sub)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	sub.index.add(sub.filedAs, sub)
	sub.moveTo(watch.Since)
	return sub
}

// directoryOf returns the longest directory that contains all of keys.
func directoryOf(keys table.Range) string {
	for directory := keys.Start; keys.End != ""; directory = directory[:len(directory)-1] {
		directory = directory[:strings.LastIndexByte(directory, '/')+1]
		if directory == "" || keys.End <= table.Prefix(directory).End {
			return directory
		}
	}
	return ""
}

// subscription is one watch's place in the broadcaster. It implements etcdapi.Subscription.
type subscription struct {
	broadcaster *broadcaster
	watch       engine.Watch
	// client is the watch's connection to the endpoint, or nil in the library.
	client  net.Conn
	index   index
	filedAs string
	// woken has a value whenever take may have something to return.
	woken chan struct{}
	// ticks is nil unless the watch wants regular progress, which only a watch cache does.
	ticks <-chan time.Time
	// resource is where a watch cache is filed among the caches.
	resource string
	// reported is the revision of the last change or progress that was taken. It is written under the broadcaster's lock.
	reported atomic.Int64

	// These belong to the goroutine that calls Next. replay is nil unless the watch is behind the history.
	buffer [takeLimit]table.Change
	replay *engine.Replay

	// The broadcaster's lock guards the rest.
	//
	// position is the revision up to which every wanted change has been taken.
	// Unless unread is set, so has every one that has been published.
	position revision.Revision
	unread   bool
	// Progress is reported until it has reached goal. If it was requested, the last report comes even if it is no news.
	goal      revision.Revision
	requested bool
}

func (s *subscription) forCache() bool { return s.ticks != nil }

// Next waits for changes, or for progress.
func (s *subscription) Next(ctx context.Context) (changes []table.Change, progress revision.Revision, err error) {
	clear(s.buffer[:])
	for err == nil && len(changes) == 0 && progress == 0 {
		select {
		case <-ctx.Done():
		case <-s.woken:
		case <-s.ticks:
			s.RequestProgress(0)
		}
		if err := ctx.Err(); err != nil {
			return nil, 0, err
		}
		var evicted evictedChanges
		if changes, progress, evicted, err = s.take(); evicted != (evictedChanges{}) {
			changes, err = s.readFromSpanner(ctx, evicted)
		}
	}
	return changes, progress, err
}

// evictedChanges are those above from and up to to, which only Spanner has.
type evictedChanges struct{ from, to revision.Revision }

// take returns what the history has for the watch, or else the changes that must come before that.
func (s *subscription) take() (changes []table.Change, progress revision.Revision, evicted evictedChanges, err error) {
	b := s.broadcaster
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case s.watch.Since < b.lastReset:
		err = table.ErrBelowFloor
	case s.unread && s.position < b.evicted:
		evicted = evictedChanges{s.position, b.evicted}
	case s.unread:
		changes, err = s.takeChanges()
	}
	if err == nil && !s.unread {
		progress = s.takeProgress()
	}
	return changes, progress, evicted, err
}

func (s *subscription) takeChanges() ([]table.Change, error) {
	b, changes := s.broadcaster, s.buffer[:0]
	i := sort.Search(len(b.history), func(i int) bool { return b.history[i].Revision > s.position })
	for end := min(i+scanLimit, len(b.history)); i < end && len(changes) < takeLimit; i++ {
		change := &b.history[i]
		wanted, err := s.watch.Wants(change)
		if err != nil {
			return nil, err
		}
		s.position = change.Revision
		if wanted {
			changes = append(changes, change.Change)
			s.reported.Store(int64(change.Revision))
		}
	}
	if i < len(b.history) {
		s.wake()
	} else {
		s.unread, s.replay = false, nil
		delete(b.unread, s)
	}
	return changes, nil
}

func (s *subscription) takeProgress() revision.Revision {
	b := s.broadcaster
	// A watch may start in the future, and progress must not go below its start.
	if s.goal == 0 && !s.requested || b.published < s.watch.After {
		return 0
	}
	due := int64(b.published) > s.reported.Load()
	if b.published >= s.goal {
		due = due || s.requested
		s.goal, s.requested = 0, false
		delete(b.awaitingProgress, s)
	}
	if !due {
		return 0
	}
	s.reported.Store(int64(b.published))
	return b.published
}

func (s *subscription) readFromSpanner(ctx context.Context, evicted evictedChanges) ([]table.Change, error) {
	if s.replay == nil {
		s.replay = s.watch.NewReplay(s.forCache())
	}
	changes, through, err := s.replay.Next(ctx, evicted.from, evicted.to, s.buffer[:0])
	if err != nil {
		return nil, err
	}
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	s.moveTo(through)
	return changes, nil
}

// PutBack frees the last changes from first on, and makes Next return them again.
func (s *subscription) PutBack(first revision.Revision) {
	clear(s.buffer[slices.IndexFunc(s.buffer[:], func(change table.Change) bool { return change.Revision == first }):])
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	s.reported.Store(min(s.reported.Load(), int64(first-1)))
	s.moveTo(first - 1)
}

// RequestProgress asks for progress up to goal, or with zero for one report.
func (s *subscription) RequestProgress(goal revision.Revision) { s.awaitProgress(goal, true) }

// Close must be the last call.
func (s *subscription) Close() {
	b := s.broadcaster
	if s.forCache() {
		b.cachesMu.Lock()
		defer b.cachesMu.Unlock()
		b.caches.remove(s.resource, s)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	s.index.remove(s.filedAs, s)
	delete(b.unread, s)
	delete(b.awaitingProgress, s)
}

// moveTo makes the changes above a revision unread. It needs the lock.
func (s *subscription) moveTo(position revision.Revision) {
	s.position, s.unread = position, true
	s.broadcaster.unread[s] = struct{}{}
	s.wake()
}

func (s *subscription) awaitProgress(goal revision.Revision, requested bool) {
	s.broadcaster.mu.Lock()
	defer s.broadcaster.mu.Unlock()
	s.goal, s.requested = max(s.goal, goal), s.requested || requested
	s.broadcaster.awaitingProgress[s] = struct{}{}
	s.wake()
}

func (s *subscription) wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}
