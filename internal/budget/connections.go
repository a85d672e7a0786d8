package budget

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"sync"
	"time"
)

// Connections bounds the connections that can be charged to nobody, since their
// clients are not known. It is safe for concurrent use.
type Connections struct {
	most     int
	patience time.Duration
	released chan struct{}

	mu sync.Mutex
	// admitted has the oldest first.
	admitted []admission
}

type admission struct {
	conn net.Conn
	at   time.Time
}

// NewConnections returns room for so many. When it is full, a connection that is older than
// patience is closed for a new one. So silent clients cannot take every place.
func NewConnections(most int, patience time.Duration) *Connections {
	return &Connections{most: most, patience: patience, released: make(chan struct{}, most)}
}

// Admit returns once conn has a place, or ctx has ended. Call it before accepting the
// next connection, so that a burst waits in the kernel's queue.
func (c *Connections) Admit(ctx context.Context, conn net.Conn) {
	for wait := c.tryAdmit(conn); wait > 0; wait = c.tryAdmit(conn) {
		select {
		case <-c.released:
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// tryAdmit returns zero, or how long it is until there is sure to be a place.
func (c *Connections) tryAdmit(conn net.Conn) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.admitted) == c.most {
		oldest := c.admitted[0]
		if wait := c.patience - time.Since(oldest.at); wait > 0 {
			return wait
		}
		closeAtOnce(oldest.conn)
		c.admitted = slices.Delete(c.admitted, 0, 1)
	}
	c.admitted = append(c.admitted, admission{conn, time.Now()})
	return 0
}

// Release gives up the place of conn, and reports whether it still had one.
func (c *Connections) Release(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.admitted, func(a admission) bool { return a.conn == conn })
	if i < 0 {
		return false
	}
	c.admitted = slices.Delete(c.admitted, i, i+1)
	select {
	case c.released <- struct{}{}:
	default:
	}
	return true
}

// closeAtOnce leaves out TLS's goodbye, which would wait for a client that does not read.
func closeAtOnce(conn net.Conn) {
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	_ = conn.Close()
}
