package cli

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/replica"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
)

// judge returns what serve says of its flags and variables before it listens.
func judge(t *testing.T, arguments string) error {
	config := &replica.Config{}
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	addServeFlags(flags, config)
	require.NoError(t, flags.Parse(strings.Fields(arguments)))
	require.NoError(t, takeEtcdVariables(flags))
	return config.Validate()
}

func TestListenerBeyondLoopbackNeedsClientsCertificates(t *testing.T) {
	const identity = " --cert-file=a --key-file=b"
	for _, host := range []string{"0.0.0.0", "192.0.2.1", "[::]", "[2001:db8::1]", "[::ffff:0.0.0.0]", "[::ffff:192.0.2.1]"} {
		secure, plain := "https://"+host+":2379", "http://"+host+":2379"
		for _, open := range []string{
			secure + identity,
			strings.ToUpper(secure) + "/" + identity,
			secure + identity + " --trusted-ca-file=",
			"https://127.0.0.1:2379," + secure + identity,
			plain,
			secure + "," + plain + identity + " --trusted-ca-file=ca",
		} {
			require.ErrorContains(t, judge(t, "--listen-client-urls="+open), "--insecure-allow-anyone", open)
			require.ErrorContains(t, judge(t, "--insecure-metrics --listen-client-urls="+open), "--insecure-allow-anyone", open)
			require.NoError(t, judge(t, "--insecure-allow-anyone --listen-client-urls="+open), open)
		}
		require.NoError(t, judge(t, "--trusted-ca-file=ca --listen-client-urls="+secure+identity))
	}
	// Nobody can tell from these where they lead.
	for _, host := range []string{"", "0", "127.1", "example.com", "localhost.example.com", "127.0.0.1@example.com", "[fe80::1%25lo]"} {
		require.ErrorContains(t, judge(t, "--listen-client-urls=https://"+host+":2379"+identity), "write http://IP:PORT", host)
	}
	for _, local := range []string{"http://localhost:2379", "http://[::1]:2379", "https://127.0.0.2:2379", "unix:///run/etcd.sock", "unixs:///run/etcd.sock"} {
		require.NoError(t, judge(t, "--listen-client-urls="+local+identity))
	}
}

func TestEtcdsVariablesOpenNoListenerToStrangers(t *testing.T) {
	for variable, value := range map[string]string{
		"ETCD_LISTEN_CLIENT_URLS": "https://0.0.0.0:2379", "ETCD_CERT_FILE": "a", "ETCD_KEY_FILE": "b",
		"ETCD_TRUSTED_CA_FILE": " ", "ETCD_CLIENT_CERT_AUTH": "false", "ETCD_INSECURE_ALLOW_ANYONE": "true",
	} {
		t.Setenv(variable, value)
	}
	require.ErrorContains(t, judge(t, ""), "--insecure-allow-anyone")
}

func statusOf(t *testing.T, url string, config *tls.Config) int {
	response, err := (&http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}).Get(url)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return response.StatusCode
}

func TestTenantsCertificateReadsNoMetrics(t *testing.T) {
	authority, metrics := certs.NewAuthority(), freeURL(t)
	serveTLS(t, authority, t.TempDir(), "--tenants", "--admin-name=root", "--listen-metrics-urls="+metrics)
	require.Equal(t, http.StatusForbidden, statusOf(t, metrics+"/metrics", authority.Config("blue")))
	require.Equal(t, http.StatusOK, statusOf(t, metrics+"/readyz", authority.Config("blue")))
	require.Equal(t, http.StatusOK, statusOf(t, metrics+"/metrics", authority.Config("root")))
}

func TestConnectionsToTheMetricsAreBounded(t *testing.T) {
	const opened, kept = 100, 32
	address := strings.TrimPrefix(freeURL(t), "https://")
	serveTLS(t, certs.NewAuthority(), t.TempDir(), "--listen-metrics-urls=http://"+address)
	var closed atomic.Int64
	var reading sync.WaitGroup
	defer reading.Wait()
	for range opened {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
		require.NoError(t, err)
		defer conn.Close()
		reading.Go(func() {
			_, _ = io.Copy(io.Discard, conn)
			closed.Add(1)
		})
		_, err = io.WriteString(conn, "GET /livez HTTP/1.1\r\nHost: a\r\n\r\n")
		require.NoError(t, err)
	}
	testkit.Eventually(t, "the oldest are closed", func() bool { return closed.Load() >= opened-kept })
	assert.EqualValues(t, opened-kept, closed.Load())
	require.Equal(t, http.StatusOK, statusOf(t, "http://"+address+"/livez", nil), "a probe still gets in")
}
