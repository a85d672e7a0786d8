package transfer

import (
	"context"
	"errors"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var errTakenOver = errors.New("another import has taken over this database; let it finish")

// Marker is the row that keeps apiservers away from an unfinished import.
//
// It is first written while its prefix is empty, so every row under the prefix
// is the import's own, and may be replaced or removed. Whoever wrote it last
// owns the import.
type Marker struct {
	Prefix string
	// Checksum identifies the source.
	Checksum string
	Revision revision.Revision
}

// MarkerOf returns the marker in state, or nil if no import is unfinished.
func MarkerOf(state *kv.Heads) *Marker {
	if state.Import == nil {
		return nil
	}
	prefix, checksum, _ := strings.Cut(string(state.Import.Value), "\n")
	return &Marker{Prefix: prefix, Checksum: checksum, Revision: state.Import.Revision}
}

// claim writes the marker over the one at m.Revision, or over none if that is zero.
func (m *Marker) claim(ctx context.Context, store *kv.Store) error {
	return m.write(ctx, store, kv.Write{Value: []byte(m.Prefix + "\n" + m.Checksum)})
}

func (m *Marker) remove(ctx context.Context, store *kv.Store) error {
	return m.write(ctx, store, kv.Write{Delete: true})
}

func (m *Marker) write(ctx context.Context, store *kv.Store, write kv.Write) error {
	write.Key, write.Expect = table.ImportKey, m.Revision
	result, err := store.Write(ctx, write)
	if err != nil {
		return err
	}
	if !result.Applied {
		return errTakenOver
	}
	m.Revision = result.Revision
	return nil
}

func (m *Marker) checkOwned(ctx context.Context, store *kv.Store) error {
	state, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	if state.Import == nil || state.Import.Revision != m.Revision {
		return errTakenOver
	}
	return nil
}
