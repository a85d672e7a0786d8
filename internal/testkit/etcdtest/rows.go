package etcdtest

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Fill leaves etcd with history, deleted keys and leases, and returns what
// is current under /registry/.
func (s *Server) Fill(t testing.TB) []table.Row {
	t.Helper()
	remove := func(key string) int64 {
		response, err := s.Delete(t.Context(), key)
		require.NoError(t, err)
		return response.Header.Revision
	}
	s.Set(t, "/registry/pods/default/compacted-away", "gone")
	_, err := s.Compact(t.Context(), remove("/registry/pods/default/compacted-away"), clientv3.WithCompactPhysical())
	require.NoError(t, err)

	s.Set(t, "compact_rev_key", "3")
	s.Set(t, "/registry-other/pods/default/web", "another cluster")
	s.Set(t, "/registry/secrets/default/token", "k8s:enc:aescbc:v1:key1:\x00\xff\r\n")
	s.Set(t, "/registry/pods/default/web", "old")
	s.Set(t, "/registry/pods/default/web", "new")
	s.Set(t, "/registry/pods/default/deleted", "gone")
	remove("/registry/pods/default/deleted")
	s.Set(t, "/registry/pods/default/reborn", "first life", s.Expiring(t, time.Hour))
	remove("/registry/pods/default/reborn")
	s.Set(t, "/registry/pods/default/reborn", "second life")
	s.Set(t, "/registry/events/default/started", "event", s.Expiring(t, time.Hour))
	_, err = s.Txn(t.Context()).Then(clientv3.OpPut("/registry/empty", ""), clientv3.OpPut("/registry/\xff", "not UTF-8")).Commit()
	require.NoError(t, err)
	return []table.Row{
		{Key: "/registry/empty"},
		{Key: "/registry/events/default/started", Value: []byte("event"), TTL: time.Hour},
		{Key: "/registry/pods/default/reborn", Value: []byte("second life")},
		{Key: "/registry/pods/default/web", Value: []byte("new")},
		{Key: "/registry/secrets/default/token", Value: []byte("k8s:enc:aescbc:v1:key1:\x00\xff\r\n")},
		{Key: "/registry/\xff", Value: []byte("not UTF-8")},
	}
}

// Source is a snapshot file or a running etcd.
type Source interface {
	Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error]
}

// Collect returns what a source has under prefix.
func Collect(t testing.TB, source Source, prefix string) []table.Row {
	t.Helper()
	var entries []table.Row
	for entry, err := range source.Entries(t.Context(), prefix) {
		require.NoError(t, err)
		entries = append(entries, entry)
	}
	return entries
}

// RequireRows lets a TTL have run down by as much as a slow test takes.
func RequireRows(t testing.TB, want, got []table.Row) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		require.Equal(t, want[i].Key, got[i].Key)
		require.Equal(t, string(want[i].Value), string(got[i].Value), want[i].Key)
		require.LessOrEqual(t, got[i].TTL, want[i].TTL, want[i].Key)
		require.GreaterOrEqual(t, got[i].TTL, want[i].TTL-10*time.Minute, want[i].Key)
	}
}

// Numbered returns count entries under prefix, in key order.
func Numbered(prefix string, count, size int) []table.Row {
	entries := make([]table.Row, count)
	for i := range entries {
		key := fmt.Sprintf("%sconfigmaps/default/%06d", prefix, i)
		entries[i] = table.Row{Key: key, Value: []byte(key + strings.Repeat("x", max(size-len(key), 0)))}
	}
	return entries
}

// WriteFile returns the path of a new read-only file.
func WriteFile(t testing.TB, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "snapshot.db")
	require.NoError(t, os.WriteFile(path, content, 0o400))
	return path
}

// WriteSnapshot stores entries at revisions that do not follow their keys.
func WriteSnapshot(t testing.TB, entries []table.Row) string {
	t.Helper()
	order := rand.New(rand.NewPCG(1, 2)).Perm(len(entries))
	return WriteSnapshotAt(t, entries, func(i int) int64 { return int64(order[i]) + 2 })
}

// WriteSnapshotAt stores each entry at the revision given for its index.
func WriteSnapshotAt(t testing.TB, entries []table.Row, revisionOf func(i int) int64) string {
	t.Helper()
	writer, err := etcdfile.NewWriter(t.TempDir())
	require.NoError(t, err)
	defer writer.Close()
	for i, entry := range entries {
		require.NoError(t, writer.Add(entry, revisionOf(i)))
	}
	var content bytes.Buffer
	require.NoError(t, writer.Finish(int64(len(entries))+2, &content))
	return WriteFile(t, content.Bytes())
}

// OpenSnapshot reads a snapshot file until the test ends.
func OpenSnapshot(t testing.TB, path string) *etcdfile.Reader {
	t.Helper()
	reader, err := etcdfile.Open(t.Context(), path, progress.Silent{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, reader.Close()) })
	return reader
}

// OpenSource reads a running etcd, without TLS, until the test ends.
func OpenSource(t testing.TB, url string) *etcdsource.Reader {
	t.Helper()
	reader, err := etcdsource.Open(t.Context(), etcdsource.Config{Endpoints: []string{url}, Security: clientv3.SecureConfig{InsecureTransport: true}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, reader.Close()) })
	return reader
}
