package etcdsource

import (
	"context"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// mostWaitingBytes bounds the changes that have not been taken.
const mostWaitingBytes = 256 << 20

// Changes is a watch that goes on reading while its user is busy. etcd would
// end a watch that is not read at its next compaction.
type Changes struct {
	stop    context.CancelFunc
	running sync.WaitGroup
	// taken holds one signal.
	taken chan struct{}

	mu sync.Mutex
	// news ends when there is something to take.
	news     context.Context
	haveNews context.CancelFunc
	events   []*mvccpb.Event
	bytes    int
	upTo     int64
	err      error
}

// Changes starts to gather the changes under prefix after a revision, until ctx ends or Close.
func (r *Reader) Changes(ctx context.Context, prefix string, after int64) *Changes {
	ctx, stop := context.WithCancel(ctx)
	c := &Changes{stop: stop, taken: make(chan struct{}, 1), upTo: after}
	c.news, c.haveNews = context.WithCancel(context.Background())
	c.running.Go(func() {
		err := r.Watch(ctx, prefix, after, func(events []*mvccpb.Event, upTo int64) (bool, error) {
			return false, c.add(ctx, events, upTo)
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		c.err = err
		c.haveNews()
	})
	return c
}

func (c *Changes) add(ctx context.Context, events []*mvccpb.Event, upTo int64) error {
	c.mu.Lock()
	for _, event := range events {
		c.bytes += len(event.Kv.Key) + len(event.Kv.Value)
	}
	c.events, c.upTo = append(c.events, events...), upTo
	c.haveNews()
	for c.bytes > mostWaitingBytes && ctx.Err() == nil {
		c.mu.Unlock()
		select {
		case <-c.taken:
		case <-ctx.Done():
		}
		c.mu.Lock()
	}
	c.mu.Unlock()
	return ctx.Err()
}

// Wait returns once the source has sent changes or reported progress since the last Take, or the watch has ended.
func (c *Changes) Wait(ctx context.Context) error {
	c.mu.Lock()
	news := c.news
	c.mu.Unlock()
	select {
	case <-news.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Take returns the changes so far, and the revision up to which they are complete. It does not wait.
func (c *Changes) Take() (events []*mvccpb.Event, upTo int64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	events, c.events, c.bytes = c.events, nil, 0
	if c.news.Err() != nil && c.err == nil {
		c.news, c.haveNews = context.WithCancel(context.Background())
	}
	select {
	case c.taken <- struct{}{}:
	default:
	}
	return events, c.upTo, c.err
}

// Close ends the watch.
func (c *Changes) Close() {
	c.stop()
	c.running.Wait()
}
