package spannerdb

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// callLinks carry reads and commits, in turn.
	callLinks = 4
	// A connection carries 100 calls at once, and more wait in the client. So
	// change-stream queries have links of their own, each with room left for a probe.
	queriesALink = 90

	watchInterval = 500 * time.Millisecond
	// retireAfter lets the calls on a replaced link finish, in case it was only slow.
	retireAfter = 10 * time.Second
)

var errPoolClosed = errors.New("the Spanner client is closed")

// slot holds a link, and then its replacements.
type slot struct {
	atomic.Pointer[link]
	// queries is guarded by the pool's lock.
	queries int
}

// pool is a database's links. It replaces one that has stopped working, but only
// with one that works: when Spanner itself is down, it keeps what it has.
type pool struct {
	dial   func() (*link, error)
	logger klog.Logger
	calls  []*slot
	turn   atomic.Uint32

	running  context.Context
	stop     context.CancelFunc
	watchers sync.WaitGroup

	mu      sync.Mutex
	streams []*slot
}

func newPool(logger klog.Logger, dial func() (*link, error)) (*pool, error) {
	p := &pool{dial: dial, logger: logger}
	p.running, p.stop = context.WithCancel(context.Background())
	for range callLinks {
		added, err := p.addSlot()
		if err != nil {
			p.close()
			return nil, err
		}
		p.calls = append(p.calls, added)
	}
	return p, nil
}

func (p *pool) close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.watchers.Wait()
}

// forCall returns the next link that is not suspect, if there is one.
func (p *pool) forCall() (next *link) {
	for range p.calls {
		next = p.calls[p.turn.Add(1)%callLinks].Load()
		if !next.suspect() {
			break
		}
	}
	return next
}

// forQuery returns a link with room for one more change-stream query, until release.
func (p *pool) forQuery() (_ *link, release func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running.Err() != nil {
		return nil, nil, errPoolClosed
	}
	i := slices.IndexFunc(p.streams, func(s *slot) bool { return s.queries < queriesALink })
	if i < 0 {
		added, err := p.addSlot()
		if err != nil {
			return nil, nil, err
		}
		i = len(p.streams)
		p.streams = append(p.streams, added)
	}
	taken := p.streams[i]
	taken.queries++
	return taken.Load(), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		taken.queries--
	}, nil
}

func (p *pool) addSlot() (*slot, error) {
	first, err := p.dial()
	if err != nil {
		return nil, err
	}
	added := &slot{}
	added.Store(first)
	p.watchers.Go(func() {
		for pause.For(p.running, watchInterval) {
			if added.Load().suspect() {
				p.mend(added)
			}
		}
		added.Load().spanner.Close()
	})
	return added, nil
}

func (p *pool) mend(s *slot) {
	old := s.Load()
	fault := old.probe(p.running)
	if fault == nil {
		old.doubted.Store(false)
		return
	}
	if p.running.Err() != nil {
		return
	}
	fresh, err := p.dial()
	if err != nil {
		return
	}
	if fresh.probe(p.running) != nil {
		fresh.spanner.Close()
		pause.For(p.running, 2*watchInterval)
		return
	}
	s.Store(fresh)
	p.logger.Info("Replaced a connection to Spanner that had stopped working", "reason", fault)
	p.watchers.Go(func() {
		pause.For(p.running, retireAfter)
		old.spanner.Close()
	})
}
