// Package transfer moves objects between etcd and Spanner: it imports a
// snapshot file, imports or follows a live etcd, exports a snapshot file, and drops a cluster.
//
// Everything streams in key order, so that a source and the database can be
// compared side by side and memory does not follow their size. Only an import's
// ledger grows, by a fingerprint for each object.
package transfer

import (
	"context"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/table"
)

// Entry is the current value of one etcd key.
type Entry struct {
	Key   string
	Value []byte
	// TTL is the time that the key has left, or zero if it never expires.
	TTL time.Duration
}

// Source is an etcd key space, frozen at one revision.
type Source interface {
	// Revision is the etcd revision that Entries reads.
	Revision() int64
	// Entries yields the keys under prefix in ascending order, and ends after
	// the first error. Every call yields the same keys and values.
	Entries(ctx context.Context, prefix string) iter.Seq2[Entry, error]
	// Count returns the number of keys in a range.
	Count(ctx context.Context, keys table.Range) (int64, error)
}

// pageSize is the most entries that a source reads at once, as in kubectl's lists.
const pageSize = 500

// paged strings together the pages that read returns, each of which starts at
// or after the key from, until one leaves prefix or is the last.
func paged(ctx context.Context, prefix string, read func(from string) (page []Entry, more bool, err error)) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		from := prefix
		for {
			page, more, err := read(from)
			if ctx.Err() != nil {
				err = ctx.Err()
			}
			if err != nil {
				yield(Entry{}, err)
				return
			}
			for _, entry := range page {
				if entry.Key < from {
					yield(Entry{}, fmt.Errorf("the source returned the key %q out of order", entry.Key))
					return
				}
				if !strings.HasPrefix(entry.Key, prefix) || !yield(entry, nil) {
					return
				}
				from = entry.Key + "\x00"
			}
			if !more {
				return
			}
		}
	}
}

// Progress is told how far long work has come. Its methods are called from one
// goroutine at a time.
type Progress interface {
	// Begin starts a phase of total objects, or of an unknown number if total
	// is negative. It ends the phase before it.
	Begin(phase string, total int64)
	// Advance counts objects as done.
	Advance(objects int)
}

// Silent is the Progress that reports nothing.
type Silent struct{}

// Begin implements Progress.
func (Silent) Begin(string, int64) {}

// Advance implements Progress.
func (Silent) Advance(int) {}
