package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	kmsv1 "k8s.io/kms/apis/v1beta1"
	kmsv2 "k8s.io/kms/apis/v2"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

// vault has a KMS plugin's keys. It hides nothing, but decrypts only what is under a key that it still has.
type vault struct {
	mu sync.Mutex
	// keys has the current one first.
	keys []string
}

func (v *vault) hold(keys ...string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.keys = keys
}

func (v *vault) held() []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.keys
}

func (v *vault) wrap(plain []byte) (key string, wrapped []byte) {
	key = v.held()[0]
	return key, fmt.Appendf(nil, "%s %s", key, plain)
}

func (v *vault) unwrap(wrapped []byte) ([]byte, error) {
	key, plain, _ := strings.Cut(string(wrapped), " ")
	if !slices.Contains(v.held(), key) {
		return nil, errors.New("the key is destroyed")
	}
	return []byte(plain), nil
}

type pluginV2 struct {
	kmsv2.UnimplementedKeyManagementServiceServer
	*vault
}

func (p pluginV2) Status(context.Context, *kmsv2.StatusRequest) (*kmsv2.StatusResponse, error) {
	return &kmsv2.StatusResponse{Version: "v2", Healthz: "ok", KeyId: p.held()[0]}, nil
}

func (p pluginV2) Encrypt(_ context.Context, request *kmsv2.EncryptRequest) (*kmsv2.EncryptResponse, error) {
	key, wrapped := p.wrap(request.Plaintext)
	return &kmsv2.EncryptResponse{KeyId: key, Ciphertext: wrapped}, nil
}

func (p pluginV2) Decrypt(_ context.Context, request *kmsv2.DecryptRequest) (*kmsv2.DecryptResponse, error) {
	plain, err := p.unwrap(request.Ciphertext)
	return &kmsv2.DecryptResponse{Plaintext: plain}, err
}

type pluginV1 struct {
	kmsv1.UnimplementedKeyManagementServiceServer
	*vault
}

//nolint:staticcheck // Clusters still use the deprecated version.
func (pluginV1) Version(context.Context, *kmsv1.VersionRequest) (*kmsv1.VersionResponse, error) {
	return &kmsv1.VersionResponse{Version: "v1beta1"}, nil
}

//nolint:staticcheck // Clusters still use the deprecated version.
func (p pluginV1) Encrypt(_ context.Context, request *kmsv1.EncryptRequest) (*kmsv1.EncryptResponse, error) {
	_, wrapped := p.wrap(request.Plain)
	return &kmsv1.EncryptResponse{Cipher: wrapped}, nil
}

//nolint:staticcheck // Clusters still use the deprecated version.
func (p pluginV1) Decrypt(_ context.Context, request *kmsv1.DecryptRequest) (*kmsv1.DecryptResponse, error) {
	plain, err := p.unwrap(request.Cipher)
	return &kmsv1.DecryptResponse{Plain: plain}, err
}

// startPlugin returns the keys of a new plugin, and a configuration that encrypts Secrets with it.
func startPlugin(t *testing.T, version, firstKey string) (keys *vault, configuration string) {
	dir := t.TempDir()
	listener, err := net.Listen("unix", filepath.Join(dir, "kms"))
	require.NoError(t, err)
	keys = &vault{keys: []string{firstKey}}
	server := grpc.NewServer()
	kmsv1.RegisterKeyManagementServiceServer(server, pluginV1{vault: keys})
	kmsv2.RegisterKeyManagementServiceServer(server, pluginV2{vault: keys})
	go func() { _ = server.Serve(listener) }() // A failure shows in the plugin's clients.
	t.Cleanup(server.Stop)

	configuration = filepath.Join(dir, "encryption.yaml")
	require.NoError(t, os.WriteFile(configuration, fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{kms: {apiVersion: %s, name: vault, endpoint: "unix://%s", timeout: 1m}}]}]`, version, listener.Addr()), 0o600))
	return keys, configuration
}

const bystanderKey = "/registry/secrets/other/bystander"

var bystander = storedtest.New("v1 Secret", "bystander", "2")

func TestLsNamesTheKeyOfAKMSPlugin(t *testing.T) {
	o, store := newCluster(t)
	keys, configuration := startPlugin(t, "v2", "arn:key/1")
	writeEncrypted(t, store, configuration, loginKey, login)
	keys.hold("arn:key/2", "arn:key/1")
	writeEncrypted(t, store, configuration, bystanderKey, bystander)
	require.Equal(t, "kms:v2:vault:arn:key/1", parse[keyReport](t, o.run("ls", loginKey, "-o", "json")).Encryption)
	require.Equal(t, "kms:v2:vault:arn:key/2", parse[keyReport](t, o.run("ls", bystanderKey, "-o", "json")).Encryption)
}

func TestRestoreThroughAKMSRotation(t *testing.T) {
	o, store := newCluster(t)
	keys, configuration := startPlugin(t, "v2", "old")
	writeEncrypted(t, store, configuration, bystanderKey, bystander)
	at := writeEncrypted(t, store, configuration, loginKey, login)
	withPlugin := "--" + encryptionFlag + "=" + configuration
	loseAndRestore := func(flags ...string) string {
		deleteKey(t, store, loginKey)
		return o.run(append([]string{"restore", loginKey, "--at", at, "--yes"}, flags...)...)
	}
	require.Contains(t, loseAndRestore(), "Revived 1")

	keys.hold("new", "old")
	require.Contains(t, loseAndRestore(withPlugin), "Revived 1", "nothing else is under the new key yet")
	writeEncrypted(t, store, configuration, bystanderKey, bystander)
	keys.hold("new")
	require.Contains(t, o.run("history", loginKey, "--diff", "--show-secrets", withPlugin), password, "it returned under the new key")

	require.Contains(t, loseAndRestore(), "It was under the key kms:v2:vault:old, and no live object among secrets is")
	require.Contains(t, o.run("restore", loginKey, "--at", at, "--yes", withPlugin), "needs a KMS plugin that still has the key kms:v2:vault:old")
	o.fails("there is no object", "get", loginKey)
}

func TestTheLastSecretOfAKMSPluginNeedsThePlugin(t *testing.T) {
	o, store := newCluster(t)
	deleteKey(t, store, "/registry/secrets/default/token")
	keys, configuration := startPlugin(t, "v2", "old")
	at := writeEncrypted(t, store, configuration, loginKey, login)
	deleteKey(t, store, loginKey)
	keys.hold("new", "old")
	require.Contains(t, o.run("restore", loginKey, "--at", at, "--yes"), "may be unable to read it")
	require.Contains(t, o.run("restore", loginKey, "--at", at, "--yes", "--"+encryptionFlag, configuration), "Revived 1")
}

func TestKMSVersion1AlwaysNeedsThePlugin(t *testing.T) {
	o, store := newCluster(t)
	keys, configuration := startPlugin(t, "v1", "old")
	at := writeEncrypted(t, store, configuration, loginKey, login)
	deleteKey(t, store, loginKey)
	keys.hold("new", "old")
	writeEncrypted(t, store, configuration, bystanderKey, bystander)
	require.Contains(t, o.run("restore", loginKey, "--at", at, "--yes"), "does not say with which key")
	require.Contains(t, o.run("restore", loginKey, "--at", at, "--yes", "--"+encryptionFlag, configuration), "Revived 1")
}
