// Package tuning carries what only tests and simulations change to
// spannerstore.Open. It travels in the context, to stay out of the public API.
package tuning

import (
	"context"

	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Tuning is zero outside tests.
type Tuning struct {
	// Client stands in for Spanner, which is then not dialled.
	Client table.Client
	KV     kv.Options
	Feed   feed.Options
	// Opened is given the backend's own store.
	Opened func(*kv.Store)
}

type key struct{}

// In returns ctx with t in it.
func (t Tuning) In(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, t) }

// From returns the tuning in ctx, or zero.
func From(ctx context.Context) Tuning {
	t, _ := ctx.Value(key{}).(Tuning)
	return t
}
