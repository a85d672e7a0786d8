package transfer

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"sync"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	fingerprintBytes = 8
	pageFingerprints = 8192
	// sparePages is how many more pages than it needs a ledger may have.
	sparePages = 100
)

// fingerprint stands for a key with one value.
type fingerprint uint64

func fingerprintOf(key string, value []byte) fingerprint {
	hash := sha256.New()
	hash.Write(binary.BigEndian.AppendUint64(nil, uint64(len(key))))
	hash.Write([]byte(key))
	hash.Write(value)
	return fingerprint(binary.BigEndian.Uint64(hash.Sum(nil)))
}

// ledger tells an import's rows from those of a server that was already running.
// A row's revision cannot: it is known only after the commit, and a crash would lose it.
//
// Invariant: a row's fingerprint is in a stored page before the row is written.
type ledger struct {
	work  *engine.Work
	pages []string
	// mu lets owns be called beside the other methods, which one goroutine calls.
	mu      sync.Mutex
	written map[fingerprint]struct{}
	// unstored are the fingerprints that were added since the last store.
	unstored []fingerprint
	// keepsPages forbids replacing the pages, which takes a time that follows the cluster's size.
	keepsPages bool
}

func readLedger(ctx context.Context, work *engine.Work, pages engine.Snapshot) (*ledger, error) {
	l := &ledger{work: work, written: map[fingerprint]struct{}{}}
	for page, err := range pages.All(ctx) {
		if err != nil {
			return l, err
		}
		l.pages = append(l.pages, page.Key)
		for rest := page.Value; len(rest) >= fingerprintBytes; rest = rest[fingerprintBytes:] {
			l.written[fingerprint(binary.BigEndian.Uint64(rest))] = struct{}{}
		}
	}
	return l, nil
}

func (l *ledger) owns(row *table.Row) bool {
	asked := fingerprintOf(row.Key, row.Value)
	l.mu.Lock()
	defer l.mu.Unlock()
	_, found := l.written[asked]
	return found
}

// add notes a row that is about to be written.
func (l *ledger) add(row *table.Row) {
	added := fingerprintOf(row.Key, row.Value)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.written[added] = struct{}{}
	l.unstored = append(l.unstored, added)
}

// forget drops a row that is gone, so that the ledger follows the objects and not their changes.
func (l *ledger) forget(row *table.Row) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.written, fingerprintOf(row.Key, row.Value))
}

// store writes what was added. Once there are too many pages, it replaces them all.
func (l *ledger) store(ctx context.Context) error {
	var old []string
	if !l.keepsPages && len(l.pages) >= sparePages+len(l.written)/pageFingerprints {
		old, l.pages, l.unstored = l.pages, nil, slices.Collect(maps.Keys(l.written))
	}
	batch := l.work.NewBatch()
	for page := range slices.Chunk(l.unstored, pageFingerprints) {
		write := table.Write{Key: l.work.Ledger().Start + rand.Text()}
		for _, entry := range page {
			write.Value = binary.BigEndian.AppendUint64(write.Value, uint64(entry))
		}
		l.pages = append(l.pages, write.Key)
		if err := batch.Add(ctx, write, nil); err != nil {
			return err
		}
	}
	if err := batch.Flush(ctx); err != nil {
		return err
	}
	l.unstored = nil
	for _, key := range old {
		if err := batch.Add(ctx, table.Write{Key: key, Expect: table.AnyRevision, Delete: true}, nil); err != nil {
			return err
		}
	}
	return batch.Flush(ctx)
}
