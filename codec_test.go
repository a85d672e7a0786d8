package spannerstore

import (
	"context"
	"crypto/aes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/value"
	encryptaes "k8s.io/apiserver/pkg/storage/value/encrypt/aes"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// revealingTransformer stores the authenticated data, which real ones only mix in.
type revealingTransformer struct{}

func (revealingTransformer) TransformToStorage(_ context.Context, plain []byte, context value.Context) ([]byte, error) {
	return append(context.AuthenticatedData(), plain...), nil
}

func (revealingTransformer) TransformFromStorage(_ context.Context, stored []byte, context value.Context) ([]byte, bool, error) {
	return stored[len(context.AuthenticatedData()):], false, nil
}

func TestKeysAndBytesAreThoseOfEtcd3(t *testing.T) {
	// A cluster with the empty prefix has every key, and so a database to itself.
	requireKeysAndBytesOfEtcd3(t, "")
	requireKeysAndBytesOfEtcd3(t, "no-slash", "/registry", "/trailing/", "//a/../odd//")
}

func requireKeysAndBytesOfEtcd3(t *testing.T, prefixes ...string) {
	etcd, backend := etcdtest.Start(t), openBackend(t, Config{}, tuning.Tuning{})
	names := []string{"plain", "with space", "ünïcödé", `quote'"; --`, "not-utf8-\xff\xfe", "100%_"}
	written := 0
	for i, prefix := range prefixes {
		config := storagebackend.Config{
			Prefix: prefix, Transformer: revealingTransformer{},
			Codec: []runtime.Codec{pods.Codec, pods.Codecs.LegacyCodec(examplev1.SchemeGroupVersion)}[i%2],
		}
		for _, s := range []storage.Interface{pods.Etcd3Store(t, etcd, config), newStore(t, backend, config, "/pods/", Hooks{})} {
			for _, name := range names {
				pods.Create(t, s, name, "created")
			}
			pods.Update(t, s, names[0], "updated")
		}
		written += len(names)
	}

	want, got := map[string]string{}, map[string]string{}
	inEtcd, err := etcd.Get(t.Context(), "", clientv3.WithPrefix())
	require.NoError(t, err)
	for _, entry := range inEtcd.Kvs {
		want[string(entry.Key)] = string(entry.Value)
	}
	_, err = backend.kv().Client().Read(t.Context(), table.Read{Ranges: []table.Range{table.Prefix("")}}, func(row table.Row) error {
		got[row.Key] = string(row.Value)
		return nil
	})
	require.NoError(t, err)
	require.Len(t, want, written)
	require.Equal(t, want, got)
}

func TestCiphertextOfEtcd3OpensOnlyUnderItsKey(t *testing.T) {
	block, err := aes.NewCipher(fmt.Appendf(nil, "%32s", "key"))
	require.NoError(t, err)
	gcm, err := encryptaes.NewGCMTransformer(block)
	require.NoError(t, err)
	config := storagebackend.Config{Prefix: "/registry", Codec: pods.Codec, Transformer: gcm}
	etcd, backend := etcdtest.Start(t), openBackend(t, Config{}, tuning.Tuning{})
	pods.Create(t, pods.Etcd3Store(t, etcd, config), "a", "secret")
	inEtcd, err := etcd.Get(t.Context(), "/registry"+pods.Key("a"))
	require.NoError(t, err)
	for _, name := range []string{"a", "moved"} {
		_, err := backend.kv().Write(t.Context(), table.Write{Key: "/registry" + pods.Key(name), Value: inEtcd.Kvs[0].Value})
		require.NoError(t, err)
	}

	s, out := newStore(t, backend, config, "/pods/", Hooks{}), &example.Pod{}
	require.NoError(t, s.Get(t.Context(), pods.Key("a"), storage.GetOptions{}, out))
	require.Equal(t, "secret", out.Spec.Hostname)
	require.ErrorContains(t, s.Get(t.Context(), pods.Key("moved"), storage.GetOptions{}, out), "message authentication failed")
}
