package options_test

import (
	"net/http"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestHealthChecksUseEtcdsTimeouts(t *testing.T) {
	proxy, err := faultproxy.Start(os.Getenv("SPANNER_EMULATOR_HOST"))
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	spanner, _, err := parse(onSpanner(spannertest.NewDatabase(t), "--spanner-database-overrides=/events#"+spannertest.NewDatabase(t),
		"--etcd-healthcheck-timeout=1ms", "--etcd-readycheck-timeout=5m")...)
	require.NoError(t, err)
	spanner.Config.ClientOptions = proxy.ClientOptions()
	opened, err := spanner.Open(t.Context())
	require.NoError(t, err)
	t.Cleanup(opened.Close)

	config := server.NewConfig(scheme.Codecs)
	require.ErrorContains(t, opened.ApplyTo(config), "before calling Storage.ApplyTo")
	config.RESTOptionsGetter = generic.RESTOptions{}
	require.NoError(t, opened.ApplyTo(config))
	check := func(name string) error {
		i := slices.IndexFunc(config.ReadyzChecks, func(c healthz.HealthChecker) bool { return c.Name() == name })
		require.NotEqual(t, -1, i, name)
		return config.ReadyzChecks[i].Check(&http.Request{})
	}

	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if call.Tag == "heads" {
			return faultproxy.Fault{Delay: storagebackend.DefaultReadinessTimeout}
		}
		return faultproxy.Fault{}
	})
	require.ErrorContains(t, check("spanner-override-0"), "deadline exceeded")
	require.NoError(t, check("spanner-readiness"))

	proxy.Outage()
	require.NoError(t, check("spanner-readiness"), "within half the timeout, Spanner is not asked again")
}
