package etcdfile

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"

	bolt "go.etcd.io/bbolt"
	etcdversion "go.etcd.io/etcd/api/v3/version"
	etcdschema "go.etcd.io/etcd/server/v3/storage/schema"
)

const (
	// sectorSize divides every bbolt page size, so what is left of a file's size
	// tells whether a checksum follows the last page. etcdutl uses the same rule.
	sectorSize = 512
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

var (
	boltSignature = signature{16, "\xed\xda\x0c\xed"}
	gzipSignature = signature{0, "\x1f\x8b"}
	zipSignature  = signature{0, "PK\x03\x04"}
)

// lookalikes are the files that people take for a snapshot, with what to tell them.
var lookalikes = []struct {
	signature
	advice string
}{
	{gzipSignature, "it is still compressed with gzip; remove the outer packing first"},
	{zipSignature, "it is still a zip archive; remove the outer packing first"},
	{signature{0, "\x28\xb5\x2f\xfd"}, "it is compressed with zstd; unpack it with unzstd first"},
	{signature{0, "\xfd7zXZ\x00"}, "it is compressed with xz; unpack it with unxz first"},
	{signature{0, "BZh"}, "it is compressed with bzip2; unpack it with bunzip2 first"},
	{signature{257, "ustar"}, "it is a tar archive; unpack it with tar -xf first"},
	{signature{0, "SQLite format 3"}, "it is a SQLite database; if it is kine's, run kine on it and import with --from-etcd"},
	{signature{0, `[{"etcdEvent"`}, "it is one of Gardener's delta snapshots; import a full one, whose name starts with Full"},
	{signature{0, "\xff\xfe"}, "it is UTF-16 text, which PowerShell's > makes of any file; copy the snapshot again, byte for byte"},
}

// boltMeta begins each of a bbolt file's first two pages. bbolt can read it only from a whole file.
type boltMeta struct {
	_        [24]byte
	PageSize uint32
	_        [28]byte
	Pages    uint64
	_        [8]byte
	Checksum uint64
}

// statedSize returns the size that a snapshot's start gives, or says what the file is instead.
func statedSize(start []byte) (size uint64, err error) {
	if !boltSignature.matches(start) {
		return 0, notASnapshot(start)
	}
	// As in bbolt, one of the two pages may be damaged.
	for range 2 {
		var meta boltMeta
		length, err := binary.Decode(start, binary.LittleEndian, &meta)
		if err != nil {
			break
		}
		hash := fnv.New64a()
		hash.Write(start[boltSignature.offset : length-hash.Size()])
		if hash.Sum64() == meta.Checksum {
			size = max(size, meta.Pages*uint64(meta.PageSize))
		}
		start = start[min(int(meta.PageSize), len(start)):]
	}
	if size == 0 {
		return 0, damaged(errors.New("its first pages are not valid"))
	}
	return size, nil
}

func notASnapshot(header []byte) error {
	if len(header) == 0 {
		return errors.New("it is empty")
	}
	for _, lookalike := range lookalikes {
		if lookalike.matches(header) {
			return errors.New(lookalike.advice)
		}
	}
	return errors.New("it is not an etcd snapshot; take one with spannerstore export or etcdctl snapshot save, or copy member/snap/db")
}

func damaged(err error) error {
	return fmt.Errorf("it is truncated or damaged (%w); copy it again", err)
}

// checkSize refuses a file that has lost or gained bytes, and reports whether it ends in a checksum.
func checkSize(file *os.File, statedSize int64) (checksummed bool, err error) {
	size, err := file.Seek(0, io.SeekEnd)
	switch {
	case err != nil:
		return false, err
	case size < statedSize:
		return false, fmt.Errorf("it is truncated: it has %d bytes of at least %d; copy it again", size, statedSize)
	case size%sectorSize == 0:
		return false, nil
	case size%sectorSize != sha256.Size:
		return false, errors.New("it is truncated, or has bytes added: it ends neither in a whole page nor in a whole checksum; copy it again, byte for byte")
	}
	return true, nil
}

func checkHash(ctx context.Context, file *os.File) error {
	const step = 64 << 20
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	end := size - sha256.Size
	hash, recorded := sha256.New(), make([]byte, sha256.Size)
	for at := int64(0); at < end; at += step {
		_, err := io.Copy(hash, io.NewSectionReader(file, at, min(step, end-at)))
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
	}
	if _, err := file.ReadAt(recorded, end); err != nil {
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

// hasMembers tells the file of an etcd that was restored from an export from the export itself.
func hasMembers(tx *bolt.Tx) bool {
	members := tx.Bucket(etcdschema.Members.Name())
	return members != nil && members.Stats().KeyN > 0
}

// StartsAsSnapshot reports whether a stream begins as one does, packed with gzip or not.
func StartsAsSnapshot(stream io.Reader) bool {
	buffered := bufio.NewReader(stream)
	if startsWith(buffered, gzipSignature) {
		inner, err := gzip.NewReader(buffered)
		return err == nil && startsWith(bufio.NewReader(inner), boltSignature)
	}
	return startsWith(buffered, boltSignature)
}
