// Package table is the vocabulary of the stored data, and the few operations
// that the rest of the library needs from Spanner.
package table

import (
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	// MaxKeyBytes leaves room in Spanner's 8 KiB key for the expiry index's columns.
	MaxKeyBytes = 8000
	// MaxValueBytes is the most that an apiserver's etcd client sends. A default
	// etcd server accepts 1.5 MiB.
	MaxValueBytes = 2 << 20
)

// Row is one stored key.
type Row struct {
	Key      string
	Value    []byte
	Revision revision.Revision
	// TTL counts from the row's commit, in whole seconds. Zero means forever.
	TTL time.Duration
	// Manifest is set only on lane rows, and only when the read asked for it.
	Manifest []byte
}

// Deadline returns when a row with a TTL expires.
func (r Row) Deadline() revision.Timestamp { return r.Revision.Timestamp().Add(r.TTL) }

// Range is the keys from Start up to, but without, End. An empty End has no bound.
type Range struct{ Start, End string }

// Single returns the range that holds only key.
func Single(key string) Range { return Range{Start: key, End: key + "\x00"} }

// Prefix returns the range of the keys that begin with prefix. The empty prefix
// gives all object keys: no system rows, and none of the etcd endpoint's own.
func Prefix(prefix string) Range {
	if prefix == "" {
		return Range{Start: FirstClientKey}
	}
	end := []byte(prefix)
	for len(end) > 0 && end[len(end)-1] == 0xff {
		end = end[:len(end)-1]
	}
	if len(end) > 0 {
		end[len(end)-1]++
	}
	return Range{Start: prefix, End: string(end)}
}

// Contains reports whether key lies in r.
func (r Range) Contains(key string) bool {
	return key >= r.Start && (r.End == "" || key < r.End)
}

// Overlaps reports whether a key can lie in both ranges.
func (r Range) Overlaps(other Range) bool { return r.Contains(other.Start) || other.Contains(r.Start) }

// Empty reports whether no key lies in r.
func (r Range) Empty() bool { return r.End != "" && r.Start >= r.End }

// After returns the part of r that follows key.
func (r Range) After(key string) Range { return Range{Start: key + "\x00", End: r.End} }

// Storable returns a range with the same stored keys as r, and bounds short
// enough for Spanner. A client chooses the start through its continue token.
func (r Range) Storable() Range {
	shorten := func(bound string) string {
		if len(bound) > MaxKeyBytes {
			return bound[:MaxKeyBytes] + "\x00"
		}
		return bound
	}
	return Range{Start: shorten(r.Start), End: shorten(r.End)}
}
