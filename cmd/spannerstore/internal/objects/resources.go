package objects

import (
	"context"
	"errors"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Resource is a resource that has objects, and the range of their keys.
type Resource struct {
	stored.Resource
	Keys table.Range
}

// ResourcesUnder returns a cluster's resources in key order. It reads one row of each,
// with first, which returns the first row of a range or nil.
func ResourcesUnder(ctx context.Context, prefix string, first func(context.Context, table.Range) (*table.Row, error)) ([]Resource, error) {
	var resources []Resource
	for rest := table.Prefix(prefix); ; {
		row, err := first(ctx, rest)
		if err != nil || row == nil {
			return resources, err
		}
		resource := Resource{stored.ResourceOfRow(prefix, row.Key, row.Value), table.Single(row.Key)}
		if all := table.Prefix(prefix + resource.Path + "/"); all.Contains(row.Key) {
			resource.Keys.End = all.End
		}
		resources = append(resources, resource)
		rest.Start = resource.Keys.End
	}
}

// Resources returns those that have objects at the query's time.
func (s *Selection) Resources(ctx context.Context) ([]Resource, error) {
	if s.File != nil {
		return ResourcesUnder(ctx, s.Prefix, firstIn(s.File))
	}
	if s.From == nil {
		return ResourcesUnder(ctx, s.Prefix, s.Cluster.Present.First)
	}
	state, err := s.state(ctx)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	return ResourcesUnder(ctx, s.Prefix, func(ctx context.Context, keys table.Range) (*table.Row, error) {
		for row, err := range state.Rows(ctx, keys) {
			if err != nil || !row.Unknown {
				return &row.Row, err
			}
		}
		return nil, nil
	})
}

func firstIn(rows history.Table) func(context.Context, table.Range) (*table.Row, error) {
	return func(ctx context.Context, keys table.Range) (*table.Row, error) {
		for row, err := range rows.Rows(ctx, keys) {
			return &row, err
		}
		return nil, nil
	}
}

// Catalog returns the resources that the cluster or the file has, or may get.
func (s *Selection) Catalog(ctx context.Context) (stored.Catalog, error) {
	if s.catalog != nil {
		return s.catalog, nil
	}
	catalog := stored.BuiltIn()
	if s.File != nil {
		if err := s.addResources(ctx, catalog, s.File, firstIn(s.File)); err != nil {
			return nil, err
		}
	}
	if s.Cluster != nil {
		if err := s.addResources(ctx, catalog, s.Cluster.Present, s.Cluster.Present.First); err != nil {
			return nil, err
		}
	}
	s.catalog = catalog
	return catalog, nil
}

func (s *Selection) addResources(ctx context.Context, catalog stored.Catalog, rows history.Table, first func(context.Context, table.Range) (*table.Row, error)) error {
	found, err := ResourcesUnder(ctx, s.Prefix, first)
	if err != nil {
		return err
	}
	for _, resource := range found {
		catalog.AddStored(resource.Resource, resource.Keys.Start[len(s.Prefix):])
	}
	for row, err := range rows.Rows(ctx, s.definitions()) {
		if err != nil {
			return err
		}
		s.addDefinition(ctx, catalog, row.Key, row.Value)
	}
	return nil
}

// findResource tries the cheapest source first: a cluster's definitions can take hundreds
// of megabytes, and only the change stream has those that were deleted.
func (s *Selection) findResource(ctx context.Context, typed string) (stored.Definition, error) {
	if resource, err := stored.BuiltIn().Find(typed); err == nil && resource.Claims(typed) {
		return resource, nil
	}
	catalog, err := s.Catalog(ctx)
	if err != nil {
		return stored.Definition{}, err
	}
	resource, unknown := catalog.Find(typed)
	if !errors.Is(unknown, stored.ErrUnknownResource) || s.From == nil {
		return resource, unknown
	}
	err = s.Cluster.Changes(ctx, s.Since(), s.definitions().Contains, func(change history.Change) error {
		if change.Kind == table.Deleted || change.External {
			s.addDefinition(ctx, catalog, change.Key, change.Previous)
		}
		return nil
	})
	if err != nil {
		return resource, errors.Join(unknown, err)
	}
	return catalog.Find(typed)
}

func (s *Selection) definitions() table.Range {
	return table.Prefix(s.Prefix + stored.CustomResourceDefinitions.Path + "/")
}

func (s *Selection) addDefinition(ctx context.Context, catalog stored.Catalog, key string, value []byte) {
	catalog.AddCustom(key[len(s.definitions().Start):], s.Open(ctx, key, value))
}
