package cli

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

const (
	loginKey = "/registry/secrets/shop/login"
	password = "aHVudGVyMg=="
)

var login = storedtest.New("v1 Secret", "login", "1").Set(`{data: {password: ` + password + `},
	metadata: {annotations: {kubectl.kubernetes.io/last-applied-configuration: '{"data":{"password":"` + password + `"}}'}}}`)

func TestSecretsAreHiddenUnlessTheyAreAskedFor(t *testing.T) {
	o, store := newCluster(t)
	const record = "sh.helm.release.v1.web.v1"
	put(t, store, loginKey, string(login.Value()))
	deleteKey(t, store, loginKey)
	put(t, store, loginKey, string(login.Value()))
	put(t, store, "/registry/configmaps/shop/"+record, string(storedtest.New("v1 ConfigMap", record, "2").Set(`{data: {release: `+password+`}}`).Value()))
	put(t, store, "/other/secrets/shop/login", string(login.Value()))

	for _, args := range [][]string{
		{"history", "-o", "json"},
		{"history", "-n", "shop", "-o", "json"},
		{"history", "secrets", "-o", "json"},
		{"history", "/registry/", "-o", "json", "--type", "deleted"},
		{"history", "cm", "--diff"},
		{"get", "cm", "-n", "shop"},
		{"get", "other", "--prefix", "/", "-A", "-o", "json"},
	} {
		hidden := o.run(args...)
		require.NotContains(t, hidden, password, args)
		require.Contains(t, hidden, "***", args)
		require.Contains(t, o.run(append(args, "--show-secrets")...), password, args)
	}
	for _, args := range [][]string{
		{"history", "secret", "login", "-n", "shop", "-o", "json"}, {"history", loginKey, "-o", "json"}, {"get", loginKey}, {"get", "secrets", "-n", "shop"},
	} {
		require.Contains(t, o.run(args...), password, args)
	}
}

func TestAWatchHidesSecrets(t *testing.T) {
	o, store := newCluster(t)
	firstChange := func(flags ...string) string {
		ctx, interrupt := context.WithCancel(t.Context())
		next, ended := o.startWatch(ctx, flags...)
		put(t, store, loginKey, string(login.Value()))
		line := next()
		interrupt()
		require.NoError(t, ended())
		return line
	}
	hidden := firstChange("-o", "json")
	require.NotContains(t, hidden, password)
	require.Contains(t, hidden, `"password":"***"`)
	require.Contains(t, firstChange("-o", "json", "--show-secrets"), password)
}

func TestAMistakeInTheEncryptionConfigurationPrintsNoKey(t *testing.T) {
	const resources = "resources: [{resources: [secrets], providers: [{aescbc: {keys: [{name: one, secret: " + password + "}]}}]}]"
	const kind, version = "kind: EncryptionConfiguration\n", "apiVersion: apiserver.config.k8s.io/v1\n"
	path := filepath.Join(t.TempDir(), "encryption.yaml")
	for _, header := range []string{kind, version, kind + version} {
		require.NoError(t, os.WriteFile(path, []byte(header+resources), 0o600))
		_, stderr, err := operator{t: t}.try("history", "--"+encryptionFlag, path)
		require.ErrorContains(t, err, "needs the EncryptionConfiguration")
		require.NotContains(t, stderr, password, header)
	}
}
