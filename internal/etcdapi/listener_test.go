package etcdapi_test

import (
	"crypto/tls"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/etcdapi"
)

var withLeastBudget = spannerstore.EtcdConfig{Tenants: true, MemoryBytes: etcdapi.LeastMemoryBytes}

// connectSilently opens connections that send nothing, and counts those that the replica keeps open.
func (c *cluster) connectSilently(r *replica, count int) *atomic.Int64 {
	open := &atomic.Int64{}
	var reading sync.WaitGroup
	for range count {
		conn := succeeds(r.listener.Dial())(c)
		open.Add(1)
		reading.Go(func() {
			_, _ = io.Copy(io.Discard, conn)
			open.Add(-1)
		})
	}
	c.Cleanup(func() {
		r.Close()
		reading.Wait()
	})
	synctest.Wait()
	return open
}

func TestConnectionsWithoutACertificateAreBoundedInNumberAndTime(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withLeastBudget)
		limited := map[string]string{"tenant": "", "reason": "limit"}
		before := c.metric("endpoint_refusals_total", limited)
		silent := c.connectSilently(r, 1000)
		require.LessOrEqual(c, silent.Load(), int64(200))
		require.EqualValues(c, 1000-silent.Load(), c.metric("endpoint_refusals_total", limited)-before)

		// They keep out no client, even one with their address.
		started := time.Now()
		c.put(c.client("blue", r), "/blue/a", "")
		require.Less(c, time.Since(started), 3*time.Second)

		time.Sleep(11 * time.Second)
		require.Zero(c, silent.Load())
	})
}

func TestBurstOfClientsLargerThanTheBoundAllGetIn(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(withLeastBudget)
		config := c.authority.Config("blue")
		config.ServerName = "127.0.0.1"
		var connecting sync.WaitGroup
		for range 100 {
			connecting.Go(func() {
				raw, err := r.listener.Dial()
				if !assert.NoError(c, err) {
					return
				}
				conn := tls.Client(raw, config)
				defer conn.Close()
				// The client is far away.
				time.Sleep(300 * ms)
				_, err = io.WriteString(conn, "GET /livez HTTP/1.0\r\n\r\n")
				assert.NoError(c, err)
				answer, _ := io.ReadAll(conn)
				assert.Contains(c, string(answer), "200 OK")
			})
		}
		connecting.Wait()
	})
}

func TestRequestThatIsNeverFinishedIsBoundedInTime(t *testing.T) {
	simulate(t, func(c *cluster) {
		r := c.start(spannerstore.EtcdConfig{})
		var conns []net.Conn
		for range 2000 {
			conn := succeeds(r.listener.Dial())(c)
			succeeds(io.WriteString(conn, "GET /livez"))(c)
			conns = append(conns, conn)
		}
		time.Sleep(11 * time.Second)
		for _, conn := range conns {
			require.NoError(c, conn.SetReadDeadline(time.Now().Add(ms)))
			succeeds(io.ReadAll(conn))(c)
		}
	})
}
