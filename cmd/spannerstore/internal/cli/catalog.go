package cli

import (
	"context"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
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
		first, err := database.First(ctx, rest)
		if err != nil || first == nil {
			return resources, err
		}
		resource := storedResource{stored.ResourceOfRow(prefix, first.Key, first.Value), table.Single(first.Key)}
		if all := table.Prefix(prefix + resource.Path + "/"); all.Contains(first.Key) {
			resource.keys.End = all.End
		}
		resources = append(resources, resource)
		rest.Start = resource.keys.End
	}
}

// readCatalog returns the resources that a cluster has or may get.
func readCatalog(ctx context.Context, database *kv.Snapshot, prefix string) (stored.Catalog, error) {
	present, err := storedResources(ctx, database, prefix)
	if err != nil {
		return nil, err
	}
	catalog := stored.BuiltIn()
	for _, resource := range present {
		catalog.AddStored(resource.Resource, resource.keys.Start[len(prefix):])
	}
	definitions := definitionsOf(prefix)
	for row, err := range database.Rows(ctx, table.Prefix(definitions)) {
		if err != nil {
			return nil, err
		}
		catalog.AddCustom(row.Key[len(definitions):], row.Value)
	}
	return catalog, nil
}

// addDeletedDefinitions adds the custom resources whose definition was deleted above a revision.
func addDeletedDefinitions(ctx context.Context, catalog stored.Catalog, past *history.Past, prefix string, after revision.Revision) error {
	definitions := definitionsOf(prefix)
	return past.Changes(ctx, past.NotBeforeOrigin(after), table.Prefix(definitions).Contains, func(change history.Change) error {
		if change.Kind == table.Deleted || change.External {
			catalog.AddCustom(change.Key[len(definitions):], change.Previous)
		}
		return nil
	})
}

func definitionsOf(prefix string) string { return prefix + stored.CustomResourceDefinitions.Path + "/" }
