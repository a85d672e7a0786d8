//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	prometheus "github.com/prometheus/client_golang/api"
	prometheusv1 "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/spannertest"
)

func freeAddress(t *testing.T) string {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, listener.Close())
	return listener.Addr().String()
}

func TestEveryQueryOfTheDashboardReturnsData(t *testing.T) {
	text, err := os.ReadFile(files + "dashboard.json")
	require.NoError(t, err)
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	require.NoError(t, json.Unmarshal(text, &dashboard))

	dir, authority, clients, metrics, web := t.TempDir(), certs.NewAuthority(), freeAddress(t), freeAddress(t), freeAddress(t)
	tls, err := authority.Write(dir, "server")
	require.NoError(t, err)
	start(t, built(t, "spannerstore"), append([]string{
		"serve", "--database=" + spannertest.NewDatabase(t), "--tenants", "--default-quota=1Gi",
		"--listen-client-urls=https://" + clients, "--listen-metrics-urls=http://" + metrics,
	}, tls.ServerFlags()...)...)
	config := filepath.Join(dir, "prometheus.yaml")
	scrape := fmt.Appendf(nil, "scrape_configs: [{job_name: replica, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]", metrics)
	require.NoError(t, os.WriteFile(config, scrape, 0o600))
	start(t, built(t, "stock/prometheus/bin/prometheus"), "--config.file="+config, "--storage.tsdb.path="+t.TempDir(), "--web.listen-address="+web, "--log.level=warn")

	tenant, err := clientv3.New(clientv3.Config{Endpoints: []string{"https://" + clients}, TLS: authority.Config("blue"), Logger: zap.NewNop()})
	require.NoError(t, err)
	defer tenant.Close()
	tenant.Watch(t.Context(), "/blue/", clientv3.WithPrefix())
	client, err := prometheus.NewClient(prometheus.Config{Address: "http://" + web})
	require.NoError(t, err)
	asGrafana := strings.NewReplacer("$__rate_interval", "1m", "$database", ".*", "$tenant", "blue")

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := tenant.Put(t.Context(), "/blue/configmaps/ns/a", "")
		require.NoError(c, err)
		_, err = tenant.Get(t.Context(), "/green/a")
		require.Error(c, err)
		queries := 0
		for _, panel := range dashboard.Panels {
			for _, target := range panel.Targets {
				queries++
				answer, _, err := prometheusv1.NewAPI(client).Query(t.Context(), asGrafana.Replace(target.Expr), time.Now())
				require.NoError(c, err, panel.Title)
				isNumber := func(sample *model.Sample) bool { return !math.IsNaN(float64(sample.Value)) }
				assert.True(c, slices.ContainsFunc(answer.(model.Vector), isNumber), "%s: %s", panel.Title, target.Expr)
			}
		}
		assert.Positive(c, queries)
	}, testkit.Patience, time.Second)
}
