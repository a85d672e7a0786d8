package cli

import (
	"context"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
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
func (s *selector) readCatalog(ctx context.Context, database *kv.Snapshot) (stored.Catalog, error) {
	prefix := s.prefix.String()
	present, err := storedResources(ctx, database, prefix)
	if err != nil {
		return nil, err
	}
	catalog := stored.BuiltIn()
	for _, resource := range present {
		catalog.AddStored(resource.Resource, resource.keys.Start[len(prefix):])
	}
	for row, err := range database.Rows(ctx, table.Prefix(s.definitionsPrefix())) {
		if err != nil {
			return nil, err
		}
		s.addDefinition(ctx, catalog, row.Key, row.Value)
	}
	return catalog, nil
}

// addDeletedDefinitions adds the custom resources whose definition was deleted since the command's time.
func (s *selector) addDeletedDefinitions(ctx context.Context, catalog stored.Catalog, past *history.Past) error {
	since := past.NotBeforeOrigin(s.from.locate(past.Now()))
	return past.Changes(ctx, since, table.Prefix(s.definitionsPrefix()).Contains, func(change history.Change) error {
		if change.Kind == table.Deleted || change.External {
			s.addDefinition(ctx, catalog, change.Key, change.Previous)
		}
		return nil
	})
}

func (s *selector) addDefinition(ctx context.Context, catalog stored.Catalog, key string, value []byte) {
	var keyring *stored.Keyring
	if s.objects != nil {
		keyring = s.objects.keyring
	}
	catalog.AddCustom(key[len(s.definitionsPrefix()):], keyring.Open(ctx, stored.CustomResourceDefinitions, key, value))
}

func (s *selector) definitionsPrefix() string {
	return s.prefix.String() + stored.CustomResourceDefinitions.Path + "/"
}
