package cli

import (
	"context"
	"crypto/tls"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/spannertest"
)

func runShell(t *testing.T, script string) {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), "sh", "-euc", script).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func clientTLS(t *testing.T, name string) *tls.Config {
	config, err := transport.TLSInfo{CertFile: name + ".crt", KeyFile: name + ".key", TrustedCAFile: "ca.crt"}.ClientConfig()
	require.NoError(t, err)
	return config
}

// besideDeploy enters an empty directory, from which deploy/ is reached as in the checkout.
func besideDeploy(t *testing.T) {
	deploy, err := filepath.Abs("../../../../deploy")
	require.NoError(t, err)
	t.Chdir(t.TempDir())
	require.NoError(t, os.Symlink(deploy, "deploy"))
}

func TestCertificatesScriptSurvivesACarelessUser(t *testing.T) {
	besideDeploy(t)
	runShell(t, "deploy/certificates pki client blue && cp pki/ca.key first.key && mkdir other && touch other/ca.key")
	for arguments, cause := range map[string]string{
		"pki client ca":                       "would replace",
		"pki client ../blue":                  "one name",
		"pki client blue green":               "one name",
		"pki server https://example.com:2379": "leave out any scheme and port",
		"pki server 10.0.0.1:2379":            "leave out any scheme and port",
		"pki revoke green":                    "no certificate has been issued",
		"mistyped revoke blue":                "has no authority",
		"other client blue":                   "has other files",
	} {
		output, err := exec.CommandContext(t.Context(), "deploy/certificates", strings.Fields(arguments)...).CombinedOutput()
		require.Error(t, err, arguments)
		require.Contains(t, string(output), cause, arguments)
	}
	runShell(t, "for step in client revoke revoke; do deploy/certificates pki $step blue; done; deploy/certificates pki server ::1; cmp first.key pki/ca.key")
	list := &revocations{path: "pki/revoked.crl"}
	require.NoError(t, list.reload())
	require.Len(t, list.revoked, 2, "the renewed certificate and the first")
}

// The steps are read from the manual.
func TestRecipeForCertificatesWorksToItsEnd(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/tenants.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), 4)
	issue, serve, add, revoke := blocks[0][1], blocks[1][1], blocks[2][1], blocks[3][1]
	argumentsOf := func(command string) []string { return strings.Fields(strings.ReplaceAll(command, "\\\n", ""))[1:] }
	o, url := operator{t: t, database: spannertest.NewDatabase(t)}, freeURL(t)

	besideDeploy(t)
	runShell(t, issue+"deploy/certificates pki client green")
	t.Chdir("pki")
	blue, green := clientTLS(t, "blue"), clientTLS(t, "green")
	runServe(t, url, blue, append(argumentsOf(strings.Replace(serve, "https://0.0.0.0:2379", url, 1)), "--database="+o.database)...)
	o.run(argumentsOf(add)...)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{url}, TLS: blue, Logger: zap.NewNop()})
	require.NoError(t, err)
	defer client.Close()
	_, err = client.Put(t.Context(), "/registry/a", "")
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	open, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	require.NoError(t, err)

	runShell(t, "cd .. && "+revoke)
	_, err = open.Recv()
	require.ErrorContains(t, err, "Unavailable")
	for _, change := range []string{
		"true",
		"openssl crl -in revoked.crl -out saved.crl && openssl crl -in saved.crl -outform DER -out revoked.crl",
		`{ printf '\357\273\277'; sed 's/$/\r/' saved.crl; } >revoked.crl`,
		"openssl crl -in saved.crl -text -out revoked.crl",
	} {
		runShell(t, change)
		list := &revocations{path: "revoked.crl"}
		require.NoError(t, list.reload(), change)
		require.Len(t, list.revoked, 1, change)
	}
	for _, damage := range []string{"true", "head -c 200 saved.crl >revoked.crl", "rm revoked.crl"} {
		runShell(t, damage)
		require.Error(t, askReadiness(url, blue), damage)
		require.NoError(t, askReadiness(url, green), damage)
	}
}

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
