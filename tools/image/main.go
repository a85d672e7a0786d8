// Command image packs directories into a container image for several platforms, with no
// daemon and no base image. It writes an OCI layout, and the same files give the same digest.
//
//	image -name spannerstore:v1 -o layout linux/amd64=DIRECTORY linux/arm64=DIRECTORY
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func main() {
	reference := flag.String("name", "", "the image's name, with its tag")
	out := flag.String("o", "", "the `directory` to write")
	user := flag.String("user", "", "the user that runs it (default root)")
	entrypoint := flag.String("entrypoint", "", "the program that it runs")
	flag.Parse()
	config := v1.Config{User: *user, Entrypoint: strings.Fields(*entrypoint), Env: []string{"PATH=/usr/local/bin:/usr/sbin:/bin"}}
	if err := write(*out, *reference, config, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func write(out, reference string, config v1.Config, sources []string) error {
	if out == "" || len(sources) == 0 {
		return errors.New("usage: image -name NAME -o DIRECTORY OS/ARCH=DIRECTORY")
	}
	tag, err := name.NewTag(reference)
	if err != nil {
		return err
	}
	var platforms v1.ImageIndex = empty.Index
	for _, source := range sources {
		text, root, _ := strings.Cut(source, "=")
		platform, err := v1.ParsePlatform(text)
		if err != nil {
			return err
		}
		image, err := imageOf(root, platform, config)
		if err != nil {
			return fmt.Errorf("%s: %w", source, err)
		}
		platforms = mutate.AppendManifests(platforms, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}})
	}
	written, err := layout.Write(out, empty.Index)
	if err != nil {
		return err
	}
	return written.AppendIndex(platforms, layout.WithAnnotations(map[string]string{
		"org.opencontainers.image.ref.name": tag.TagStr(),
		// containerd has its own spelling of the default registry.
		"io.containerd.image.name": strings.TrimPrefix(tag.Name(), "index."),
	}))
}

func imageOf(root string, platform *v1.Platform, config v1.Config) (v1.Image, error) {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return streamLayer(root), nil },
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{OS: platform.OS, Architecture: platform.Architecture, Config: config, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
