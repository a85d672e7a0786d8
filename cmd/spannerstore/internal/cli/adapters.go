package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file lets rm, status and the undoing of a drop call package objects, and share restore's engine.

type target = *objects.Selection

func (s *selector) withTarget(cmd *cobra.Command, args []string, use func(*engine.Inspection, target) error) error {
	return s.withSelection(cmd, args, func(selected target) error { return use(selected.Cluster, selected) })
}

func (*selector) object(ctx context.Context, _ *history.Past, selected target) (*table.Row, error) {
	return selected.Row(ctx)
}

func (c *restoreCommand) withEngine(_ context.Context, use func(*engine.Engine) error) error {
	return use(c.engine)
}

type storedResource struct {
	Name string
	keys table.Range
}

type firstReader interface {
	First(context.Context, table.Range) (*table.Row, error)
}

func storedResources(ctx context.Context, rows firstReader, prefix string) (resources []storedResource, err error) {
	found, err := objects.ResourcesUnder(ctx, prefix, rows.First)
	for _, resource := range found {
		resources = append(resources, storedResource{resource.Name, resource.Keys})
	}
	return resources, err
}
