package transfer

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

func TestSkippedKeysAreCounted(t *testing.T) {
	etcd := etcdtest.Start(t)
	for _, key := range []string{"\x00", "!", "/", "/a/b", "/registry", "/registry/", "/registry/a", "/registry0", "0", "compact_rev_key", "\xff"} {
		etcd.Set(t, key, "")
	}
	for _, source := range []Source{etcdtest.OpenSource(t, etcd.URL), etcdtest.OpenSnapshot(t, etcd.Save(t))} {
		for prefix, want := range map[string]Skipped{"/registry/": {OutsidePrefix: 4, WithoutSlash: 4}, "/": {WithoutSlash: 4}} {
			skipped, err := countSkipped(t.Context(), source, prefix)
			require.NoError(t, err)
			require.Equal(t, want, skipped)
		}
	}
}

func TestKeyBeyondBoltsLimitMattersOnlyIfItIsImported(t *testing.T) {
	etcd, long := etcdtest.Start(t), strings.Repeat("k", 40_000)
	want := etcd.Fill(t)
	etcd.Set(t, "/registry/clusterroles/"+long, "deleted")
	etcd.Set(t, "/long/"+long+"-kept", "live")
	etcd.Set(t, "/long/"+long+"-gone", "deleted")
	for _, key := range []string{"/registry/clusterroles/" + long, "/long/" + long + "-gone"} {
		_, err := etcd.Delete(t.Context(), key)
		require.NoError(t, err)
	}
	source, store := etcdtest.OpenSnapshot(t, etcd.Save(t)), newFakeStore(t)

	_, err := Import(t.Context(), store.Engine, source, everything)
	require.ErrorContains(t, err, `the key of 40011 bytes that starts with "/long/kkk`)
	require.Less(t, len(err.Error()), 500)
	_, err = Import(t.Context(), store.Engine, source, registry)
	require.NoError(t, err)
	etcdtest.RequireRows(t, want, stored(t, store))
}
