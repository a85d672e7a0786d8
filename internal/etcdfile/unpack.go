package etcdfile

import (
	"archive/zip"
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/spool"
)

const (
	// startBytes covers a snapshot's first two pages, which say how large it is.
	startBytes = 1 << 20
	// mostUnpackedBytes is eight times the size above which etcd warns.
	mostUnpackedBytes = 64 << 30
	// spareBytes may follow a snapshot's last page. etcd grows its own file 16 MiB ahead.
	spareBytes = 64 << 20
	// mostGzipLayers allows for a compressed export that an upload has compressed again.
	mostGzipLayers = 2
)

var errTooLarge = errors.New("it unpacks to more than the limit of 64 GiB; unpack it yourself, and name that file")

// Packing is a layer around a snapshot.
type Packing string

// The layers that a Reader removes.
const (
	Gzip Packing = "gzip"
	Zip  Packing = "zip"
)

// unpacker remembers the layers that it has removed.
type unpacker struct{ layers []Packing }

// open returns the file at path if that is a snapshot, and otherwise unpacks it to a temporary file.
func (u *unpacker) open(ctx context.Context, path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // The caller names the path.
	}
	header := make([]byte, headerSize)
	_, _ = file.ReadAt(header, 0) // This fails for a pipe, which is then read as a stream.
	if boltSignature.matches(header) {
		return file, nil
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return nil, errors.New("it is a directory; in an etcd data directory, the snapshot is member/snap/db")
	}
	if zipSignature.matches(header) {
		return u.unzip(ctx, file)
	}
	return u.unpack(ctx, file)
}

// unpack copies the snapshot in a stream to a temporary file.
func (u *unpacker) unpack(ctx context.Context, stream io.Reader) (*os.File, error) {
	buffered := bufio.NewReaderSize(stream, startBytes)
	if !startsWith(buffered, zipSignature) {
		return u.copySnapshot(ctx, buffered, "")
	}
	// An archive lists its files at its end, so it cannot be read as a stream.
	archive, err := copyToFile(ctx, buffered, mostUnpackedBytes, errTooLarge)
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	return u.unzip(ctx, archive)
}

func startsWith(stream *bufio.Reader, wanted signature) bool {
	header, _ := stream.Peek(headerSize) // The next read meets the same error.
	return wanted.matches(header)
}

func (u *unpacker) unzip(ctx context.Context, file *os.File) (*os.File, error) {
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return nil, damaged(err)
	}
	// Directories do not count, and neither do the hidden files that macOS adds.
	members := slices.DeleteFunc(archive.File, func(member *zip.File) bool {
		return member.FileInfo().IsDir() || strings.HasPrefix(path.Base(member.Name), ".")
	})
	if len(members) != 1 {
		return nil, fmt.Errorf("it is a zip archive of %d files; unzip it, and name the one that is the snapshot", len(members))
	}
	inner, err := members[0].Open()
	if err != nil {
		return nil, fmt.Errorf("its file cannot be read (%w); unzip it, and name the snapshot", err)
	}
	defer inner.Close()
	u.layers = append(u.layers, Zip)
	return u.copySnapshot(ctx, inner, "once unzipped, ")
}

// copySnapshot writes nothing unless the stream starts as a snapshot, and then little more than the size
// which that states. So a small packed file cannot fill the disk. A refusal begins with preamble.
func (u *unpacker) copySnapshot(ctx context.Context, stream io.Reader, preamble string) (*os.File, error) {
	buffered := bufio.NewReaderSize(stream, startBytes)
	for layers := 0; layers < mostGzipLayers && startsWith(buffered, gzipSignature); layers++ {
		inner, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, damaged(err)
		}
		buffered, preamble = bufio.NewReaderSize(inner, startBytes), "once unpacked, "
		u.layers = append(u.layers, Gzip)
	}
	start, err := buffered.Peek(startBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, damaged(err)
	}
	size, err := statedSize(start)
	if err != nil {
		return nil, fmt.Errorf("%s%w", preamble, err)
	}
	if size > mostUnpackedBytes {
		return nil, errTooLarge
	}
	tooLong := errors.New("it contains far more than the snapshot at its start; unpack it yourself, and name the snapshot's file")
	return copyToFile(ctx, buffered, int64(size)+spareBytes, tooLong)
}

// copyToFile fails with tooLong if the stream has more than mostBytes.
func copyToFile(ctx context.Context, stream io.Reader, mostBytes int64, tooLong error) (*os.File, error) {
	file, err := spool.CreateUnlinked("")
	if err != nil {
		return nil, spool.Explain(err)
	}
	// Closing the file ends the copy.
	stop := context.AfterFunc(ctx, func() { _ = file.Close() })
	size, err := io.Copy(file, io.LimitReader(stream, mostBytes+1))
	if !stop() {
		return nil, ctx.Err()
	}
	switch failed, ofAFile := errors.AsType[*os.PathError](err); {
	case ofAFile && failed.Path == file.Name():
		err = spool.Explain(err)
	case err != nil:
		err = damaged(err)
	case size > mostBytes:
		err = tooLong
	default:
		return file, nil
	}
	return nil, errors.Join(err, file.Close())
}
