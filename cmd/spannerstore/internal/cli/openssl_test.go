//go:build openssl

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

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/internal/pemfile"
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

// revocations is a file as --client-crl-file reads it.
type revocations struct {
	path    string
	revoked pemfile.Revoked
}

func (r *revocations) reload() (err error) {
	r.revoked, err = pemfile.ReadRevoked(r.path)
	return err
}

func TestListsOfRevocationsAreReadWholeOrRefused(t *testing.T) {
	besideDeploy(t)
	runShell(t, "for name in a b c; do deploy/certificates $name client blue; deploy/certificates $name revoke blue; done")
	first, second, last := textOf(t, "a/revoked.crl"), textOf(t, "b/revoked.crl"), textOf(t, "c/revoked.crl")
	list := &revocations{path: "all.crl"}
	for name, bundle := range untidyBundles(first, second, last) {
		overwrite(t, list.path, bundle)
		assert.NoError(t, list.reload(), name)
		assert.Len(t, list.revoked, 3, name)
	}
	overwrite(t, list.path, first[30:]+last)
	require.ErrorContains(t, list.reload(), "blocks are whole")
}

func TestServeAcceptsOnlyTheAllowedHosts(t *testing.T) {
	besideDeploy(t)
	runShell(t, "deploy/certificates pki server 127.0.0.1; deploy/certificates pki client blue")
	authority := certs.NewAuthority()
	dir := t.TempDir()
	url := serveTLS(t, authority, dir, "--client-cert-allowed-hostname=example.com,127.0.0.1")
	overwrite(t, dir+"/server-ca.crt", textOf(t, dir+"/server-ca.crt")+textOf(t, "pki/ca.crt"))
	hostless, err := tls.LoadX509KeyPair("pki/blue.crt", "pki/blue.key")
	require.NoError(t, err)
	client := authority.Config("client")
	require.NoError(t, askReadiness(url, client))
	client.Certificates = []tls.Certificate{hostless}
	require.Error(t, askReadiness(url, client))
}
