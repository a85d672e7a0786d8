package stored

import (
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Manifest is the part of one that names its object.
type Manifest struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        struct {
		Name      string `json:"name"`
		Namespace string `json:"namespace"`
	} `json:"metadata"`
}

// Resource returns the kind in a form that Catalog.Find takes.
func (m Manifest) Resource() string {
	kind := schema.FromAPIVersionAndKind(m.APIVersion, m.Kind)
	return kind.Kind + "." + kind.Version + "." + kind.Group
}

// document is a manifest, or a List of them.
type document struct {
	Manifest
	Items []document `json:"items"`
}

// ReadManifests reads YAML or JSON, as kubectl's -f does.
func ReadManifests(file io.Reader) (manifests []Manifest, _ error) {
	const lookAhead = 4096
	decoder := yaml.NewYAMLOrJSONDecoder(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), lookAhead)
	for number := 1; ; number++ {
		var read *document
		err := decoder.Decode(&read)
		if errors.Is(err, io.EOF) {
			return manifests, nil
		}
		if err == nil && read != nil {
			manifests, err = read.appendTo(manifests)
		}
		if err != nil {
			return nil, fmt.Errorf("document %d: %w", number, err)
		}
	}
}

func (d document) appendTo(manifests []Manifest) (_ []Manifest, err error) {
	switch {
	case d.Items != nil && d.Metadata.Name == "":
		for _, item := range d.Items {
			if manifests, err = item.appendTo(manifests); err != nil {
				return nil, err
			}
		}
		return manifests, nil
	case d.APIVersion == "" || d.Kind == "":
		return nil, errors.New("it lacks an apiVersion or a kind")
	case d.Metadata.Name == "":
		return nil, fmt.Errorf("the %s has no metadata.name", Printable(d.Kind))
	default:
		return append(manifests, d.Manifest), nil
	}
}
