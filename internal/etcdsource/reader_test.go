package etcdsource_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"math/big"
	mathrand "math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/sets"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

func TestEtcdIsReadAtOneRevision(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := etcd.Fill(t)
	reader := etcdtest.OpenSource(t, etcd.URL)
	etcd.Set(t, "/registry/pods/default/web", "too late")
	later := etcd.Set(t, "/registry/pods/default/added", "too late")
	etcdtest.RequireRows(t, want, etcdtest.Collect(t, reader, "/registry/"))

	_, err := etcd.Compact(t.Context(), later)
	require.NoError(t, err)
	for _, err = range reader.Entries(t.Context(), "/registry/") {
		break
	}
	require.ErrorContains(t, err, "etcd compacted revision")
}

// selfSigned returns the files of a certificate that is its own CA, and serves
// for both a loopback server and its clients.
func selfSigned(t *testing.T) (certFile, keyFile string) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	certPEM, err := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	require.NoError(t, err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	require.NoError(t, err)
	return etcdtest.WriteFile(t, certPEM), etcdtest.WriteFile(t, keyPEM)
}

func TestEtcdOverMutualTLS(t *testing.T) {
	cert, key := selfSigned(t)
	etcd := etcdtest.Start(t, func(config *embed.Config) {
		config.ClientTLSInfo = transport.TLSInfo{CertFile: cert, KeyFile: key, TrustedCAFile: cert, ClientCertAuth: true}
	})
	want := etcd.Fill(t)
	reader, err := etcdsource.Open(t.Context(), etcdsource.Config{Endpoints: []string{etcd.URL}, Security: clientv3.SecureConfig{Cacert: cert, Cert: cert, Key: key}})
	require.NoError(t, err)
	defer reader.Close()
	etcdtest.RequireRows(t, want, etcdtest.Collect(t, reader, "/registry/"))

	for want, security := range map[string]clientv3.SecureConfig{
		"failed to verify certificate": {Cert: cert, Key: key},
		"--cert and --key":             {Cacert: cert},
		"no such file":                 {Cacert: cert + ".missing"},
	} {
		_, err := etcdsource.Open(t.Context(), etcdsource.Config{Endpoints: []string{etcd.URL}, Security: security})
		require.ErrorContains(t, err, want)
	}
}

// leaselessServer answers as kine does about a key with a TTL of 90 seconds.
type leaselessServer struct {
	etcdserverpb.UnimplementedKVServer
	etcdserverpb.UnimplementedLeaseServer
}

func (leaselessServer) Range(context.Context, *etcdserverpb.RangeRequest) (*etcdserverpb.RangeResponse, error) {
	return &etcdserverpb.RangeResponse{
		Header: &etcdserverpb.ResponseHeader{Revision: 7},
		Kvs:    []*mvccpb.KeyValue{{Key: []byte("/registry/events/a"), Lease: 90}},
	}, nil
}

func (leaselessServer) LeaseTimeToLive(context.Context, *etcdserverpb.LeaseTimeToLiveRequest) (*etcdserverpb.LeaseTimeToLiveResponse, error) {
	return nil, errors.New("lease time to live is not supported")
}

func TestKineLeaseIDIsTheTTL(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	etcdserverpb.RegisterKVServer(server, leaselessServer{})
	etcdserverpb.RegisterLeaseServer(server, leaselessServer{})
	served := make(chan error)
	go func() { served <- server.Serve(listener) }()
	t.Cleanup(func() {
		server.Stop()
		require.NoError(t, <-served)
	})

	reader := etcdtest.OpenSource(t, listener.Addr().String())
	require.Equal(t, []table.Row{{Key: "/registry/events/a", TTL: 90 * time.Second}}, etcdtest.Collect(t, reader, "/registry/"))
}

func TestPagesHaveEveryKeyOnceWhateverItsBytes(t *testing.T) {
	random, keys := mathrand.New(mathrand.NewPCG(1, 0)), sets.New[string]()
	for len(keys) < 12_000 {
		key := []byte(testkit.Pick(random, "/registry/", "/registry/\xff\xff", "/registry/pods/default/web-", "/registry/pods/default/web-", "/registry0"))
		for range random.IntN(9) {
			key = append(key, testkit.Pick[byte](random, 0, 1, '/', 'a', 'b', 0xfe, 0xff))
		}
		keys.Insert(string(key))
	}
	var all, want []table.Row
	for _, key := range sets.List(keys) {
		all = append(all, table.Row{Key: key, Value: []byte("value")})
		if strings.HasPrefix(key, "/registry/") {
			want = append(want, all[len(all)-1])
		}
	}
	etcd := etcdtest.Start(t, etcdtest.Restored(t, etcdtest.WriteSnapshot(t, all), 0))
	etcdtest.RequireRows(t, want, etcdtest.Collect(t, etcdtest.OpenSource(t, etcd.URL), "/registry/"))
}
