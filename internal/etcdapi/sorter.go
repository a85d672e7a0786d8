package etcdapi

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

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
	defer context.AfterFunc(s.server.draining, func() { _ = raw.Close() })()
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
	select {
	case s.http1 <- conn:
		return nil, nil, credentials.ErrConnDispatched
	case <-s.closed:
		return nil, nil, errors.Join(net.ErrClosed, conn.Close())
	}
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
