//go:build openssl

package cli

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/spannertest"
)

const kamajiRecipe = "deploy/certificates pki kamaji kamaji"

// signAsKamaji reads the authority as Kamaji 1.0 does: the first block of each file, and the key as PKCS#1.
func signAsKamaji(t *testing.T, name string) tls.Certificate {
	firstBlock := func(path string) []byte {
		block, _ := pem.Decode([]byte(textOf(t, path)))
		require.NotNil(t, block, path)
		return block.Bytes
	}
	authority, err := x509.ParseCertificate(firstBlock("pki/kamaji/authorities.crt"))
	require.NoError(t, err)
	authorityKey, err := x509.ParsePKCS1PrivateKey(firstBlock("pki/kamaji/authority.key"))
	require.NoError(t, err)
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	signed, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		NotAfter:    time.Now().Add(time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}, authority, key.Public(), authorityKey)
	require.NoError(t, err)
	return tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: key}
}

func kamajiAuthorities(t *testing.T) *x509.CertPool {
	pool := x509.NewCertPool()
	require.True(t, pool.AppendCertsFromPEM([]byte(textOf(t, "pki/kamaji/authorities.crt"))))
	return pool
}

func TestKamajiAndItsTenantsGetInUntilItsAuthorityIsRemoved(t *testing.T) {
	require.Contains(t, textOf(t, "../../../../docs/tenants.md"), kamajiRecipe)
	database, url := spannertest.NewDatabase(t), freeURL(t)
	besideDeploy(t)
	runShell(t, "deploy/certificates pki server 127.0.0.1; "+kamajiRecipe)
	tenantTLS := &tls.Config{RootCAs: kamajiAuthorities(t), Certificates: []tls.Certificate{signAsKamaji(t, "blue")}}
	// A renewal must not lock the tenant out.
	runShell(t, kamajiRecipe)
	own, err := tls.LoadX509KeyPair("pki/kamaji/client.crt", "pki/kamaji/client.key")
	require.NoError(t, err)
	adminTLS := &tls.Config{RootCAs: kamajiAuthorities(t), Certificates: []tls.Certificate{own}}
	runServe(t, url, adminTLS, "serve", "--database="+database, "--tenants", "--admin-name=kamaji", "--listen-client-urls="+url,
		"--cert-file=pki/server.crt", "--key-file=pki/server.key", "--trusted-ca-file=pki/kamaji/authorities.crt", "--client-crl-file=pki/revoked.crl")
	connect := func(config *tls.Config) *clientv3.Client {
		client, err := clientv3.New(clientv3.Config{Endpoints: []string{url}, TLS: config, Logger: zap.NewNop()})
		require.NoError(t, err)
		t.Cleanup(func() { _ = client.Close() })
		return client
	}

	admin := connect(adminTLS)
	_, err = admin.UserAddWithOptions(t.Context(), "blue", "", &clientv3.UserAddOptions{NoPassword: true})
	require.NoError(t, err)
	_, err = admin.UserGrantRole(t.Context(), "blue", "blue")
	require.NoError(t, err)
	require.NoError(t, askReadiness(url, tenantTLS))
	tenant := connect(tenantTLS)
	_, err = tenant.Put(t.Context(), "/blue/a", "")
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	var streams []pb.Watch_WatchClient
	for _, client := range []*clientv3.Client{admin, tenant} {
		open, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
		require.NoError(t, err)
		streams = append(streams, open)
	}
	runShell(t, "cp pki/ca.crt pki/kamaji/authorities.crt")
	for _, open := range streams {
		_, err = open.Recv()
		require.ErrorContains(t, err, "Unavailable")
	}
	require.Error(t, askReadiness(url, adminTLS))
	require.Error(t, askReadiness(url, tenantTLS))
}

func TestKamajiGetsNoKeyThatVouchesForAServer(t *testing.T) {
	besideDeploy(t)
	runShell(t, kamajiRecipe)
	var wanted []string
	for _, match := range regexp.MustCompile(`keyPath: ([\w.]+)`).FindAllStringSubmatch(textOf(t, "deploy/kamaji/datastore.yaml"), -1) {
		wanted = append(wanted, "pki/kamaji/"+match[1])
	}
	given, err := filepath.Glob("pki/kamaji/*")
	require.NoError(t, err)
	require.ElementsMatch(t, wanted, given, "the Secret has only what the DataStore names")

	signed, err := x509.ParseCertificate(signAsKamaji(t, "server").Certificate[0])
	require.NoError(t, err)
	_, err = signed.Verify(x509.VerifyOptions{Roots: kamajiAuthorities(t), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}})
	require.ErrorContains(t, err, "incompatible key usage")
}
