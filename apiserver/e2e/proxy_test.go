package e2e

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// proxy forwards TCP connections to the emulator, unless it is down.
type proxy struct {
	mu    sync.Mutex
	down  bool
	conns []net.Conn
}

// throughProxy makes s, once started, reach the emulator through a new proxy.
func (s *server) throughProxy(t *testing.T) *proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p, emulator := &proxy{}, s.EmulatorHost
	s.EmulatorHost = listener.Addr().String()
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.forward(client, emulator)
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		p.SetDown(true)
	})
	return p
}

func (p *proxy) forward(client net.Conn, address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.down {
		_ = client.Close()
		return
	}
	upstream, err := net.Dial("tcp", address)
	if err != nil {
		_ = client.Close()
		return
	}
	p.conns = append(p.conns, client, upstream)
	for from, to := range map[net.Conn]net.Conn{client: upstream, upstream: client} {
		go func() {
			_, _ = io.Copy(to, from)
			_ = to.Close()
		}()
	}
}

// SetDown starts or ends an outage.
func (p *proxy) SetDown(down bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = down
	for _, conn := range p.conns {
		_ = conn.Close()
	}
	p.conns = nil
}
