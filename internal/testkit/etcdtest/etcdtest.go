// Package etcdtest runs a real etcd inside a test, and takes and restores its
// snapshots with the code behind etcdctl and etcdutl.
package etcdtest

import (
	"net/url"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// peerURL lets the system choose a port. A cluster of one never dials it.
var peerURL = url.URL{Scheme: "http", Host: "127.0.0.1:0"}

// Server is a cluster of one member, on loopback.
type Server struct {
	*clientv3.Client
	// URL is where clients connect.
	URL string
	// DBPath is the member/snap/db of its data directory.
	DBPath string
	// Stop ends the server before the test does.
	Stop func()

	clientConfig clientv3.Config
}

// Start runs an etcd until the test ends. It is empty unless an option says otherwise.
func Start(t testing.TB, options ...func(*embed.Config)) *Server {
	t.Helper()
	config := embed.NewConfig()
	config.Dir = filepath.Join(t.TempDir(), "etcd")
	config.UnsafeNoFsync = true
	config.ElectionMs, config.TickMs = 500, 50
	config.EnableGRPCGateway = false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	config.ListenPeerUrls, config.AdvertisePeerUrls = []url.URL{peerURL}, []url.URL{peerURL}
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	for _, option := range options {
		option(config)
	}
	clientURL := url.URL{Scheme: "http", Host: "127.0.0.1:0"}
	clientConfig := clientv3.Config{Logger: zap.NewNop()}
	if !config.ClientTLSInfo.Empty() {
		var err error
		clientURL.Scheme = "https"
		clientConfig.TLS, err = config.ClientTLSInfo.ClientConfig()
		require.NoError(t, err)
	}
	config.ListenClientUrls, config.AdvertiseClientUrls = []url.URL{clientURL}, []url.URL{clientURL}

	etcd, err := embed.StartEtcd(config)
	require.NoError(t, err)
	clientURL.Host = etcd.Clients[0].Addr().String()
	clientConfig.Endpoints = []string{clientURL.String()}
	client, err := clientv3.New(clientConfig)
	require.NoError(t, err)
	stop := sync.OnceFunc(func() {
		_ = client.Close() // Reports only its own cancellation.
		etcd.Close()
	})
	t.Cleanup(stop)
	select {
	case <-etcd.Server.ReadyNotify():
	case <-time.After(2 * time.Minute):
		t.Fatal("etcd did not become ready")
	}
	return &Server{
		Client:       client,
		URL:          clientURL.String(),
		DBPath:       filepath.Join(config.Dir, "member", "snap", "db"),
		Stop:         stop,
		clientConfig: clientConfig,
	}
}

// Restored is the option that starts from a snapshot, restored as etcdutl
// snapshot restore does. A bump above zero is its --bump-revision.
func Restored(t testing.TB, path string, bump uint64) func(*embed.Config) {
	return func(config *embed.Config) {
		require.NoError(t, snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath:        path,
			Name:                config.Name,
			OutputDataDir:       config.Dir,
			PeerURLs:            []string{peerURL.String()},
			InitialCluster:      config.InitialCluster,
			InitialClusterToken: config.InitialClusterToken,
			RevisionBump:        bump,
			MarkCompacted:       bump > 0,
		}))
	}
}

// Save takes a snapshot as etcdctl snapshot save does, and returns its path.
func (s *Server) Save(t testing.TB) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "snapshot.db")
	_, err := snapshot.NewV3(zap.NewNop()).Save(t.Context(), s.clientConfig, path)
	require.NoError(t, err)
	return path
}

// Set writes one key and returns the revision.
func (s *Server) Set(t testing.TB, key, value string, options ...clientv3.OpOption) int64 {
	t.Helper()
	response, err := s.Put(t.Context(), key, value, options...)
	require.NoError(t, err)
	return response.Header.Revision
}

// Expiring returns the option for Set that attaches a new lease.
func (s *Server) Expiring(t testing.TB, ttl time.Duration) clientv3.OpOption {
	t.Helper()
	lease, err := s.Grant(t.Context(), int64(ttl.Seconds()))
	require.NoError(t, err)
	return clientv3.WithLease(lease.ID)
}
