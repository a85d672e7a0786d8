package fakeserver

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
)

var errNetworkDown = errors.New("connection refused")

// Network joins clients to a server in memory, so that both can run in virtual time.
type Network struct {
	*Server
	listener *bufconn.Listener

	mu          sync.Mutex
	down        bool
	connections []*Connection
}

// Connection is the client's end of one connection.
type Connection struct {
	net.Conn
	silent atomic.Bool
	closed atomic.Bool
}

// StartInMemory serves until the test ends.
func StartInMemory(t testing.TB) *Network {
	listener := bufconn.Listen(1 << 20)
	return &Network{Server: Serve(t, listener), listener: listener}
}

// ClientOptions send a client to the server, while SPANNER_EMULATOR_HOST is set.
func (n *Network) ClientOptions() []option.ClientOption {
	return []option.ClientOption{option.WithGRPCDialOption(grpc.WithContextDialer(n.dial))}
}

func (n *Network) dial(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := n.listener.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.down {
		return nil, errors.Join(errNetworkDown, conn.Close())
	}
	connection := &Connection{Conn: conn}
	n.connections = append(n.connections, connection)
	return connection, nil
}

// Connections returns those that are open, oldest first.
func (n *Network) Connections() []*Connection {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.connections = slices.DeleteFunc(n.connections, func(c *Connection) bool { return c.closed.Load() })
	return slices.Clone(n.connections)
}

// SetDown closes every connection and refuses new ones, or accepts them again.
func (n *Network) SetDown(down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, c := range n.connections {
		if down {
			_ = c.Close() // Closing a pipe does not fail.
		}
	}
	n.down = down
}

// Silence leaves the connection open, and drops all that is sent either way.
func (c *Connection) Silence() { c.silent.Store(true) }

func (c *Connection) Read(buffer []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(buffer); err != nil || !c.silent.Load() {
			return n, err
		}
	}
}

func (c *Connection) Write(buffer []byte) (int, error) {
	if c.silent.Load() {
		return len(buffer), nil
	}
	return c.Conn.Write(buffer)
}

// Close implements net.Conn.
func (c *Connection) Close() error {
	c.closed.Store(true)
	return c.Conn.Close()
}
