package table

import "context"

type lowPriorityKey struct{}

// AtLowPriority marks the reads made under the result as ones that Spanner may
// put behind all others. It is for work that no client of the cluster waits for.
func AtLowPriority(ctx context.Context) context.Context {
	return context.WithValue(ctx, lowPriorityKey{}, true)
}

// IsLowPriority reports whether ctx came from AtLowPriority.
func IsLowPriority(ctx context.Context) bool { return ctx.Value(lowPriorityKey{}) != nil }
