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
	"strings"

	"github.com/spannerstore/spannerstore/internal/spool"
)

const (
	// mostLayers allows for a packed snapshot that was packed again on its way.
	mostLayers = 3
	// mostUnpackedBytes is eight times the size above which etcd warns.
	mostUnpackedBytes = 64 << 30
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
func unpack(ctx context.Context, stream io.Reader, layers int) (*os.File, error) {
	buffered := bufio.NewReader(stream)
	header, err := buffered.Peek(headerSize)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, damaged(err)
	case boltSignature.matches(header):
		return copyToFile(ctx, buffered)
	case layers > 0 && gzipSignature.matches(header):
		inner, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, damaged(err)
		}
		return unpack(ctx, inner, layers-1)
	case layers > 0 && zipSignature.matches(header):
		return unzip(ctx, buffered, layers-1)
	case layers < mostLayers:
		return nil, fmt.Errorf("once unpacked, %w", notASnapshot(header))
	default:
		return nil, notASnapshot(header)
	}
}

func unzip(ctx context.Context, stream io.Reader, layers int) (*os.File, error) {
	// The list of members is at the end.
	file, err := copyToFile(ctx, stream)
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
		// macOS adds hidden files to every archive.
		if !member.FileInfo().IsDir() && !strings.HasPrefix(path.Base(member.Name), ".") {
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
	return unpack(ctx, inner, layers)
}

func copyToFile(ctx context.Context, stream io.Reader) (*os.File, error) {
	file, err := spool.CreateUnlinked("")
	if err != nil {
		return nil, spool.Explain(err)
	}
	// Closing the file ends the copy.
	stop := context.AfterFunc(ctx, func() { _ = file.Close() })
	size, err := io.Copy(file, io.LimitReader(stream, mostUnpackedBytes+1))
	if !stop() {
		return nil, ctx.Err()
	}
	var failed *os.PathError
	switch {
	case errors.As(err, &failed) && failed.Path == file.Name():
		err = spool.Explain(err)
	case err != nil:
		err = damaged(err)
	case size > mostUnpackedBytes:
		err = errors.New("it unpacks to more than the limit of 64 GiB; unpack it yourself, and import that file")
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func damaged(err error) error {
	return fmt.Errorf("it is truncated or damaged (%w); copy it again", err)
}
