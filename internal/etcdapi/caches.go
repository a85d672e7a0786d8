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

// resourcesAbove returns the two that an object's key can belong to: it ends in its name, or in its namespace and its name.
func resourcesAbove(key string) (above [2]string) {
	for i := range above {
		key = key[:max(strings.LastIndexByte(key, '/'), 0)]
		above[i] = key
	}
	return above
}

// coverOn reports whether a connection carries a watch of key's resource.
func (c *cacheWatches) coverOn(conn *connection, key string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, resource := range resourcesAbove(key) {
		for w := range c.byResource[resource] {
			if w.stream.connection == conn {
				return true
			}
		}
	}
	return false
}

func (c *cacheWatches) add(w *watch) {
	if !w.request.ProgressNotify {
		return
	}
	resource := resourceOf(w.granted.Keys().Start)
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
	resource := resourceOf(w.granted.Keys().Start)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byResource[resource], w)
	if len(c.byResource[resource]) == 0 {
		delete(c.byResource, resource)
	}
}

// hurryCachesAbove follows a conflict on key. From Kubernetes 1.38, an apiserver then
// waits for the resource's cache to reach the answer's revision, and tries again from there.
func (s *Server) hurryCachesAbove(t *tenant, key string, current revision.Revision) {
	for _, resource := range resourcesAbove(key) {
		s.hurryCaches(t, resource, current)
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
		s.engine.Await(current)
	}
}
