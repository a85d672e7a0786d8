package stored

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// ErrUnknownResource is wrapped by Find's error for a name that fits no resource.
var ErrUnknownResource = errors.New("there is no resource")

var leadingVersion = regexp.MustCompile(`^v\d+((alpha|beta)\d+)?(\.|$)`)

// Find returns the resource that typed means to kubectl: a plural, singular, kind
// or short name in any case, then perhaps a version, and a group or its start.
func (c Catalog) Find(typed string) (Definition, error) {
	if _, found := c[typed]; !found {
		typed = strings.ToLower(strings.TrimSpace(typed))
	}
	if exact, found := c[typed]; found {
		return exact, nil
	}
	word, qualifier, qualified := strings.Cut(typed, ".")
	guesses := []string{word + "s", word + "es", strings.TrimSuffix(word, "y") + "ies"}
	candidates := slices.DeleteFunc(c.sorted(), func(d Definition) bool { return word == "" || qualified && !d.isIn(qualifier) })
	for _, fits := range []func(Definition) bool{
		func(d Definition) bool { return d.Claims(word) },
		func(d Definition) bool { return d.isCalled(word) },
		func(d Definition) bool { return slices.Contains(d.ShortNames, word) },
		func(d Definition) bool { return slices.Contains(guesses, d.plural()) },
	} {
		var matches []string
		for _, candidate := range candidates {
			if fits(candidate) {
				matches = append(matches, candidate.Name)
			}
		}
		if len(matches) == 1 {
			return c[matches[0]], nil
		}
		if len(matches) > 1 {
			return Definition{}, fmt.Errorf("%q could be %s; give the full name", typed, alternatives(matches))
		}
	}
	if similar := c.similarTo(word); len(similar) > 0 {
		return Definition{}, fmt.Errorf("%w %q; did you mean %s?", ErrUnknownResource, typed, alternatives(similar))
	}
	return Definition{}, fmt.Errorf("%w %q; `spannerstore ls` lists those that have objects", ErrUnknownResource, typed)
}

func alternatives(names []string) string {
	var quoted []string
	for _, name := range names {
		quoted = append(quoted, Printable(name))
	}
	return strings.Join(quoted, " or ")
}

// Claims reports whether word means d whatever else a cluster defines, as the names of a built-in resource do.
func (d Definition) Claims(word string) bool {
	return d.BuiltIn && (d.isCalled(word) || slices.Contains(d.ShortNames, word))
}

func (d Definition) plural() string {
	plural, _, _ := strings.Cut(d.Name, ".")
	return plural
}

func (d Definition) isCalled(word string) bool {
	return word == d.plural() || word == d.Singular || strings.EqualFold(word, d.Kind)
}

// isIn ignores a version, as an object is stored in only one.
func (d Definition) isIn(qualifier string) bool {
	unversioned := leadingVersion.ReplaceAllString(qualifier, "")
	return slices.ContainsFunc(d.Groups, func(group string) bool {
		return group == qualifier || strings.HasPrefix(group+".", unversioned+".")
	})
}

// Similar returns the names of which word may be a misspelling.
func Similar(word string, names []string) []string {
	// cobra's "did you mean" compares the names of subcommands.
	suggester := &cobra.Command{SuggestionsMinimumDistance: 2}
	for _, name := range names {
		suggester.AddCommand(&cobra.Command{Use: name, Run: func(*cobra.Command, []string) {}})
	}
	return suggester.SuggestionsFor(word)
}

func (c Catalog) similarTo(word string) (names []string) {
	var plurals []string
	for _, definition := range c {
		plurals = append(plurals, definition.plural())
	}
	similar := Similar(word, plurals)
	for _, definition := range c.sorted() {
		if word != "" && slices.Contains(similar, definition.plural()) {
			names = append(names, definition.Name)
		}
	}
	return names
}

// LocateOwner returns where the owner of an object in namespace is, if its kind is known.
func (c Catalog) LocateOwner(owner metav1.OwnerReference, namespace string) (at Location, known bool) {
	group := schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).Group
	for _, definition := range c {
		if definition.Kind == owner.Kind && slices.Contains(definition.Groups, group) {
			if definition.ClusterScoped {
				namespace = ""
			}
			return Location{definition.Resource, namespace, owner.Name}, true
		}
	}
	return Location{}, false
}

// HidesOwner reports whether an owner's kind is not known, and may be that of an encrypted definition.
func (c Catalog) HidesOwner(owner metav1.OwnerReference) bool {
	group := schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).Group
	_, known := c.LocateOwner(owner, "")
	return !known && slices.ContainsFunc(c.sorted(), func(d Definition) bool { return d.Encrypted && d.Group() == group })
}
