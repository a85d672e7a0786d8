package cli

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestServeDoesNotStartOnABadListOfRevocations(t *testing.T) {
	o, dir := operator{t: t, database: "projects/test/instances/test/databases/unused"}, t.TempDir()
	files, err := certs.NewAuthority().Write(dir, "server")
	require.NoError(t, err)
	empty, cut := filepath.Join(dir, "empty"), filepath.Join(dir, "cut")
	require.NoError(t, os.WriteFile(empty, nil, 0o600))
	require.NoError(t, os.WriteFile(cut, []byte("-----BEGIN X509 CRL-----\nMIIB"), 0o600))
	for path, message := range map[string]string{dir + "/missing": "no such file", files.CA: "it contains a CERTIFICATE", empty: "is not a list", cut: "blocks are whole"} {
		o.fails(message, append([]string{"serve", "--listen-client-urls=https://127.0.0.1:0", "--client-crl-file=" + path}, files.ServerFlags()...)...)
	}
}

func TestServeTakesEtcdsVariables(t *testing.T) {
	authority, url := certs.NewAuthority(), freeURL(t)
	files, err := authority.Write(t.TempDir(), "server")
	require.NoError(t, err)
	for variable, value := range map[string]string{
		"ETCD_CERT_FILE": files.Cert, "ETCD_KEY_FILE": files.Key + "\r", "ETCD_TRUSTED_CA_FILE": files.CA, "ETCD_CLIENT_CERT_AUTH": "true",
		"ETCD_LISTEN_CLIENT_URLS": "overridden by the flag", "ETCD_CLIENT_CRL_FILE": "",
	} {
		t.Setenv(variable, value)
	}
	runServe(t, url, authority.Config("client"), "serve", "--database="+spannertest.NewDatabase(t), "--listen-client-urls="+url)
	anonymous := authority.Config("client")
	anonymous.Certificates = nil
	require.Error(t, askReadiness(url, anonymous))

	t.Setenv("ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL", "often")
	operator{t: t}.fails("ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL", "serve")
}
