package etcdapi

import (
	"strings"
	"sync"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// cacheWatches are a tenant's watches that want progress, which in Kubernetes are
// those of the watch caches. Its zero value is empty.
type cacheWatches struct {
	mu sync.Mutex
	// byResource has each under its key without the last slash.
	byResource map[string]map[*watch]struct{}
}

func resourceOf(key string) string { return strings.TrimSuffix(key, "/") }

func (c *cacheWatches) add(w *watch) {
	if !w.request.ProgressNotify {
		return
	}
	resource := resourceOf(string(w.request.Key))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byResource == nil {
		c.byResource = map[string]map[*watch]struct{}{}
	}
	if c.byResource[resource] == nil {
		c.byResource[resource] = map[*watch]struct{}{}
	}
	c.byResource[resource][w] = struct{}{}
}

func (c *cacheWatches) remove(w *watch) {
	resource := resourceOf(string(w.request.Key))
	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.byResource[resource], w); len(c.byResource[resource]) == 0 {
		delete(c.byResource, resource)
	}
}

// hurryCaches follows a read of key. An apiserver reads a resource's own key to
// learn the current revision, and then waits for the resource's cache to get
// there. The cache asks for progress only every 100 ms.
func (s *Server) hurryCaches(t *tenant, key string, current revision.Revision) {
	behind := false
	t.caches.mu.Lock()
	for w := range t.caches.byResource[resourceOf(key)] {
		if w.reported.Load() < int64(current) {
			behind = true
			w.askProgress(current)
		}
	}
	t.caches.mu.Unlock()
	if behind {
		s.backend.Await(current)
	}
}
