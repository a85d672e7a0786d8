package etcdfile

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	etcdversion "go.etcd.io/etcd/api/v3/version"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
)

const (
	// sectorSize divides every bbolt page size, so what is left of a file's size
	// tells whether a checksum follows the last page. etcdutl uses the same rule.
	sectorSize = 512
	// lockTimeout is how long to wait for another process to release the file.
	lockTimeout = time.Second
	// headerSize covers every signature below.
	headerSize = 512
)

// signature is a run of bytes that identifies a file format.
type signature struct {
	offset int
	magic  string
}

func (s signature) matches(header []byte) bool {
	return len(header) >= s.offset && bytes.HasPrefix(header[s.offset:], []byte(s.magic))
}

var boltSignature = signature{16, "\xed\xda\x0c\xed"}

// lookalikes are the files that people take for a snapshot, with what to tell them.
var lookalikes = []struct {
	signature
	advice string
}{
	{signature{0, "\x28\xb5\x2f\xfd"}, "it is compressed with zstd; unpack it with unzstd first"},
	{signature{0, "\xfd7zXZ\x00"}, "it is compressed with xz; unpack it with unxz first"},
	{signature{0, "BZh"}, "it is compressed with bzip2; unpack it with bunzip2 first"},
	{signature{257, "ustar"}, "it is a tar archive; unpack it with tar -xf first"},
	{signature{0, "SQLite format 3"}, "it is a SQLite database; if it is kine's, run kine on it and import with --from-etcd"},
	{signature{0, `[{"etcdEvent"`}, "it is one of Gardener's delta snapshots; import a full one, whose name starts with Full"},
	{signature{0, "\xff\xfe"}, "it is UTF-16 text, which PowerShell's > makes of any file; copy the snapshot again, byte for byte"},
}

// openSnapshotFile opens an etcd database for reading, once it has ruled out
// the damage that bbolt would answer with a crash. It takes ownership of the
// file, and reports whether that ends in a checksum, which then matched.
func openSnapshotFile(file *os.File) (db *bolt.DB, checksummed bool, err error) {
	info, err := file.Stat()
	if err != nil {
		return nil, false, errors.Join(err, file.Close())
	}
	size := info.Size()
	db, err = bolt.Open(file.Name(), 0, &bolt.Options{
		ReadOnly: true,
		Timeout:  lockTimeout,
		OpenFile: func(string, int, os.FileMode) (*os.File, error) { return file, nil },
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, false, errors.New("a running etcd holds it; use etcdctl snapshot save, or import with --from-etcd")
	}
	if err != nil {
		return nil, false, fmt.Errorf("it is truncated or damaged: %w", err)
	}
	checksummed = size%sectorSize == sha256.Size
	err = readSnapshot(db, func(tx *bolt.Tx) error {
		switch {
		case size < tx.Size():
			return fmt.Errorf("it is truncated: it has %d bytes of at least %d; copy it again", size, tx.Size())
		case checksummed:
			if err := verifyChecksum(io.NewSectionReader(file, 0, size), size); err != nil {
				return err
			}
		case size%sectorSize != 0:
			return errors.New("it is truncated, or has bytes added: it ends neither in a whole page nor in a whole checksum; copy it again, byte for byte")
		}
		return checkEtcdLayout(tx)
	})
	if err != nil {
		return nil, false, errors.Join(err, db.Close())
	}
	return db, checksummed, nil
}

// notASnapshot says what a file with this header is instead.
func notASnapshot(header []byte) error {
	if len(header) == 0 {
		return errors.New("it is empty")
	}
	for _, lookalike := range lookalikes {
		if lookalike.matches(header) {
			return errors.New(lookalike.advice)
		}
	}
	return errors.New("it is not an etcd snapshot; take one with etcdctl snapshot save, or copy member/snap/db")
}

func verifyChecksum(file io.Reader, size int64) error {
	hash := sha256.New()
	if _, err := io.CopyN(hash, file, size-sha256.Size); err != nil {
		return err
	}
	recorded, err := io.ReadAll(file)
	if err != nil {
		return err
	}
	if !bytes.Equal(hash.Sum(nil), recorded) {
		return errors.New("it is damaged: its SHA-256 checksum does not match; copy it again, or take a new snapshot")
	}
	return nil
}

func checkEtcdLayout(tx *bolt.Tx) error {
	if tx.Bucket(etcdschema.Key.Name()) == nil || tx.Bucket(etcdschema.Meta.Name()) == nil {
		return errors.New("it is not an etcd snapshot, but another program's bbolt database")
	}
	// Files from before etcd 3.6 record no version.
	if version := etcdschema.ReadStorageVersionFromSnapshot(tx); version != nil && etcdversion.V3_7.LessThan(*version) {
		return fmt.Errorf("it is from etcd %d.%d, and only the formats up to 3.7 are known; import with --from-etcd", version.Major, version.Minor)
	}
	return nil
}
