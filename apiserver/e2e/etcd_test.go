package e2e

import (
	"net"
	"net/url"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

// etcd is a real one-member etcd inside the test process.
type etcd struct {
	url    string
	client *clientv3.Client
	// stop ends it before the test does.
	stop func()
}

// startEtcd serves dataDir, which may be empty or contain a restored snapshot. With
// tls it uses that certificate, and requires clients to present it too.
func startEtcd(t *testing.T, dataDir string, tls *transport.TLSInfo) *etcd {
	t.Helper()
	config := embed.NewConfig()
	config.Dir = dataDir
	config.UnsafeNoFsync = true
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	clientURL, peerURL := freeURL(t), freeURL(t)
	clientConfig := clientv3.Config{Logger: zap.NewNop()}
	if tls != nil {
		clientURL.Scheme = "https"
		config.ClientTLSInfo = *tls
		config.ClientTLSInfo.ClientCertAuth = true
		var err error
		clientConfig.TLS, err = tls.ClientConfig()
		require.NoError(t, err)
	}
	config.ListenClientUrls, config.AdvertiseClientUrls = []url.URL{clientURL}, []url.URL{clientURL}
	config.ListenPeerUrls, config.AdvertisePeerUrls = []url.URL{peerURL}, []url.URL{peerURL}
	config.InitialCluster = config.InitialClusterFromName(config.Name)

	member, err := embed.StartEtcd(config)
	require.NoError(t, err)
	e := &etcd{url: clientURL.String(), stop: sync.OnceFunc(member.Close)}
	t.Cleanup(e.stop)
	select {
	case <-member.Server.ReadyNotify():
	case <-time.After(patience):
		t.Fatal("etcd did not become ready")
	}

	clientConfig.Endpoints = []string{e.url}
	e.client, err = clientv3.New(clientConfig)
	require.NoError(t, err)
	t.Cleanup(func() { _ = e.client.Close() })
	return e
}

// flags puts a stock apiserver on e.
func (e *etcd) flags(more ...string) []string {
	return append([]string{"--etcd-servers=" + e.url}, more...)
}

// keys lists the keys that start with prefix.
func (e *etcd) keys(t *testing.T, prefix string) []string {
	t.Helper()
	response, err := e.client.Get(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	require.NoError(t, err)
	var keys []string
	for _, kv := range response.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys
}

func freeURL(t *testing.T) url.URL {
	t.Helper()
	port, err := local.FreePort(t.Context())
	require.NoError(t, err)
	return url.URL{Scheme: "http", Host: net.JoinHostPort("127.0.0.1", strconv.Itoa(port))}
}
