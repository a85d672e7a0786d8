package main

import (
	"archive/tar"
	"encoding/pem"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/crypto/x509roots/fallback/bundle"
)

// streamLayer returns a tar file of what every image needs, and then of root. Closing it ends its goroutine.
func streamLayer(root string) io.ReadCloser {
	reader, writer := io.Pipe()
	go func() {
		archive := tar.NewWriter(writer)
		writer.CloseWithError(errors.Join(addBase(archive), addTree(archive, os.DirFS(root)), archive.Close()))
	}()
	return reader
}

// addBase adds /tmp, and Mozilla's authorities rather than the ones that this machine trusts.
func addBase(archive *tar.Writer) error {
	var authorities []byte
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			authorities = append(authorities, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	for _, header := range []*tar.Header{
		{Name: "tmp/", Mode: 0o1777}, {Name: "etc/", Mode: 0o755}, {Name: "etc/ssl/", Mode: 0o755}, {Name: "etc/ssl/certs/", Mode: 0o755},
		{Name: "etc/ssl/certs/ca-certificates.crt", Mode: 0o644, Size: int64(len(authorities))},
	} {
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
	}
	_, err := archive.Write(authorities)
	return err
}

// addTree leaves out owners, times and the umask, which differ between machines.
func addTree(archive *tar.Writer, tree fs.FS) error {
	return fs.WalkDir(tree, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == "." {
			return err
		}
		if entry.IsDir() {
			return archive.WriteHeader(&tar.Header{Name: path + "/", Mode: 0o755})
		}
		if entry.Type() == fs.ModeSymlink {
			target, err := fs.ReadLink(tree, path)
			return errors.Join(err, archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: path, Linkname: target}))
		}
		contents, err := fs.ReadFile(tree, path)
		if err != nil {
			return err
		}
		if err := archive.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(contents))}); err != nil {
			return err
		}
		_, err = archive.Write(contents)
		return err
	})
}
