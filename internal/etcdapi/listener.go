package etcdapi

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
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

// http2Start begins HTTP/2's preface, and no request of HTTP/1.
const http2Start = "PRI"

// portSharer lets gRPC and HTTP/1 share a port. To the gRPC server it is the
// handshake, and to the HTTP server a listener of the connections that are not gRPC's.
// Serving gRPC through net/http instead would be slower, and could not drain.
type portSharer struct {
	credentials.TransportCredentials
	server *Server
	http1  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPortSharer(server *Server) *portSharer {
	return &portSharer{TransportCredentials: insecure.NewCredentials(), server: server, http1: make(chan net.Conn), closed: make(chan struct{})}
}

func (s *portSharer) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	// gRPC cannot stop while a silent connection is here.
	keepOnDrain := context.AfterFunc(s.server.draining, func() { _ = raw.Close() })
	defer keepOnDrain()
	conn, err := s.server.accept(raw)
	if err != nil {
		return nil, nil, err
	}
	start := make([]byte, len(http2Start))
	if _, err := io.ReadFull(conn, start); err != nil {
		return nil, nil, errors.Join(err, conn.Close())
	}
	conn.unread = start
	if string(start) == http2Start {
		return conn, conn, nil
	}
	keepOnDrain()
	return nil, nil, s.handToHTTP(conn)
}

// handToHTTP waits for the connection's end. As soon as the handshake returns, gRPC
// clears the connection's deadlines, which by then would be the HTTP server's.
func (s *portSharer) handToHTTP(conn *connection) error {
	if err := conn.SetDeadline(time.Time{}); err != nil {
		return errors.Join(err, conn.Close())
	}
	select {
	case s.http1 <- conn:
	case <-s.closed:
		return errors.Join(net.ErrClosed, conn.Close())
	}
	select {
	case <-conn.closed:
	case <-s.server.draining.Done():
	}
	return credentials.ErrConnDispatched
}

func (s *portSharer) Accept() (net.Conn, error) {
	select {
	case conn := <-s.http1:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s *portSharer) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}

func (s *portSharer) Addr() net.Addr { return &net.TCPAddr{} }
