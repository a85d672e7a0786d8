package transfer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// AbortResult describes a removed import.
type AbortResult struct {
	Prefix string `json:"aborted"`
	Kept   Kept   `json:"kept,omitzero"`
}

// Abort removes the one unfinished import under a prefix, and the rows that it wrote.
func Abort(ctx context.Context, store *kv.Store, under string, progress Progress) (AbortResult, error) {
	prefix, err := importUnder(ctx, store, under)
	if err != nil {
		return AbortResult{}, err
	}
	d, err := takeOver(ctx, store, prefix, func(marker *Marker) (*Marker, error) {
		if marker == nil || marker.Dropping {
			return nil, ErrTakenOver
		}
		// Rows are about to go, so a follower could not go on from its checkpoint.
		marker.Follow = nil
		return marker, inherit(ctx, store, marker, nil)
	})
	if err != nil {
		return AbortResult{}, err
	}
	progress.Begin("removing", -1)
	if err := d.synchronize(ctx, noEntries, progress); err != nil {
		return AbortResult{}, err
	}
	_, kept, err := d.verify(ctx, noEntries, Silent{})
	if err != nil {
		return AbortResult{}, err
	}
	return AbortResult{Prefix: prefix, Kept: kept}, d.release(ctx)
}

func noEntries(func(Entry, error) bool) {}

func importUnder(ctx context.Context, store *kv.Store, under string) (string, error) {
	state, err := store.Heads(ctx)
	if err != nil {
		return "", err
	}
	overlapping := MarkersOf(state, under)
	var prefixes []string
	for _, marker := range overlapping {
		if !marker.Dropping && strings.HasPrefix(marker.Prefix, under) {
			prefixes = append(prefixes, marker.Prefix)
		}
	}
	slices.Sort(prefixes)
	switch {
	case len(prefixes) == 1:
		return prefixes[0], nil
	case len(prefixes) > 1:
		return "", fmt.Errorf("imports into %s are unfinished; choose one with --prefix", strings.Join(prefixes, " and "))
	case len(overlapping) > 0:
		return "", overlapping[0].Unfinished()
	default:
		return "", fmt.Errorf("no import under %s is unfinished, so there is nothing to abort", under)
	}
}

// takeOver claims the marker that decide makes of the one at prefix, which is nil if there is none.
func takeOver(ctx context.Context, store *kv.Store, prefix string, decide func(*Marker) (*Marker, error)) (*destination, error) {
	for {
		found, err := idleMarkerAt(ctx, store, prefix)
		if err != nil {
			return nil, err
		}
		followed := found != nil && found.Follow != nil
		marker, err := decide(found)
		if err != nil {
			return nil, err
		}
		// A follower that is running rewrites its marker all the time.
		if d, err := claimDestination(ctx, store, marker); !followed || !errors.Is(err, ErrTakenOver) {
			return d, err
		}
	}
}

// inherit writes the ledger that the first release did not keep. Its rows are
// those that equal its source. Without the source, they are all the rows under a
// prefix that was empty, unless it is part of a cluster whose servers may have run.
func inherit(ctx context.Context, store *kv.Store, marker *Marker, source iter.Seq2[Entry, error]) error {
	if marker.Owner != "" {
		return nil
	}
	database, err := store.Latest(ctx)
	if err != nil {
		return err
	}
	all := source == nil
	if all {
		if around, err := clusterAround(ctx, store, database, marker.Prefix); around != "" || err != nil {
			return err
		}
		source = noEntries
	}
	var fingerprints []fingerprint
	err = join(ctx, source, database, marker.Prefix, func(entry *Entry, row *table.Row) error {
		if row != nil && (all || entry != nil && entry.equals(row)) {
			fingerprints = append(fingerprints, fingerprintOf(row.Key, row.Value))
		}
		return nil
	})
	if err != nil {
		return err
	}
	ledger, err := openLedger(ctx, store, marker.Prefix)
	if err != nil {
		return err
	}
	return ledger.record(ctx, fingerprints)
}
