package transfer

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/spannerstore/spannerstore/internal/kv"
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
	store *kv.Store
	// keys starts the key of each page.
	keys    string
	pages   []string
	written map[fingerprint]struct{}
}

func openLedger(ctx context.Context, store *kv.Store, prefix string) (*ledger, error) {
	l := &ledger{store: store, keys: table.LedgerKeyPrefix + prefix + "\n", written: map[fingerprint]struct{}{}}
	database, err := store.Latest(ctx)
	if err != nil {
		return nil, err
	}
	return l, database.Each(ctx, table.Prefix(l.keys), func(page table.Row) error {
		l.pages = append(l.pages, page.Key)
		for rest := page.Value; len(rest) >= fingerprintBytes; rest = rest[fingerprintBytes:] {
			l.written[fingerprint(binary.BigEndian.Uint64(rest))] = struct{}{}
		}
		return nil
	})
}

func (l *ledger) owns(row *table.Row) bool {
	_, found := l.written[fingerprintOf(row.Key, row.Value)]
	return found
}

// record stores the fingerprints of rows that are about to be written.
func (l *ledger) record(ctx context.Context, fingerprints []fingerprint) error {
	for _, added := range fingerprints {
		l.written[added] = struct{}{}
	}
	if len(l.pages) < sparePages+len(l.written)/pageFingerprints {
		return l.addPages(ctx, fingerprints)
	}
	old := l.pages
	l.pages = nil
	if err := l.addPages(ctx, slices.Collect(maps.Keys(l.written))); err != nil {
		return err
	}
	return l.deletePages(ctx, old)
}

// forget drops rows that are gone, so that the ledger follows the objects and not their changes.
func (l *ledger) forget(fingerprints []fingerprint) {
	for _, gone := range fingerprints {
		delete(l.written, gone)
	}
}

func (l *ledger) clear(ctx context.Context) error {
	old := l.pages
	l.pages, l.written = nil, map[fingerprint]struct{}{}
	return l.deletePages(ctx, old)
}

func (l *ledger) addPages(ctx context.Context, fingerprints []fingerprint) error {
	var writes []kv.Write
	for page := range slices.Chunk(fingerprints, pageFingerprints) {
		write := kv.Write{Key: l.keys + rand.Text()}
		for _, entry := range page {
			write.Value = binary.BigEndian.AppendUint64(write.Value, uint64(entry))
		}
		writes, l.pages = append(writes, write), append(l.pages, write.Key)
	}
	_, err := l.store.WriteAll(ctx, writes)
	return err
}

func (l *ledger) deletePages(ctx context.Context, pages []string) error {
	var writes []kv.Write
	for _, key := range pages {
		writes = append(writes, kv.Write{Key: key, Expect: kv.AnyRevision, Delete: true})
	}
	_, err := l.store.WriteAll(ctx, writes)
	return err
}
