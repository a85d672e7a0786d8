package objects

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/table"
)

var errMixedForms = errors.New("name several objects either as RESOURCE NAME NAME, or each as RESOURCE/NAME or by its key")

// SplitArguments returns the Args of one query for each thing that a command line names. As for kubectl,
// that is resources with commas between and then any names, or else a list of RESOURCE/NAME. Keys may be among those.
func SplitArguments(args []string) (queries [][]string, _ error) {
	if len(args) == 0 {
		return [][]string{nil}, nil
	}
	standsAlone := strings.Contains(args[0], "/")
	for _, arg := range args {
		if strings.Contains(arg, "/") != standsAlone {
			return nil, errMixedForms
		}
		if standsAlone {
			queries = append(queries, []string{arg})
		}
	}
	if standsAlone {
		return queries, nil
	}
	for resource := range strings.SplitSeq(args[0], ",") {
		if len(args) == 1 {
			queries = append(queries, []string{resource})
		}
		for _, name := range args[1:] {
			queries = append(queries, []string{resource, name})
		}
	}
	return queries, nil
}

// Scope is the keys of several selections in one cluster.
type Scope struct {
	// Objects has the keys at which each object that is named may be, and Wide the selections that name no object.
	Objects [][]string
	Wide    []*Selection

	named sets.Set[string]
}

// Add selects what some other arguments mean in the same cluster as base.
func (s *Scope) Add(ctx context.Context, base *Selection, args []string, namespace string) error {
	part := &Selection{Query: base.Query, Cluster: base.Cluster, At: base.At, catalog: base.catalog}
	part.Args, part.Namespace = args, namespace
	if err := part.resolve(ctx); err != nil {
		return err
	}
	base.catalog = part.catalog
	if part.One == nil {
		s.Wide = append(s.Wide, part)
		return nil
	}
	s.AddObject(part.One...)
	return nil
}

// AddManifest adds the object of a manifest. namespace is the one on the command line, if any.
func (s *Scope) AddManifest(ctx context.Context, base *Selection, manifest stored.Manifest, namespace string) error {
	own := manifest.Metadata.Namespace
	if own != "" && namespace != "" && own != namespace {
		return fmt.Errorf("the %s %s is in the namespace %s, and not in %s; leave out --namespace",
			stored.Printable(manifest.Kind), stored.Printable(manifest.Metadata.Name), stored.Printable(own), stored.Printable(namespace))
	}
	return s.Add(ctx, base, []string{manifest.Resource(), manifest.Metadata.Name}, cmp.Or(own, namespace))
}

// AddObject adds the object that is at one of some keys.
func (s *Scope) AddObject(keys ...string) {
	if s.named == nil {
		s.named = sets.New[string]()
	}
	if !s.named.HasAll(keys...) {
		s.named.Insert(keys...)
		s.Objects = append(s.Objects, keys)
	}
}

// Contains reports whether a key is selected.
func (s *Scope) Contains(key string) bool {
	return s.named.Has(key) || slices.ContainsFunc(s.Wide, func(part *Selection) bool { return part.Contains(key) })
}

// Ranges contain all the selected keys, and perhaps others. They are in order, and do not overlap.
func (s *Scope) Ranges() (ranges []table.Range) {
	var all []table.Range
	for key := range s.named {
		all = append(all, table.Single(key))
	}
	for _, part := range s.Wide {
		all = append(all, part.Bounds())
	}
	slices.SortFunc(all, func(a, b table.Range) int {
		return cmp.Or(strings.Compare(a.Start, b.Start), strings.Compare(b.End, a.End))
	})
	for _, keys := range all {
		// Each is a prefix or one key, so it lies either within the one before it or after that.
		if len(ranges) == 0 || !ranges[len(ranges)-1].Contains(keys.Start) {
			ranges = append(ranges, keys)
		}
	}
	return ranges
}

// Namespace returns the one that all of the scope is in, apart from what has none. It is empty if there is no such namespace.
func (s *Scope) Namespace(prefix string) string {
	namespaces := sets.New[string]()
	for key := range s.named {
		namespaces.Insert(stored.Locate(strings.TrimPrefix(key, prefix)).Namespace)
	}
	for _, part := range s.Wide {
		if part.Resource != nil && part.Resource.ClusterScoped {
			return ""
		}
		namespaces.Insert(part.Namespace)
	}
	if namespaces.Len() != 1 {
		return ""
	}
	return namespaces.UnsortedList()[0]
}
