package etcdapi_test

import (
	"crypto/tls"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
)

func TestEachRefusedClientIsLoggedOnceAMinute(t *testing.T) {
	simulate(t, func(c *cluster) {
		log := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true)))
		klog.SetLoggerWithOptions(log, klog.ContextualLogger(true))
		r := c.start(withTenants)
		lines := func(cause string) int {
			return strings.Count(log.GetSink().(ktesting.Underlier).GetBuffer().String(), cause)
		}
		blue, nameless, foreign := c.client("blue", r), c.client("system:a", r), c.authority.Config("blue")
		foreign.Certificates, foreign.ServerName = certs.NewAuthority().Config("blue").Certificates, "127.0.0.1"
		for minute := 1; minute <= 2; minute++ {
			for range 20 {
				require.Error(c, fails(blue.Get(c.Context(), "/registry/a")))
				require.Error(c, fails(nameless.Get(c.Context(), "/registry/a")))
				conn := tls.Client(succeeds(r.listener.Dial())(c), foreign)
				require.Error(c, fails(conn.Read(make([]byte, 1))))
				_ = conn.Close()
			}
			time.Sleep(time.Minute)
			for _, cause := range []string{`address="bufconn" tenant="blue" reason="permission"`, `cannot name a tenant`, `reason="tls" cause="tls: failed to verify`} {
				require.Equal(c, minute, lines(cause), cause)
			}
		}
	})
}

func TestAlertsUseExportedMetrics(t *testing.T) {
	text, err := os.ReadFile("../../deploy/alerts.yaml")
	require.NoError(t, err)
	_, rules, _ := strings.Cut(string(text), "name: spannerstore-endpoint")
	names := regexp.MustCompile(`spannerstore_(\w+)`).FindAllStringSubmatch(rules, -1)
	require.NotEmpty(t, names)
	simulate(t, func(c *cluster) {
		alarming := c.client("alarming", c.start(spannerstore.EtcdConfig{Tenants: true, DefaultQuotaBytes: 50 << 10}))
		c.fillUp("/alarming/", alarming)
		time.Sleep(2 * time.Second)
		for _, name := range names {
			require.Positive(c, c.metric(name[1], map[string]string{"tenant": "alarming"}), name[0])
		}
	})
}
