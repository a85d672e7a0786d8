package etcdfile_test

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"

	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
)

func TestSnapshotYieldsCurrentKeysOnly(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := etcd.Fill(t)
	revision := etcd.Set(t, "/last", "write")
	saved := etcd.Save(t)

	_, err := etcdfile.Open(t.Context(), etcd.DBPath, progress.Silent{})
	require.ErrorContains(t, err, "a running etcd has locked it")
	etcd.Stop()

	for path, checksummed := range map[string]bool{saved: true, etcd.DBPath: false} {
		reader := etcdtest.OpenSnapshot(t, path)
		require.Equal(t, checksummed, reader.Checksummed())
		require.Equal(t, revision, reader.Revision())
		require.Equal(t, want, etcdtest.Collect(t, reader, "/registry/"))
	}

	// etcd's own file is longer than its pages.
	own, err := os.ReadFile(etcd.DBPath)
	require.NoError(t, err)
	piped, err := etcdfile.Read(t.Context(), "a pipe", bytes.NewReader(own), progress.Silent{})
	require.NoError(t, err)
	require.Equal(t, want, etcdtest.Collect(t, piped, "/registry/"))
	require.NoError(t, piped.Close())

	bumped := etcdtest.Start(t, etcdtest.Restored(t, saved, 1000))
	reader := etcdtest.OpenSnapshot(t, bumped.Save(t))
	require.Equal(t, revision+1000, reader.Revision())
	require.Equal(t, want, etcdtest.Collect(t, reader, "/registry/"))
}

func TestSourcesReadAcrossPages(t *testing.T) {
	// More than two pages of a list, and two transactions of a temporary file.
	want := etcdtest.Numbered("/registry/", 2001, 50)
	path := etcdtest.WriteSnapshot(t, slices.Concat(etcdtest.Numbered("/a/", 3, 50), want, etcdtest.Numbered("/z/", 3, 50)))
	require.Equal(t, want, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, path), "/registry/"))

	etcd := etcdtest.Start(t, etcdtest.Restored(t, path, 0))
	require.Equal(t, want, etcdtest.Collect(t, etcdtest.OpenSource(t, etcd.URL), "/registry/"))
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
	want := etcd.Fill(t)
	saved, err := os.ReadFile(etcd.Save(t))
	require.NoError(t, err)
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)

	for name, content := range map[string][]byte{
		"plain":         saved,
		"Gardener":      gzipped(t, saved),
		"gzip twice":    gzipped(t, gzipped(t, saved)),
		"zip of a gzip": zipped(t, map[string][]byte{"snapshot.db.gz": gzipped(t, saved)}),
		"k3s":           zipped(t, map[string][]byte{"etcd-snapshot-server-1767225600": saved}),
		"macOS":         zipped(t, map[string][]byte{"backup/": nil, "backup/snapshot.db": saved, "__MACOSX/backup/._snapshot.db": []byte("attributes")}),
		"stored":        stored(t, saved),
		"gzip in parts": append(gzipped(t, saved[:100]), gzipped(t, saved[100:])...),
	} {
		streamed, err := etcdfile.Read(t.Context(), name, iotest.HalfReader(bytes.NewReader(content)), progress.Silent{})
		require.NoError(t, err)
		for _, reader := range []*etcdfile.Reader{streamed, etcdtest.OpenSnapshot(t, etcdtest.WriteFile(t, content))} {
			require.True(t, reader.Checksummed(), name)
			require.Equal(t, want, etcdtest.Collect(t, reader, "/registry/"), name)
		}
		left, err := os.ReadDir(scratch)
		require.NoError(t, err)
		require.Empty(t, left, "a killed import would leave a copy of the Secrets behind")
		require.NoError(t, streamed.Close())
	}
}

// stored returns a zip archive that does not compress its one file.
func stored(t *testing.T, content []byte) []byte {
	t.Helper()
	var buffer bytes.Buffer
	archive := zip.NewWriter(&buffer)
	member, err := archive.CreateHeader(&zip.FileHeader{Name: "snapshot.db", Method: zip.Store})
	require.NoError(t, err)
	_, err = member.Write(content)
	require.NoError(t, errors.Join(err, archive.Close()))
	return buffer.Bytes()
}

func TestWhatDoesNotStartAsASnapshotIsNeverWrittenOut(t *testing.T) {
	good, err := os.ReadFile(etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", 1, 50)))
	require.NoError(t, err)
	zeros := make([]byte, 2<<20)
	onlySignature := slices.Concat(good[:24], zeros)
	paths := map[string]string{}
	for name, content := range map[string][]byte{
		"gzip of bbolt's signature": gzipped(t, onlySignature),
		"zip of bbolt's signature":  zipped(t, map[string][]byte{"a": onlySignature}),
		"gzip of zip's signature":   gzipped(t, slices.Concat([]byte("PK\x03\x04"), zeros)),
		"gzip of a zip of zeros":    gzipped(t, stored(t, zeros)),
		"zip of a zip of zeros":     zipped(t, map[string][]byte{"a": stored(t, zeros)}),
		"gzip of a gzip of zeros":   gzipped(t, gzipped(t, zeros)),
		"zip of hidden files":       zipped(t, map[string][]byte{".a": good}),
	} {
		paths[name] = etcdtest.WriteFile(t, content)
	}
	paths["bbolt's signature"] = etcdtest.WriteFile(t, onlySignature)
	// Any attempt to write there gives another error.
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "absent"))

	const cause = "not an etcd snapshot|truncated or damaged|outer packing|archive of 0 files"
	for name, path := range paths {
		_, err := etcdfile.Open(t.Context(), path, progress.Silent{})
		assert.Regexp(t, cause, err, name)
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		// A piped archive is saved as it comes, since its list of files is at its end.
		if !strings.HasPrefix(name, "zip") {
			_, err = etcdfile.Read(t.Context(), "a pipe", bytes.NewReader(content), progress.Silent{})
			assert.Regexp(t, cause, err, name+", piped")
		}
	}
}

func TestUnpackingEndsNearTheSizeThatTheSnapshotStates(t *testing.T) {
	good, err := os.ReadFile(etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", 1, 50)))
	require.NoError(t, err)
	rest := &io.LimitedReader{R: endless{func() {}}, N: 200 << 20}
	_, err = etcdfile.Read(t.Context(), "a pipe", io.MultiReader(bytes.NewReader(good), rest), progress.Silent{})
	require.Greater(t, rest.N, int64(130<<20))
	require.ErrorContains(t, err, "far more than the snapshot at its start")

	padded := zipped(t, map[string][]byte{"a": append(good, make([]byte, 65<<20)...)})
	_, err = etcdfile.Read(t.Context(), "a pipe", bytes.NewReader(padded), progress.Silent{})
	require.ErrorContains(t, err, "far more than the snapshot at its start")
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
	good, err := os.ReadFile(etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", 100, 1000)))
	require.NoError(t, err)
	page := os.Getpagesize()
	bare := good[:len(good)-32]
	compressed := gzipped(t, good)
	flipped := bytes.Clone(good)
	flipped[len(good)/2] ^= 1
	// Every page that contains this object is lost, and no checksum shows it.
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
		"empty":                   {nil, "it is empty"},
		"text":                    {[]byte("apiVersion: v1\n"), "not an etcd snapshot"},
		"cut in the header":       {good[:100], "truncated"},
		"cut after one page":      {good[:page+1], "truncated"},
		"cut at a page":           {good[:4*page], "truncated: it has"},
		"cut like a checksum":     {good[:4*page+32], "truncated: it has"},
		"cut in the checksum":     {good[:len(good)-1], "truncated"},
		"newline added":           {append(bytes.Clone(good), '\n'), "bytes added"},
		"one bit flipped":         {flipped, "checksum does not match"},
		"pages lost":              {holed, "damaged"},
		"gzip, cut":               {compressed[:len(compressed)-4], "truncated or damaged"},
		"gzip of a cut file":      {gzipped(t, good[:4*page]), "truncated: it has"},
		"zip, cut":                {zipped(t, map[string][]byte{"a": good})[:1000], "truncated or damaged"},
		"zip of two":              {zipped(t, map[string][]byte{"a": good, "b": good}), "zip archive of 2 files"},
		"packed without end":      {gzipped(t, gzipped(t, gzipped(t, compressed))), "remove the outer packing"},
		"gzip of a zip":           {gzipped(t, stored(t, good)), "remove the outer packing"},
		"gzip, cut in the middle": {compressed[:len(compressed)/2], "truncated or damaged"},
		"Gardener's delta":        {gzipped(t, []byte(`[{"etcdEvent":{}}]`)), "delta snapshots"},
		"tar":                     {tarred(t, good), "tar -xf"},
		"tar.gz":                  {gzipped(t, tarred(t, good)), "once unpacked, it is a tar archive"},
		"other bbolt": {edited(t, nil, func(tx *bolt.Tx) error {
			_, err := tx.CreateBucket([]byte("containers"))
			return err
		}), "another program's"},
		"future etcd": {edited(t, bare, func(tx *bolt.Tx) error {
			return tx.Bucket(etcdschema.Meta.Name()).Put(etcdschema.MetaStorageVersionName, []byte("3.8.0"))
		}), "from etcd 3.8"},
	} {
		t.Run(name, func(t *testing.T) {
			path := etcdtest.WriteFile(t, test.content)
			_, err := etcdfile.Open(t.Context(), path, progress.Silent{})
			require.ErrorContains(t, err, test.want)
			require.ErrorContains(t, err, path)
		})
	}
	for path, want := range map[string]string{
		t.TempDir():                        "member/snap/db",
		filepath.Join(t.TempDir(), "none"): "no such file",
		os.DevNull:                         "it is empty",
	} {
		_, err := etcdfile.Open(t.Context(), path, progress.Silent{})
		require.ErrorContains(t, err, want)
	}
}

func TestEntriesThatShareARevisionAllSurvive(t *testing.T) {
	want := etcdtest.Numbered("/registry/", 2, 50)
	path := etcdtest.WriteSnapshotAt(t, want, func(int) int64 { return 3 })
	require.Equal(t, want, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, path), "/"))
}

// endless is a stream that interrupts its reader, and goes on.
type endless struct{ interrupt context.CancelFunc }

func (e endless) Read(p []byte) (int, error) {
	e.interrupt()
	return len(p), nil
}

func TestInterruptionEndsTheCopyOfAStream(t *testing.T) {
	start, err := os.ReadFile(etcdtest.WriteSnapshot(t, etcdtest.Numbered("/registry/", 1, 50)))
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err = etcdfile.Read(ctx, "a pipe", io.MultiReader(bytes.NewReader(start), endless{cancel}), progress.Silent{})
	require.ErrorIs(t, err, context.Canceled)
}
