package etcdfile

import (
	"archive/zip"
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/spannerstore/spannerstore/internal/spool"
)

const (
	// mostLayers allows for a packed snapshot that was packed again on its way.
	mostLayers = 3
	// mostUnpackedBytes is eight times the size above which etcd warns.
	mostUnpackedBytes = 64 << 30
	// spareBytes may follow a snapshot's last page. etcd grows its own file 16 MiB ahead.
	spareBytes = 64 << 20
)

var (
	gzipSignature = signature{0, "\x1f\x8b"}
	zipSignature  = signature{0, "PK\x03\x04"}
)

// openUnpacked returns the bbolt file at path, or an unlinked copy of the one that it holds.
func openUnpacked(ctx context.Context, path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // The caller names the path.
	}
	// A pipe cannot be read at an offset, and is copied like a packed file.
	header := make([]byte, headerSize)
	if n, _ := file.ReadAt(header, 0); boltSignature.matches(header[:n]) {
		return file, nil
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return nil, errors.New("it is a directory; in an etcd data directory, the file to import is member/snap/db")
	}
	return unpack(ctx, file, mostLayers)
}

// unpack copies the bbolt file in a stream to an unlinked file. It goes by content, not by name.
// It writes nothing unless the stream starts as a snapshot, and then little more than that says it has.
func unpack(ctx context.Context, stream io.Reader, layers int) (*os.File, error) {
	start, err := io.ReadAll(io.LimitReader(stream, startBytes))
	if err != nil {
		return nil, damaged(err)
	}
	size, err := statedSize(start, layers)
	if err != nil {
		return nil, err
	}
	if size > mostUnpackedBytes {
		return nil, errors.New("it unpacks to more than the limit of 64 GiB; unpack it yourself, and import that file")
	}
	return copyInnermost(ctx, io.MultiReader(bytes.NewReader(start), stream), layers, int64(size)+spareBytes)
}

func copyInnermost(ctx context.Context, stream io.Reader, layers int, mostBytes int64) (*os.File, error) {
	buffered := bufio.NewReader(stream)
	header, err := buffered.Peek(headerSize)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, damaged(err)
	case layers > 0 && gzipSignature.matches(header):
		inner, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, damaged(err)
		}
		return copyInnermost(ctx, inner, layers-1, mostBytes)
	case layers > 0 && zipSignature.matches(header):
		return unzip(ctx, buffered, layers-1, mostBytes)
	default:
		return copyToFile(ctx, buffered, mostBytes)
	}
}

func unzip(ctx context.Context, stream io.Reader, layers int, mostBytes int64) (*os.File, error) {
	// The list of members is at the end.
	file, err := copyToFile(ctx, stream, mostBytes)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return nil, damaged(err)
	}
	var members []*zip.File
	for _, member := range archive.File {
		if mayBeSnapshot(member.Name) {
			members = append(members, member)
		}
	}
	if len(members) != 1 {
		return nil, fmt.Errorf("it is a zip archive of %d files; unzip it, and import the one that is the snapshot", len(members))
	}
	inner, err := members[0].Open()
	if err != nil {
		return nil, damaged(err)
	}
	defer inner.Close()
	return copyInnermost(ctx, inner, layers, mostBytes)
}

// mayBeSnapshot is false for a zip archive's directories, and for the hidden files that macOS adds.
func mayBeSnapshot(member string) bool {
	return !strings.HasSuffix(member, "/") && !strings.HasPrefix(path.Base(member), ".")
}

func copyToFile(ctx context.Context, stream io.Reader, mostBytes int64) (*os.File, error) {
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
	var failed *os.PathError
	switch {
	case errors.As(err, &failed) && failed.Path == file.Name():
		err = spool.Explain(err)
	case err != nil:
		err = damaged(err)
	case size > mostBytes:
		err = errors.New("it holds far more than the snapshot at its start; unpack it yourself, and import the snapshot's file")
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func damaged(err error) error {
	return fmt.Errorf("it is truncated or damaged (%w); copy it again", err)
}
