package etcdapi

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/spannerstore/spannerstore/internal/budget"
)

// connection is a client's connection, with the tenant that it is charged to.
type connection struct {
	net.Conn
	server *Server
	tenant *tenant
	// secured is nil without TLS.
	secured *tls.Conn
	// unread has been read from Conn, and is given again.
	unread []byte
	memory budget.Claim

	closed    chan struct{}
	closeOnce sync.Once
	// written counts bytes, and writing is set while the network has yet to take some.
	written atomic.Int64
	writing atomic.Bool
	// watchFailures counts the watch streams that have failed since a watch last started.
	watchFailures atomic.Int64
}

// accept finds a new connection's tenant, and charges the connection to it.
func (s *Server) accept(raw net.Conn) (*connection, error) {
	c := &connection{Conn: raw, server: s, closed: make(chan struct{})}
	if c.secured, _ = raw.(*tls.Conn); c.secured != nil {
		if err := c.handshake(); err != nil {
			return nil, err
		}
	}
	c.tenant = s.enter(s.tenantNameOf(c))
	c.memory = c.tenant.memory.standing.NewClaim()
	if !c.memory.TryResize(connectionBytes) {
		s.refusals.note(c, reasonMemory, errNoMemory)
		c.forget()
		return nil, errNoMemory
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.connections[c] = struct{}{}
	return c, nil
}

// handshake gives up the place that the listener found for the connection. gRPC has set its deadline.
func (c *connection) handshake() error {
	s := c.server
	err := c.secured.HandshakeContext(context.Background())
	hadPlace := s.pools.handshakes.Release(c.secured)
	switch {
	case s.draining.Err() != nil:
	case !hadPlace:
		err = errSlowHandshake
		s.refusals.note(c, reasonLimit, err)
	case errors.Is(err, io.EOF): // A load balancer's probe only connects.
	case err != nil:
		s.refusals.note(c, reasonTLS, err)
	}
	return err
}

// commonName returns the name in the client's verified certificate, or "".
func (c *connection) commonName() string {
	if c.secured == nil {
		return ""
	}
	if chains := c.secured.ConnectionState().VerifiedChains; len(chains) > 0 {
		return chains[0][0].Subject.CommonName
	}
	return ""
}

// AuthType makes a connection gRPC's AuthInfo, through which each call finds it.
func (*connection) AuthType() string { return "spannerstore" }

func (c *connection) Read(buffer []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(buffer)
	}
	n := copy(buffer, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *connection) Write(data []byte) (int, error) {
	c.writing.Store(true)
	n, err := c.Conn.Write(data)
	c.writing.Store(false)
	c.written.Add(int64(n))
	if err != nil {
		// When its very first write fails, gRPC closes only the connection beneath.
		c.forget()
	}
	return n, err
}

func (c *connection) Close() error {
	c.forget()
	return c.Conn.Close()
}

func (c *connection) forget() {
	c.closeOnce.Do(func() {
		close(c.closed)
		c.memory.Release()
		c.server.leave(c.tenant)
		c.server.mu.Lock()
		defer c.server.mu.Unlock()
		delete(c.server.connections, c)
	})
}

// drop ends a connection at once. TLS's closing message would wait for a client that does not read.
func (c *connection) drop(reason reason, cause error) {
	c.server.refusals.note(c, reason, cause)
	if c.secured != nil {
		_ = c.secured.NetConn().Close()
	}
	_ = c.Close()
}

// Disconnect ends each TLS connection for which check returns an error.
func (s *Server) Disconnect(check func(tls.ConnectionState) error) {
	s.mu.Lock()
	open := slices.Collect(maps.Keys(s.connections))
	s.mu.Unlock()
	for _, c := range open {
		if c.secured == nil {
			continue
		}
		if err := check(c.secured.ConnectionState()); err != nil {
			c.drop(reasonTLS, err)
		}
	}
}
