package etcdapi

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// http2Start begins HTTP/2's preface, and no request of HTTP/1.
const http2Start = "PRI"

// sorter lets gRPC and HTTP/1 share a port. To the gRPC server it is the
// handshake, and to the HTTP server a listener of the connections that are not gRPC's.
// Serving gRPC through net/http instead would be slower, and could not drain.
type sorter struct {
	credentials.TransportCredentials
	server *Server
	http1  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newSorter(server *Server) *sorter {
	return &sorter{TransportCredentials: insecure.NewCredentials(), server: server, http1: make(chan net.Conn), closed: make(chan struct{})}
}

func (s *sorter) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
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
func (s *sorter) handToHTTP(conn *connection) error {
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

func (s *sorter) Accept() (net.Conn, error) {
	select {
	case conn := <-s.http1:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s *sorter) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}

func (s *sorter) Addr() net.Addr { return &net.TCPAddr{} }
