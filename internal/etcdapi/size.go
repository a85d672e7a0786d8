package etcdapi

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// Measuring reads every row, and an apiserver asks at each scrape of its metrics.
	sizeLasts = 10 * time.Minute
	// sizeWait is short because an apiserver that is starting waits for Status.
	sizeWait = 500 * time.Millisecond
)

// sizeCache is the bytes of a tenant's keys and values. Its zero value has not measured them yet.
type sizeCache struct {
	bytes atomic.Int64

	mu       sync.Mutex
	started  time.Time
	measured chan struct{}
}

// sizeOf returns the last size measured, after a short wait for a new one if that is due.
func (s *Server) sizeOf(ctx context.Context, t *tenant) int64 {
	if s.backend.Size == nil {
		return 0
	}
	c := &t.size
	c.mu.Lock()
	if c.measured == nil || time.Since(c.started) > sizeLasts {
		measured := make(chan struct{})
		c.started, c.measured = time.Now(), measured
		s.goroutines.Go(func() {
			defer close(measured)
			s.measure(t)
		})
	}
	measured := c.measured
	c.mu.Unlock()
	select {
	case <-measured:
	case <-ctx.Done():
	case <-time.After(sizeWait):
	}
	return c.bytes.Load()
}

func (s *Server) measure(t *tenant) {
	ctx, cancel := context.WithTimeout(table.AtLowPriority(s.draining), sizeLasts)
	defer cancel()
	if bytes, err := s.backend.Size(ctx, table.Prefix(t.prefix)); err == nil {
		t.size.bytes.Store(bytes)
	} else if s.draining.Err() == nil {
		klog.ErrorS(err, "The size of the stored keys could not be measured", "tenant", t.name)
	}
}
