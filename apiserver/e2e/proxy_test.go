package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
)

// throughProxy makes s, once started, reach the emulator through a new proxy.
func (s *server) throughProxy(t *testing.T) *faultproxy.Proxy {
	t.Helper()
	proxy, err := faultproxy.Start(s.EmulatorHost)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	s.EmulatorHost = proxy.Host
	return proxy
}

// refuse is an outage of only the calls that match.
func refuse(proxy *faultproxy.Proxy, matches func(faultproxy.Call) bool) {
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if matches(call) {
			return faultproxy.Fault{Refuse: status.Error(codes.Unavailable, "refused by the test")}
		}
		return faultproxy.Fault{}
	})
}
