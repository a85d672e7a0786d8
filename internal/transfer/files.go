package transfer

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/spannerstore/spannerstore/internal/etcdfile"
)

// checkReplaceable refuses a link or a device, which a rename would replace and not write to. It also refuses a file that is no earlier export.
func checkReplaceable(path string) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is a directory, a link or a device; name a plain file, or - for standard output, or add --keep to export into a directory")
	}
	if file, err := os.Open(path); err == nil {
		defer file.Close()
		if info, err := file.Stat(); err == nil && info.Size() > 0 && !etcdfile.StartsAsSnapshot(file) {
			return errors.New("a file of that name exists, and is no export; choose another name, or remove it")
		}
	}
	_, err := os.Stat(filepath.Dir(path))
	return errors.Unwrap(err) // The caller names the path.
}

// replaceFile makes path a file that only its owner can read, whole or not at all.
// Unless check is nil, it is given the new file before that takes the name.
func replaceFile(path string, write func(io.Writer) error, check func(path string) error) error {
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".partial-")
	if err != nil {
		return errors.Unwrap(err) // The temporary name would only confuse.
	}
	defer os.Remove(file.Name())
	if err := errors.Join(write(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	if check != nil {
		if err := check(file.Name()); err != nil {
			return err
		}
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	directory, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

// meteredWriter counts bytes, and lets a context end a long copy.
type meteredWriter struct {
	ctx   context.Context
	out   io.Writer
	bytes int64
}

func (w *meteredWriter) Write(p []byte) (int, error) {
	if err := w.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := w.out.Write(p)
	w.bytes += int64(n)
	return n, err
}
