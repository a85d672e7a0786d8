package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// storedResource is a resource that has objects, and the keys that they take.
type storedResource struct {
	stored.Resource
	keys table.Range
}

// storedResources returns a cluster's resources in key order. It reads one row
// of each, and skips the rest.
func storedResources(ctx context.Context, database *kv.Snapshot, prefix string) ([]storedResource, error) {
	var resources []storedResource
	for rest := table.Prefix(prefix); ; {
		var first string
		if _, err := database.Scan(ctx, rest, 1, func(row table.Row) error { first = row.Key; return nil }); err != nil || first == "" {
			return resources, err
		}
		resource := storedResource{stored.ResourceOf(first[len(prefix):]), table.Single(first)}
		if all := table.Prefix(prefix + resource.Path + "/"); all.Contains(first) {
			resource.keys.End = all.End
		}
		resources = append(resources, resource)
		rest.Start = resource.keys.End
	}
}

// knownResources returns the names of the resources that a cluster has or may get, in order.
func knownResources(ctx context.Context, database *kv.Snapshot, prefix string) ([]string, error) {
	present, err := storedResources(ctx, database, prefix)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, resource := range present {
		names = append(names, resource.Name)
	}
	for _, resource := range stored.BuiltIn() {
		names = append(names, resource.Name)
	}
	definitions := prefix + stored.CustomResourceDefinitions.Path + "/"
	err = database.Each(ctx, table.Prefix(definitions), func(row table.Row) error {
		names = append(names, row.Key[len(definitions):])
		return nil
	})
	slices.Sort(names)
	return slices.Compact(names), err
}

// findResource returns the one of known that typed means. As with kubectl, case
// does not matter, and the singular and the name without its group will do.
func findResource(typed string, known []string) (stored.Resource, error) {
	typed = strings.ToLower(strings.TrimSpace(typed))
	if slices.Contains(known, typed) {
		return stored.Named(typed), nil
	}
	word, typedGroup, _ := strings.Cut(typed, ".")
	spellings := []string{word, word + "s", word + "es", strings.TrimSuffix(word, "y") + "ies"}
	// cobra's "did you mean" compares the names of subcommands.
	suggester := &cobra.Command{SuggestionsMinimumDistance: 2}
	var matches []string
	for _, name := range known {
		plural, group, _ := strings.Cut(name, ".")
		suggester.AddCommand(&cobra.Command{Use: plural, Run: func(*cobra.Command, []string) {}})
		if slices.Contains(spellings, plural) && (typedGroup == "" || typedGroup == group || (group == "" && stored.IsBuiltInGroup(typedGroup))) {
			matches = append(matches, name)
		}
	}
	if len(matches) == 1 {
		return stored.Named(matches[0]), nil
	}
	if len(matches) > 1 {
		return stored.Resource{}, fmt.Errorf("%q could be %s; give the full name", typed, strings.Join(matches, " or "))
	}
	similar := suggester.SuggestionsFor(word)
	suggestions := slices.DeleteFunc(slices.Clone(known), func(name string) bool {
		plural, _, _ := strings.Cut(name, ".")
		return word == "" || !slices.Contains(similar, plural)
	})
	if len(suggestions) > 0 {
		return stored.Resource{}, fmt.Errorf("there is no resource %q; did you mean %s?", typed, strings.Join(suggestions, " or "))
	}
	return stored.Resource{}, fmt.Errorf("there is no resource %q; `spannerstore ls` lists those that have objects", typed)
}
