package transfer

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ErrTakenOver ends work whose marker another command has claimed.
var ErrTakenOver = errors.New("another command has taken over this prefix; let it finish")

const (
	// busyTimeout bounds the writes that a busy marker announces. By busyExpiry,
	// the last commit that they started has been given up too.
	busyTimeout = 10 * time.Second
	busyExpiry  = 2 * busyTimeout
	busyPoll    = 50 * time.Millisecond
)

// Marker is the row that keeps apiservers away from a prefix while an import or
// a drop is unfinished. Whoever claimed it last owns the work.
//
// Its value is the prefix, the checksum and JSON of the rest, on a line each. The
// first release wrote only the first two, and sees only the row at table.ImportKey.
type Marker struct {
	Prefix string `json:"-"`
	// Checksum identifies a source that is not followed.
	Checksum string `json:"-"`
	// From is the prefix of the keys in the source.
	From string `json:"from,omitempty"`
	// Owner is new for each claim. It is empty in a marker of the first release.
	Owner    string `json:"owner"`
	Dropping bool   `json:"dropping,omitempty"`
	// Busy means that writes may be in flight which a successor must wait for.
	Busy   bool        `json:"busy,omitempty"`
	Follow *checkpoint `json:"follow,omitempty"`

	key      string
	revision revision.Revision
}

// MarkersOf returns the markers in state that overlap prefix.
func MarkersOf(state *kv.Heads, prefix string) []*Marker {
	var markers []*Marker
	for _, row := range state.Imports {
		marker := &Marker{key: row.Key, revision: row.Revision}
		lines := append(strings.SplitN(string(row.Value), "\n", 3), "", "")
		marker.Prefix, marker.Checksum = lines[0], lines[1]
		_ = json.Unmarshal([]byte(lines[2]), marker) // Without it, this is a marker of the first release.
		if table.Prefix(marker.Prefix).Overlaps(table.Prefix(prefix)) {
			markers = append(markers, marker)
		}
	}
	return markers
}

// Unfinished says what the marker stands for, and how to end it.
func (m *Marker) Unfinished() error {
	if m.Dropping {
		return fmt.Errorf("a drop of %s is unfinished; finish it with `spannerstore drop --prefix %[1]s`", m.Prefix)
	}
	flags := "--prefix " + m.Prefix
	if m.From != "" && m.From != m.Prefix {
		flags = "--prefix " + m.From + " --to " + m.Prefix
	}
	return fmt.Errorf("an import into %s is unfinished; finish it with %s, or remove it with `spannerstore import --abort --prefix %[1]s`", m.Prefix, flags)
}

// markerAt returns the marker of exactly prefix, or nil. One that only overlaps it is an error.
func markerAt(ctx context.Context, store *kv.Store, prefix string) (*Marker, error) {
	state, err := store.Heads(ctx)
	if err != nil {
		return nil, err
	}
	for _, marker := range MarkersOf(state, prefix) {
		if marker.Prefix == prefix {
			return marker, nil
		}
		err = marker.Unfinished()
	}
	return nil, err
}

// idleMarkerAt is markerAt, once none of the marker's owner's writes can still arrive.
func idleMarkerAt(ctx context.Context, store *kv.Store, prefix string) (*Marker, error) {
	for {
		marker, err := markerAt(ctx, store, prefix)
		if marker == nil || !marker.Busy || store.Now().Sub(marker.revision.Timestamp()) > busyExpiry {
			return marker, err
		}
		if err := pause(ctx, busyPoll); err != nil {
			return nil, err
		}
	}
}

// claim makes the caller the owner of a marker that it has read, or of a new one.
func (m *Marker) claim(ctx context.Context, store *kv.Store) error {
	m.Owner, m.Busy = rand.Text(), false
	if m.key != "" {
		return m.save(ctx, store)
	}
	// The first release sees only this key, so it is the first choice.
	m.key = table.ImportKey
	err := m.save(ctx, store)
	if errors.Is(err, ErrTakenOver) {
		m.key += m.Prefix
		err = m.save(ctx, store)
	}
	if err != nil {
		return err
	}
	// Of two that claim overlapping prefixes under different keys, at least one sees the other here.
	state, err := store.Heads(ctx)
	if err != nil {
		return err
	}
	if len(MarkersOf(state, m.Prefix)) > 1 {
		return errors.Join(ErrTakenOver, m.remove(ctx, store))
	}
	return nil
}

// checkOwned returns ErrTakenOver if another command has claimed the marker.
func (m *Marker) checkOwned(ctx context.Context, store *kv.Store) error {
	state, err := store.Heads(ctx)
	if err == nil && !slices.ContainsFunc(state.Imports, func(row table.Row) bool { return row.Revision == m.revision }) {
		return ErrTakenOver
	}
	return err
}

func (m *Marker) save(ctx context.Context, store *kv.Store) error {
	rest, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return m.write(ctx, store, kv.Write{Value: fmt.Appendf(nil, "%s\n%s\n%s", m.Prefix, m.Checksum, rest)})
}

// remove opens the prefix to apiservers.
func (m *Marker) remove(ctx context.Context, store *kv.Store) error {
	return m.write(ctx, store, kv.Write{Delete: true})
}

func (m *Marker) write(ctx context.Context, store *kv.Store, write kv.Write) error {
	write.Key, write.Expect = m.key, m.revision
	result, err := store.Write(ctx, write)
	if err != nil {
		return err
	}
	if !result.Applied {
		return ErrTakenOver
	}
	m.revision = result.Revision
	return nil
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
