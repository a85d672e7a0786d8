package transfer

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"

	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

// fillEtcd leaves etcd with history, deleted keys and leases, and returns what
// is current under /registry/.
func fillEtcd(t *testing.T, etcd *etcdtest.Server) []Entry {
	t.Helper()
	remove := func(key string) int64 {
		response, err := etcd.Delete(t.Context(), key)
		require.NoError(t, err)
		return response.Header.Revision
	}
	etcd.Set(t, "/registry/pods/default/compacted-away", "gone")
	_, err := etcd.Compact(t.Context(), remove("/registry/pods/default/compacted-away"), clientv3.WithCompactPhysical())
	require.NoError(t, err)

	etcd.Set(t, "compact_rev_key", "3")
	etcd.Set(t, "/registry-other/pods/default/web", "another cluster")
	etcd.Set(t, "/registry/secrets/default/token", "k8s:enc:aescbc:v1:key1:\x00\xff\r\n")
	etcd.Set(t, "/registry/pods/default/web", "old")
	etcd.Set(t, "/registry/pods/default/web", "new")
	etcd.Set(t, "/registry/pods/default/deleted", "gone")
	remove("/registry/pods/default/deleted")
	etcd.Set(t, "/registry/pods/default/reborn", "first life", etcd.Expiring(t, time.Hour))
	remove("/registry/pods/default/reborn")
	etcd.Set(t, "/registry/pods/default/reborn", "second life")
	etcd.Set(t, "/registry/events/default/started", "event", etcd.Expiring(t, time.Hour))
	_, err = etcd.Txn(t.Context()).Then(clientv3.OpPut("/registry/empty", ""), clientv3.OpPut("/registry/\xff", "not UTF-8")).Commit()
	require.NoError(t, err)
	return []Entry{
		{Key: "/registry/empty"},
		{Key: "/registry/events/default/started", Value: []byte("event"), TTL: time.Hour},
		{Key: "/registry/pods/default/reborn", Value: []byte("second life")},
		{Key: "/registry/pods/default/web", Value: []byte("new")},
		{Key: "/registry/secrets/default/token", Value: []byte("k8s:enc:aescbc:v1:key1:\x00\xff\r\n")},
		{Key: "/registry/\xff", Value: []byte("not UTF-8")},
	}
}

func collect(t testing.TB, source Source, prefix string) []Entry {
	t.Helper()
	var entries []Entry
	for entry, err := range source.Entries(t.Context(), prefix) {
		require.NoError(t, err)
		entries = append(entries, entry)
	}
	return entries
}

// requireEntries lets a TTL have run down by as much as a slow test takes.
func requireEntries(t testing.TB, want, got []Entry) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		require.Equal(t, want[i].Key, got[i].Key)
		require.Equal(t, string(want[i].Value), string(got[i].Value), want[i].Key)
		require.LessOrEqual(t, got[i].TTL, want[i].TTL, want[i].Key)
		require.GreaterOrEqual(t, got[i].TTL, want[i].TTL-10*time.Minute, want[i].Key)
	}
}

func openSnapshot(t testing.TB, path string) *SnapshotReader {
	t.Helper()
	reader, err := OpenSnapshot(t.Context(), path, Silent{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, reader.Close()) })
	return reader
}

func writeFile(t testing.TB, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "snapshot.db")
	require.NoError(t, os.WriteFile(path, content, 0o400))
	return path
}

func TestSnapshotYieldsCurrentKeysOnly(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := fillEtcd(t, etcd)
	revision := etcd.Set(t, "/last", "write")
	saved := etcd.Save(t)

	_, err := OpenSnapshot(t.Context(), etcd.DBPath, Silent{})
	require.ErrorContains(t, err, "a running etcd holds it")
	etcd.Stop()

	for path, checksummed := range map[string]bool{saved: true, etcd.DBPath: false} {
		reader := openSnapshot(t, path)
		require.Equal(t, checksummed, reader.Checksummed())
		require.Equal(t, revision, reader.Revision())
		require.Equal(t, want, collect(t, reader, "/registry/"))
	}

	bumped := etcdtest.Start(t, etcdtest.Restored(t, saved, 1000))
	reader := openSnapshot(t, bumped.Save(t))
	require.Equal(t, revision+1000, reader.Revision())
	require.Equal(t, want, collect(t, reader, "/registry/"))
}

// numbered returns count entries under prefix, in key order.
func numbered(prefix string, count, size int) []Entry {
	entries := make([]Entry, count)
	for i := range entries {
		key := fmt.Sprintf("%sconfigmaps/default/%06d", prefix, i)
		entries[i] = Entry{Key: key, Value: []byte(key + strings.Repeat("x", max(size-len(key), 0)))}
	}
	return entries
}

// writeSnapshot stores entries at revisions that do not follow their keys.
func writeSnapshot(t testing.TB, entries []Entry) string {
	t.Helper()
	order := rand.New(rand.NewPCG(1, 2)).Perm(len(entries))
	return writeSnapshotAt(t, entries, func(i int) int64 { return int64(order[i]) + 2 })
}

func writeSnapshotAt(t testing.TB, entries []Entry, revisionOf func(i int) int64) string {
	t.Helper()
	writer, err := createSnapshot(t.TempDir())
	require.NoError(t, err)
	defer writer.discard()
	for i, entry := range entries {
		require.NoError(t, writer.add(entry, revisionOf(i)))
	}
	var content bytes.Buffer
	require.NoError(t, writer.finish(int64(len(entries))+2, &content))
	return writeFile(t, content.Bytes())
}

func TestSourcesReadAcrossPages(t *testing.T) {
	want := numbered("/registry/", 2*max(pageSize, batchWrites)+1, 50)
	path := writeSnapshot(t, slices.Concat(numbered("/a/", 3, 50), want, numbered("/z/", 3, 50)))
	require.Equal(t, want, collect(t, openSnapshot(t, path), "/registry/"))

	etcd := etcdtest.Start(t, etcdtest.Restored(t, path, 0))
	require.Equal(t, want, collect(t, openEtcd(t, etcd.URL, plainText), "/registry/"))
}

func gzipped(t *testing.T, content []byte) []byte {
	t.Helper()
	var buffer bytes.Buffer
	compressor := gzip.NewWriter(&buffer)
	_, err := compressor.Write(content)
	require.NoError(t, errors.Join(err, compressor.Close()))
	return buffer.Bytes()
}

func zipped(t *testing.T, members map[string][]byte) []byte {
	t.Helper()
	var buffer bytes.Buffer
	archive := zip.NewWriter(&buffer)
	for name, content := range members {
		member, err := archive.Create(name)
		require.NoError(t, err)
		_, err = member.Write(content)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return buffer.Bytes()
}

func tarred(t *testing.T, content []byte) []byte {
	t.Helper()
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	require.NoError(t, archive.WriteHeader(&tar.Header{Name: "snapshot.db", Size: int64(len(content))}))
	_, err := archive.Write(content)
	require.NoError(t, errors.Join(err, archive.Close()))
	return buffer.Bytes()
}

func TestPackedAndStreamedSnapshotsReadAlike(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := fillEtcd(t, etcd)
	saved, err := os.ReadFile(etcd.Save(t))
	require.NoError(t, err)
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)

	for name, content := range map[string][]byte{
		"plain":         saved,
		"Gardener":      gzipped(t, saved),
		"k3s":           zipped(t, map[string][]byte{"etcd-snapshot-server-1767225600": saved}),
		"macOS":         zipped(t, map[string][]byte{"backup/": nil, "backup/snapshot.db": saved, "__MACOSX/backup/._snapshot.db": []byte("attributes")}),
		"packed twice":  gzipped(t, zipped(t, map[string][]byte{"snapshot.db": saved})),
		"gzip in parts": append(gzipped(t, saved[:100]), gzipped(t, saved[100:])...),
	} {
		streamed, err := ReadSnapshot(t.Context(), name, iotest.HalfReader(bytes.NewReader(content)), Silent{})
		require.NoError(t, err)
		for _, reader := range []*SnapshotReader{streamed, openSnapshot(t, writeFile(t, content))} {
			require.True(t, reader.Checksummed(), name)
			require.Equal(t, want, collect(t, reader, "/registry/"), name)
		}
		left, err := os.ReadDir(scratch)
		require.NoError(t, err)
		require.Empty(t, left, "a killed import would leave a copy of the Secrets behind")
		require.NoError(t, streamed.Close())
	}
}

func TestKeyBeyondBoltsLimitMattersOnlyIfItIsImported(t *testing.T) {
	etcd, long := etcdtest.Start(t), strings.Repeat("k", 40_000)
	want := fillEtcd(t, etcd)
	etcd.Set(t, "/registry/clusterroles/"+long, "deleted")
	etcd.Set(t, "/long/"+long+"-kept", "live")
	etcd.Set(t, "/long/"+long+"-gone", "deleted")
	for _, key := range []string{"/registry/clusterroles/" + long, "/long/" + long + "-gone"} {
		_, err := etcd.Delete(t.Context(), key)
		require.NoError(t, err)
	}
	source, store := openSnapshot(t, etcd.Save(t)), newFakeStore(t)

	_, err := Import(t.Context(), store, source, everything)
	require.ErrorContains(t, err, `the key of 40011 bytes that starts with "/long/kkk`)
	require.Less(t, len(err.Error()), 500)
	_, err = Import(t.Context(), store, source, registry)
	require.NoError(t, err)
	requireEntries(t, want, stored(t, store))
}

// edited returns the bbolt database in content after edit, without a checksum.
func edited(t *testing.T, content []byte, edit func(*bolt.Tx) error) []byte {
	t.Helper()
	path := filepath.Join(t.TempDir(), "edited.db")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	db, err := bolt.Open(path, 0o600, &bolt.Options{NoSync: true})
	require.NoError(t, err)
	require.NoError(t, db.Update(edit))
	require.NoError(t, db.Close())
	content, err = os.ReadFile(path)
	require.NoError(t, err)
	return content
}

func TestBadFilesAreRefusedByCause(t *testing.T) {
	good, err := os.ReadFile(writeSnapshot(t, numbered("/registry/", 100, 1000)))
	require.NoError(t, err)
	page := os.Getpagesize()
	bare := good[:len(good)-32]
	compressed := gzipped(t, good)
	flipped := bytes.Clone(good)
	flipped[len(good)/2] ^= 1
	// Every page that holds this object is lost, and no checksum shows it.
	holed := bytes.Clone(bare)
	for start := 0; start < len(holed); start += page {
		if bytes.Contains(holed[start:start+page], []byte("/000050")) {
			clear(holed[start : start+page])
		}
	}

	for name, test := range map[string]struct {
		content []byte
		want    string
	}{
		"empty":               {nil, "it is empty"},
		"text":                {[]byte("apiVersion: v1\n"), "not an etcd snapshot"},
		"cut in the header":   {good[:100], "truncated"},
		"cut after one page":  {good[:page+1], "truncated"},
		"cut at a page":       {good[:4*page], "truncated: it has"},
		"cut like a checksum": {good[:4*page+32], "truncated: it has"},
		"cut in the checksum": {good[:len(good)-1], "truncated"},
		"newline added":       {append(bytes.Clone(good), '\n'), "bytes added"},
		"one bit flipped":     {flipped, "checksum does not match"},
		"pages lost":          {holed, "damaged"},
		"gzip, cut":           {compressed[:len(compressed)-4], "truncated or damaged"},
		"gzip of a cut file":  {gzipped(t, good[:4*page]), "truncated: it has"},
		"zip, cut":            {zipped(t, map[string][]byte{"a": good})[:1000], "truncated or damaged"},
		"zip of two":          {zipped(t, map[string][]byte{"a": good, "b": good}), "zip archive of 2 files"},
		"packed without end":  {gzipped(t, gzipped(t, gzipped(t, compressed))), "not an etcd snapshot"},
		"Gardener's delta":    {gzipped(t, []byte(`[{"etcdEvent":{}}]`)), "delta snapshots"},
		"tar":                 {tarred(t, good), "tar -xf"},
		"tar.gz":              {gzipped(t, tarred(t, good)), "once unpacked, it is a tar archive"},
		"other bbolt": {edited(t, nil, func(tx *bolt.Tx) error {
			_, err := tx.CreateBucket([]byte("containers"))
			return err
		}), "another program's"},
		"future etcd": {edited(t, bare, func(tx *bolt.Tx) error {
			return tx.Bucket(etcdschema.Meta.Name()).Put(etcdschema.MetaStorageVersionName, []byte("3.8.0"))
		}), "from etcd 3.8"},
	} {
		t.Run(name, func(t *testing.T) {
			path := writeFile(t, test.content)
			_, err := OpenSnapshot(t.Context(), path, Silent{})
			require.ErrorContains(t, err, test.want)
			require.ErrorContains(t, err, path)
		})
	}
	for path, want := range map[string]string{
		t.TempDir():                        "member/snap/db",
		filepath.Join(t.TempDir(), "none"): "no such file",
		os.DevNull:                         "it is empty",
	} {
		_, err := OpenSnapshot(t.Context(), path, Silent{})
		require.ErrorContains(t, err, want)
	}
}
