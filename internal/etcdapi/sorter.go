package etcdapi

import (
	"bytes"
	"context"
	"crypto/tls"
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
	draining context.Context
	http1    chan net.Conn
	closed   chan struct{}
	once     sync.Once
}

func newSorter(draining context.Context) *sorter {
	return &sorter{TransportCredentials: insecure.NewCredentials(), draining: draining, http1: make(chan net.Conn), closed: make(chan struct{})}
}

func (s *sorter) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	// gRPC cannot stop while a silent connection is here.
	defer context.AfterFunc(s.draining, func() { _ = conn.Close() })()
	start := make([]byte, len(http2Start))
	if _, err := io.ReadFull(conn, start); err != nil {
		return nil, nil, err
	}
	whole := &rewound{Conn: conn, start: start}
	if !bytes.Equal(start, []byte(http2Start)) {
		select {
		case s.http1 <- whole:
			return nil, nil, credentials.ErrConnDispatched
		case <-s.closed:
			return nil, nil, errors.New("the server is closed")
		}
	}
	if secured, ok := conn.(*tls.Conn); ok {
		return whole, credentials.TLSInfo{State: secured.ConnectionState()}, nil
	}
	return s.TransportCredentials.ServerHandshake(whole)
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

// rewound gives the bytes that have been read from a connection again.
type rewound struct {
	net.Conn
	start []byte
}

func (r *rewound) Read(buffer []byte) (int, error) {
	if len(r.start) == 0 {
		return r.Conn.Read(buffer)
	}
	n := copy(buffer, r.start)
	r.start = r.start[n:]
	return n, nil
}
