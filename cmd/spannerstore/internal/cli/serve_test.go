package cli

import (
	"crypto/tls"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestServeRefusesBadFlagsBeforeItListens(t *testing.T) {
	o := operator{t: t, database: "projects/test/instances/test/databases/unused"}
	for flags, message := range map[string]string{
		"--listen-client-urls=http://192.0.2.1:2379":                      "--insecure-allow-anyone",
		"--listen-client-urls=127.0.0.1:2379":                             "write http://IP:PORT",
		"--listen-client-urls=http://127.0.0.1":                           "write http://IP:PORT",
		"--listen-client-urls=":                                           "is empty",
		"--listen-client-urls=https://127.0.0.1:0":                        "needs --cert-file and --key-file",
		"--listen-client-urls=https://127.0.0.1:0 --client-cert-auth":     "need --trusted-ca-file",
		"--listen-client-urls=http://127.0.0.1:0 --trusted-ca-file=ca":    "would check nobody",
		"--listen-client-urls=https://127.0.0.1:0 --tenants":              "needs client certificates",
		"--listen-client-urls=unix:///s --tenants --trusted-ca-file=ca":   "cannot tell who connects",
		"--listen-client-urls=http://127.0.0.1:0 --max-watches=0":         "at least 1",
		"--listen-client-urls=http://127.0.0.1:0 --tls-min-version=TLS10": "--tls-min-version",
		"--listen-client-urls=http://127.0.0.1:0 --memory-budget=256Mi":   "more than --watch-history-bytes",
		"--listen-client-urls=http://127.0.0.1:0 --default-quota=1Gi":     "need --tenants",
	} {
		o.fails(message, append([]string{"serve"}, strings.Fields(flags)...)...)
	}
	require.NoError(t, judge(t, "--listen-client-urls=http://192.0.2.1:2379 --insecure-allow-anyone"))
	require.NoError(t, judge(t, "--listen-client-urls=http://localhost:2379,http://[::1]:2379,unix:///run/etcd.sock"))
}

// serveTLS runs the command until the test ends, and returns its URL.
func serveTLS(t *testing.T, authority *certs.Authority, dir string, flags ...string) string {
	files, err := authority.Write(dir, "server")
	require.NoError(t, err)
	url := freeURL(t)
	runServe(t, url, authority.Config("probe"), slices.Concat([]string{"serve", "--database=" + spannertest.NewDatabase(t), "--listen-client-urls=" + url}, files.ServerFlags(), flags)...)
	return url
}

func freeURL(t *testing.T) string {
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, free.Close())
	return "https://" + free.Addr().String()
}

// runServe returns once a client with config is answered at url.
func runServe(t *testing.T, url string, config *tls.Config, args ...string) {
	cmd, ended := New(), make(chan error, 1)
	cmd.SetArgs(args)
	go func() { ended <- cmd.ExecuteContext(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, <-ended) })
	testkit.Eventually(t, "the endpoint is ready", func() bool { return askReadiness(url, config) == nil })
}

func askReadiness(url string, config *tls.Config) error {
	response, err := (&http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}).Get(url + "/readyz")
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func TestServeFollowsRotatedFiles(t *testing.T) {
	old, rotated, dir := certs.NewAuthority(), certs.NewAuthority(), t.TempDir()
	url := serveTLS(t, old, dir)
	anonymous := old.Config("client")
	anonymous.Certificates = nil
	require.Error(t, askReadiness(url, anonymous))
	require.Error(t, askReadiness(url, rotated.Config("client")))

	require.NoError(t, os.WriteFile(filepath.Join(dir, "server.key"), nil, 0o600))
	require.NoError(t, askReadiness(url, old.Config("client")), "in the middle of a rotation")

	_, err := rotated.Write(dir, "server")
	require.NoError(t, err)
	require.NoError(t, askReadiness(url, rotated.Config("client")))
	outdated := rotated.Config("client")
	outdated.Certificates = old.Config("client").Certificates
	require.Error(t, askReadiness(url, outdated))
}

func TestTenantsSnapshotAndSizeHaveOnlyItsKeys(t *testing.T) {
	authority, ctx := certs.NewAuthority(), t.Context()
	url := serveTLS(t, authority, t.TempDir(), "--tenants")
	as := func(name string) clientv3.Config {
		return clientv3.Config{Endpoints: []string{url}, TLS: authority.Config(name), Logger: zap.NewNop()}
	}
	for _, name := range []string{"ab", "a"} {
		client, err := clientv3.New(as(name))
		require.NoError(t, err)
		defer client.Close()
		_, err = client.Put(ctx, "/"+name+"/k", "of "+name)
		require.NoError(t, err)
		testkit.Eventually(t, "the size is that of the tenant's own key", func() bool {
			status, err := client.Status(ctx, url)
			return err == nil && status.DbSize == int64(len("/"+name+"/k"+"of "+name))
		})
	}
	require.Equal(t, map[string]string{"/a/k": "of a"}, savedAndRestored(t, as("a")))
}

func TestSnapshotAndSizeLeaveOutTheEndpointsOwnRows(t *testing.T) {
	authority, ctx := certs.NewAuthority(), t.Context()
	url := serveTLS(t, authority, t.TempDir())
	config := clientv3.Config{Endpoints: []string{url}, TLS: authority.Config("client"), Logger: zap.NewNop()}
	client, err := clientv3.New(config)
	require.NoError(t, err)
	defer client.Close()
	for _, key := range []string{"compact_rev_key", "plain"} {
		_, err = client.Put(ctx, key, "1")
		require.NoError(t, err)
	}
	testkit.Eventually(t, "the size is that of the one plain key", func() bool {
		status, err := client.Status(ctx, url)
		return err == nil && status.DbSize == int64(len("plain"+"1"))
	})
	require.Equal(t, map[string]string{"plain": "1"}, savedAndRestored(t, config))
}

// savedAndRestored returns what a real etcd holds once it is restored from the endpoint's snapshot.
func savedAndRestored(t *testing.T, config clientv3.Config) map[string]string {
	path := filepath.Join(t.TempDir(), "snapshot.db")
	_, err := snapshot.NewV3(zap.NewNop()).Save(t.Context(), config, path)
	require.NoError(t, err)
	restored, err := etcdtest.Start(t, etcdtest.Restored(t, path, 0)).Get(t.Context(), "", clientv3.WithPrefix())
	require.NoError(t, err)
	values := map[string]string{}
	for _, found := range restored.Kvs {
		values[string(found.Key)] = string(found.Value)
	}
	return values
}

func TestServeKeepsToItsVersionsAndSuites(t *testing.T) {
	authority := certs.NewAuthority()
	only := func(version uint16, suites ...uint16) *tls.Config {
		config := authority.Config("client")
		config.MinVersion, config.MaxVersion, config.CipherSuites = version, version, suites
		return config
	}
	url := serveTLS(t, authority, t.TempDir())
	require.NoError(t, askReadiness(url, only(tls.VersionTLS12)))
	require.NoError(t, askReadiness(url, only(tls.VersionTLS13)))

	url = serveTLS(t, authority, t.TempDir(), "--tls-min-version=TLS1.3")
	require.Error(t, askReadiness(url, only(tls.VersionTLS12)))

	url = serveTLS(t, authority, t.TempDir(), "--tls-max-version=TLS1.2", "--cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384")
	require.Error(t, askReadiness(url, only(tls.VersionTLS13)))
	require.Error(t, askReadiness(url, only(tls.VersionTLS12, tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256)))
}
