// Package objects turns kubectl's way of naming objects into keys, and reads
// them: as they are, as they were, as a file has them, or as they change.
package objects

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var (
	errNamespaceUnused = errors.New("--namespace goes with a resource, as in `pods -n shop`, and not with a key or alone")
	errNotOneObject    = errors.New("name one object, as RESOURCE NAME or by its whole key")
)

// Query is what a command line says about objects. Names are exact: one may differ from another by a space.
type Query struct {
	// Prefix is the cluster's, as it is stored.
	Prefix string
	// Args are nothing, KEY, RESOURCE, RESOURCE NAME or RESOURCE/NAME.
	Args          []string
	Namespace     string
	AllNamespaces bool
	// From gives the revision to look back to, or is nil for the present.
	From func(now time.Time) revision.Revision
	// File, unless it is nil, is read in place of the past. FileTime is when it was taken, if it says.
	File     history.Table
	FileTime time.Time
	// Keyring may be nil.
	Keyring *stored.Keyring
}

// Key returns the first argument if it is a key, which starts with a slash, and otherwise "".
func (q Query) Key() string {
	if len(q.Args) == 0 || !strings.HasPrefix(q.Args[0], "/") {
		return ""
	}
	return q.Args[0]
}

// Selection is the keys that a query means in one cluster.
type Selection struct {
	Query
	// Cluster is nil if the command reads only a file.
	Cluster *engine.Inspection
	// At is the revision that From gave, if there is a From.
	At revision.Revision
	// Resource is nil unless the arguments name one.
	Resource *stored.Definition
	// Start is how every selected key starts.
	Start string
	// One has the keys at which the object may be, if a single one is named.
	One []string

	// catalog is nil until it has been read.
	catalog stored.Catalog
}

// Select takes a key that ends in a slash as all the keys under it, a resource without a namespace as
// that of every namespace, and a namespace without a resource as the Namespace and all that is in it.
func Select(ctx context.Context, cluster *engine.Inspection, query Query) (*Selection, error) {
	s := &Selection{Query: query, Cluster: cluster}
	if s.From != nil {
		s.At = s.From(cluster.Now())
	}
	return s, s.resolve(ctx)
}

func (s *Selection) resolve(ctx context.Context) error {
	s.Start = cmp.Or(s.Key(), s.Prefix)
	switch key := s.Key(); {
	case len(s.Args) == 0:
	case key == "":
		return s.selectResource(ctx)
	case len(s.Args) > 1:
		return errNotOneObject
	case s.Namespace != "":
		return errNamespaceUnused
	case !strings.HasSuffix(key, "/"):
		s.One = []string{key}
	}
	return nil
}

func (s *Selection) selectResource(ctx context.Context) error {
	words := s.Args
	if len(words) == 1 {
		words = strings.SplitN(words[0], "/", 2)
	}
	resource, err := s.findResource(ctx, words[0])
	if err != nil {
		return err
	}
	s.Resource = &resource
	s.Start += resource.Path + "/"
	// As with kubectl, a resource that has no namespaces ignores the one that is given.
	if s.Namespace != "" && !resource.ClusterScoped {
		s.Start += s.Namespace + "/"
	}
	if len(words) == 1 {
		return nil
	}
	if s.AllNamespaces && !resource.ClusterScoped {
		return errors.New("a name goes with one namespace, not with --all-namespaces")
	}
	s.One = []string{s.Start + words[1]}
	// An encrypted definition does not say whether its resource has namespaces, so both keys are tried.
	if s.LacksNamespace() {
		s.One = append(s.One, s.Start+metav1.NamespaceDefault+"/"+words[1])
	}
	return nil
}

// LacksNamespace reports whether the resource has namespaces, and the query names neither one nor all.
func (s *Selection) LacksNamespace() bool {
	return s.Resource != nil && !s.Resource.ClusterScoped && s.Namespace == "" && !s.AllNamespaces
}

// AsPrefix selects every key that begins with Start, so that a key need not end in a slash.
// It refuses a query that means less than that.
func (s *Selection) AsPrefix() error {
	switch {
	case s.Resource != nil && s.One != nil:
		return errors.New("name a resource without an object; `spannerstore get` and `spannerstore history` take one")
	case s.Resource == nil && s.Namespace != "":
		return errNamespaceUnused
	}
	s.One = nil
	return nil
}

// Bounds returns a range that contains all the selected keys, and perhaps others.
func (s *Selection) Bounds() table.Range {
	if s.One == nil {
		return table.Prefix(s.Start)
	}
	return table.Range{Start: slices.Min(s.One), End: table.Single(slices.Max(s.One)).End}
}

// Contains reports whether a key is selected.
func (s *Selection) Contains(key string) bool {
	switch {
	case s.One != nil:
		return slices.Contains(s.One, key)
	case !strings.HasPrefix(key, s.Start):
		return false
	case s.Resource != nil || s.Namespace == "":
		return true
	}
	at := s.Locate(key)
	return at.Namespace == s.Namespace || at.Resource == stored.Namespaces && at.Name == s.Namespace
}

// Locate returns a key's resource, namespace and name. They mean nothing for a key of another cluster.
func (s *Selection) Locate(key string) stored.Location {
	return stored.Locate(strings.TrimPrefix(key, s.Prefix))
}

// Open returns the object in a key's value, decrypted if the keyring can.
func (s *Selection) Open(ctx context.Context, key string, value []byte) *stored.Object {
	return s.Keyring.Open(ctx, s.Locate(key).Resource, key, value)
}
