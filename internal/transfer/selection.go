package transfer

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	encryptedPrefix = "k8s:enc:"
	// compactionKey starts the keys in which apiservers and kine note their last compaction.
	compactionKey = "compact_rev_key"
)

// portableProviders are the encryption providers that do not authenticate the storage key.
var portableProviders = []string{"aescbc", "secretbox"}

// selection is the source's keys under from, as they will be stored under to.
type selection struct{ from, to string }

// firstKey returns the first key that starts with a slash, or "".
func firstKey(ctx context.Context, source Source) (string, error) {
	for entry, err := range source.Entries(ctx, "/") {
		return entry.Key, err
	}
	return "", nil
}

// commonPrefix returns a prefix of all the source's keys: one that an unfinished
// import has claimed, or their first segment, or else a slash.
func commonPrefix(ctx context.Context, source Source, unfinished []*Marker) (string, error) {
	for _, marker := range unfinished {
		if outside, err := countOutside(ctx, source, clusterKeys, table.Prefix(marker.Prefix)); outside == 0 || err != nil {
			return marker.Prefix, err
		}
	}
	first, err := firstKey(ctx, source)
	above := directoriesAbove(first)
	// A newline would end the prefix in a marker.
	if len(above) == 1 || strings.Contains(above[1], "\n") {
		return "/", err
	}
	if outside, err := countOutside(ctx, source, clusterKeys, table.Prefix(above[1])); outside > 0 || err != nil {
		return "/", err
	}
	return above[1], nil
}

// countOutside never counts the inner keys, which takes kine a time that follows their number.
func countOutside(ctx context.Context, source Source, outer, inner table.Range) (int64, error) {
	var outside int64
	for _, keys := range []table.Range{{Start: outer.Start, End: inner.Start}, {Start: inner.End, End: outer.End}} {
		if keys.Empty() {
			continue
		}
		count, err := source.Count(ctx, keys)
		if err != nil {
			return 0, err
		}
		outside += count
	}
	return outside, nil
}

func (s selection) rename(key string) string { return s.to + strings.TrimPrefix(key, s.from) }

// admit returns an entry under its new key, unless it could not be stored or read there.
func (s selection) admit(entry Entry) (Entry, error) {
	key := s.rename(entry.Key)
	switch {
	case len(key) > table.MaxKeyBytes:
		return Entry{}, refusalError{fmt.Errorf("cannot import the key of %d bytes that starts with %.200q: %w; delete it from etcd first", len(key), entry.Key, kv.ErrKeyTooLong)}
	case len(entry.Value) > table.MaxValueBytes:
		return Entry{}, refusalError{fmt.Errorf("cannot import %q: %w; shrink or delete it in etcd first", entry.Key, kv.ErrValueTooLarge)}
	}
	if rest, encrypted := bytes.CutPrefix(entry.Value, []byte(encryptedPrefix)); encrypted && s.to != s.from {
		if provider, _, _ := bytes.Cut(rest, []byte(":")); !slices.Contains(portableProviders, string(provider)) {
			return Entry{}, refusalError{fmt.Errorf("cannot move %q to %s: it is encrypted with %.16q, which binds it to its key; "+
				"keep the prefix, or first rewrite the encrypted resources with secretbox, aescbc or identity", entry.Key, s.to, provider)}
		}
	}
	entry.Key = key
	return entry, nil
}

func (s selection) entries(ctx context.Context, source Source) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		for entry, err := range source.Entries(ctx, s.from) {
			if err == nil {
				entry, err = s.admit(entry)
			}
			if !yield(entry, err) || err != nil {
				return
			}
		}
	}
}

// Skipped counts the keys of a source that an import does not copy.
type Skipped struct {
	OutsidePrefix int64 `json:"outsidePrefix"`
	WithoutSlash  int64 `json:"withoutLeadingSlash"`
}

// CountSkipped leaves out the compaction keys, which every cluster has and none needs.
func CountSkipped(ctx context.Context, source Source, prefix string) (Skipped, error) {
	outside, outsideErr := countOutside(ctx, source, clusterKeys, table.Prefix(prefix))
	slashless, slashlessErr := countOutside(ctx, source, table.Range{}, clusterKeys)
	compactions, compactionsErr := source.Count(ctx, table.Prefix(compactionKey))
	if err := cmp.Or(outsideErr, slashlessErr, compactionsErr); err != nil {
		return Skipped{}, err
	}
	return Skipped{OutsidePrefix: outside, WithoutSlash: slashless - compactions}, nil
}
