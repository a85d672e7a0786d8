package cli

import (
	"crypto/tls"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/spannertest"
)

const byteOrderMark = "\ufeff"

func textOf(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func overwrite(t *testing.T, path, text string) {
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func writeCertificates(t *testing.T, authority *certs.Authority) certs.Files {
	files, err := authority.Write(t.TempDir(), "server")
	require.NoError(t, err)
	return files
}

// untidyBundles join PEM files so that Go's decoder passes over the first, and reads the last.
func untidyBundles(first, second, last string) map[string]string {
	return map[string]string{
		"a byte order mark": byteOrderMark + first + second + last,
		"no newline":        first[:len(first)-1] + second + last,
	}
}

func TestServeLoadsEveryAuthorityOfABundle(t *testing.T) {
	authorities := []*certs.Authority{certs.NewAuthority(), certs.NewAuthority(), certs.NewAuthority()}
	var texts []string
	var clients []*tls.Config
	for _, authority := range authorities {
		texts = append(texts, textOf(t, writeCertificates(t, authority).CA))
		client := authorities[2].Config("client")
		client.Certificates = authority.Config("client").Certificates
		clients = append(clients, client)
	}
	files := writeCertificates(t, authorities[2])
	url := freeURL(t)
	runServe(t, url, clients[2], append([]string{"serve", "--database=" + spannertest.NewDatabase(t), "--listen-client-urls=" + url}, files.ServerFlags()...)...)

	for name, bundle := range untidyBundles(texts[0], texts[1], texts[2]) {
		overwrite(t, files.CA, texts[2])
		require.Error(t, askReadiness(url, clients[0]))
		overwrite(t, files.CA, bundle)
		for _, client := range clients {
			assert.NoError(t, askReadiness(url, client), name)
		}
	}
	overwrite(t, files.CA, texts[2]+texts[0][:200])
	require.NoError(t, askReadiness(url, clients[0]), "the last whole bundle stays in force")
}

func TestServeSendsItsWholeChain(t *testing.T) {
	authority := certs.NewAuthority()
	files := writeCertificates(t, authority)
	overwrite(t, files.Cert, textOf(t, files.Cert)+byteOrderMark+textOf(t, files.CA))
	sent := 0
	client := authority.Config("client")
	client.VerifyConnection = func(state tls.ConnectionState) error {
		sent = len(state.PeerCertificates)
		return nil
	}
	url := freeURL(t)
	runServe(t, url, client, append([]string{"serve", "--database=" + spannertest.NewDatabase(t), "--listen-client-urls=" + url}, files.ServerFlags()...)...)
	require.Equal(t, 2, sent)
}

func TestImportLoadsEveryAuthorityOfABundle(t *testing.T) {
	authority := certs.NewAuthority()
	url := serveTLS(t, authority, t.TempDir())
	files := writeCertificates(t, authority)
	other := textOf(t, writeCertificates(t, certs.NewAuthority()).CA)
	source := etcdsource.Config{
		Endpoints: []string{url},
		Security:  clientv3.SecureConfig{Cacert: files.CA, Cert: files.Cert, Key: files.Key, InsecureTransport: true},
	}
	for name, bundle := range untidyBundles(textOf(t, files.CA), other, other) {
		overwrite(t, files.CA, bundle)
		reader, err := etcdsource.Open(t.Context(), source)
		require.NoError(t, err, name)
		reader.Close()
		overwrite(t, files.Key, byteOrderMark+textOf(t, files.Key))
	}
}

func TestEveryFlagRefusesAPEMFileThatWouldLoseABlock(t *testing.T) {
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	files := writeCertificates(t, certs.NewAuthority())
	serve := append([]string{"serve", "--database=projects/test/instances/test/databases/unused", "--listen-client-urls=https://127.0.0.1:0"}, files.ServerFlags()...)
	status := []string{
		"status", "--spanner-omni", "--spanner-endpoint=" + os.Getenv("SPANNER_EMULATOR_HOST"),
		"--spanner-ca-file=" + files.CA, "--spanner-cert-file=" + files.Cert, "--spanner-key-file=" + files.Key,
	}
	fromEtcd := []string{"import", "--from-etcd=" + freeURL(t), "--cacert=" + files.CA, "--cert=" + files.Cert, "--key=" + files.Key}
	for _, path := range []string{files.CA, files.Cert, files.Key} {
		whole := textOf(t, path)
		overwrite(t, path, whole+whole[:100])
		o.fails(path+": only 1 of its 2 blocks", serve...)
		o.fails(path+": only 1 of its 2 blocks", status...)
		o.fails(path+": only 1 of its 2 blocks", fromEtcd...)
		overwrite(t, path, whole)
	}
	// Spanner's client reads its files itself, so it gets none that would need mending.
	authority := textOf(t, files.CA)
	for _, bundle := range untidyBundles(authority, authority, authority) {
		overwrite(t, files.CA, bundle)
		o.fails(files.CA+": only", status...)
	}
}
