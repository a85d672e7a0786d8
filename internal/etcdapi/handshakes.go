package etcdapi

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"
)

const (
	handshakeTimeout = 10 * time.Second
	// handshakePatience is how long a handshake may take while other connections wait to begin theirs.
	handshakePatience = 2 * time.Second
)

var errSlowHandshake = errors.New("it had not finished its TLS handshake, and other connections were waiting")

// handshakeListener accepts no more connections than there is room for handshakes.
type handshakeListener struct {
	net.Listener
	server *Server
}

func (l handshakeListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if secured, ok := conn.(*tls.Conn); ok {
		l.server.pools.handshakes.Admit(l.server.draining, secured)
	}
	return conn, err
}

// handshake gives up the place that the listener found for the connection. gRPC has set its deadline.
func (c *connection) handshake(secured *tls.Conn) error {
	s := c.server
	err := secured.HandshakeContext(context.Background())
	hadPlace := s.pools.handshakes.Release(secured)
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
