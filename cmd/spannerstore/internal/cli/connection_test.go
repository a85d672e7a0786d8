package cli

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/util/keyutil"

	"github.com/spannerstore/spannerstore/internal/check"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/options"
	"github.com/spannerstore/spannerstore/spannertest"
)

// newIdentity writes a self-signed certificate for either end of a loopback connection.
func newIdentity(t *testing.T) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	require.NoError(t, err)
	certFile, keyFile = filepath.Join(t.TempDir(), "crt"), filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o600))
	require.NoError(t, os.WriteFile(keyFile, keyPEM, 0o600))
	return certFile, keyFile
}

// startTLSFront returns the address of a front for target that demands the identity that it has itself.
func startTLSFront(t *testing.T, target, certFile, keyFile string) string {
	identity, err := tls.LoadX509KeyPair(certFile, keyFile)
	require.NoError(t, err)
	clients := x509.NewCertPool()
	clients.AddCert(identity.Leaf)
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{identity}, NextProtos: []string{"h2"}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: clients,
	})
	require.NoError(t, err)
	var running sync.WaitGroup
	pipe := func(to, from net.Conn) {
		defer context.AfterFunc(t.Context(), func() { _ = from.Close() })()
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", target)
			if err != nil {
				t.Error(err)
				return
			}
			running.Go(func() { pipe(client, server) })
			running.Go(func() { pipe(server, client) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return listener.Addr().String()
}

// hideEmulator returns the emulator's address, and leaves the flags as the only way there. The
// variable stays set, so that no client looks for credentials, but names a port that never answers.
func hideEmulator(t *testing.T) string {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = silent.Close() })
	emulator := os.Getenv("SPANNER_EMULATOR_HOST")
	t.Setenv("SPANNER_EMULATOR_HOST", silent.Addr().String())
	return emulator
}

func TestConnectionFlagsLeadEveryClientToTheEndpoint(t *testing.T) {
	for name, flagsFor := range map[string]func(t *testing.T, host string) []string{
		"another endpoint": func(_ *testing.T, host string) []string { return []string{"--spanner-endpoint", host} },
		"Omni in plain text": func(_ *testing.T, host string) []string {
			return []string{"--spanner-omni", "--spanner-plain-text", "--spanner-endpoint", "http://" + host + "/"}
		},
		"Omni with TLS": func(t *testing.T, host string) []string {
			cert, key := newIdentity(t)
			return []string{"--spanner-omni", "--spanner-endpoint", startTLSFront(t, host, cert, key),
				"--spanner-ca-file", cert, "--spanner-cert-file", cert, "--spanner-key-file", key}
		},
	} {
		t.Run(name, func(t *testing.T) {
			o, second := operator{t: t, database: spannertest.DatabaseName(t)}, spannertest.DatabaseName(t)
			flags := flagsFor(t, hideEmulator(t))
			require.Contains(t, o.run(append([]string{"init"}, flags...)...), "is ready")

			etcd := genericoptions.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", nil))
			server, set := options.New(etcd), pflag.NewFlagSet("server", pflag.ContinueOnError)
			etcd.AddFlags(set)
			server.AddFlags(set)
			require.NoError(t, set.Parse(append(flags, "--storage-backend=spanner", "--spanner-database="+o.database,
				"--spanner-create-schema", "--spanner-database-overrides=/events#"+second)))
			storage, err := server.Open(t.Context())
			require.NoError(t, err)
			storage.Close()

			for _, o.database = range []string{o.database, second} {
				status := parse[statusReport](t, o.run(append([]string{"status", "-o", "json"}, flags...)...))
				require.NotZero(t, status.Data.Current.Revision, "the server made its first commit")
			}
		})
	}
}

// As Omni, the fake is used as production is: with concurrent transactions and many partitions.
func TestCheckPassesOnTheFakeBehindTLS(t *testing.T) {
	server := fakeserver.Start(t)
	database, fake := server.NewDatabase(t)
	cert, key := newIdentity(t)
	hideEmulator(t)
	report := parse[check.Report](t, operator{t: t, database: database}.run(checkAtAnySpeed("-o", "json",
		"--spanner-omni", "--spanner-endpoint", startTLSFront(t, server.Host, cert, key),
		"--spanner-ca-file", cert, "--spanner-cert-file", cert, "--spanner-key-file", key)...))
	for _, finding := range report.Findings {
		require.Equal(t, check.OK, finding.Status, finding)
	}
	require.Positive(t, fake.Stats().Aborts, "the stale read was refused")
	require.Empty(t, fake.Log(), "no object changed")
}

func TestWrongTLSSettingsDoNotConnect(t *testing.T) {
	name, err := spannerdb.ParseName(spannertest.NewDatabase(t))
	require.NoError(t, err)
	cert, key := newIdentity(t)
	stranger, _ := newIdentity(t)
	front := startTLSFront(t, hideEmulator(t), cert, key)
	for connection, message := range map[spannerdb.Connection]string{
		{CAFile: stranger, CertFile: cert, KeyFile: key}: "no answer from Spanner Omni at " + front,
		{CAFile: cert}:             "no answer from Spanner Omni at " + front,
		{PlainText: true}:          "no answer from Spanner Omni at " + front,
		{CAFile: cert + "-absent"}: cert + "-absent",
	} {
		connection.Omni, connection.Endpoint = true, front
		name.Connection = connection
		// The client would try again for as long as it is allowed to.
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		_, err := spannerdb.Connect(ctx, name)
		cancel()
		require.ErrorContains(t, err, message)
	}
}
