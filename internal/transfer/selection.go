package transfer

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	encryptedPrefix = "k8s:enc:"
	// compactionKey starts the keys in which apiservers and kine note their last compaction.
	compactionKey = "compact_rev_key"
)

// portableProviders are the encryption providers that do not authenticate the storage key.
var portableProviders = []string{"aescbc", "secretbox"}

// clusterKeys are those that an import can copy.
var clusterKeys = table.Prefix("/")

// selection is the source's keys under from, as they will be stored under to.
type selection struct {
	from, to string
	// moved means that apiservers will know the keys by other names than they did.
	moved bool
}

// moving returns the selection for keys whose stored names are those that apiservers use.
func moving(from, to string) selection { return selection{from: from, to: to, moved: from != to} }

// firstKey returns the first key under a prefix, or "".
func firstKey(ctx context.Context, source Source, prefix string) (string, error) {
	for entry, err := range source.Entries(ctx, prefix) {
		return entry.Key, err
	}
	return "", nil
}

// commonPrefix returns a prefix of all the source's keys: one that an unfinished
// import has claimed, or their first segment, or else a slash.
func commonPrefix(ctx context.Context, source Source, unfinished []engine.Record) (string, error) {
	for _, work := range unfinished {
		if outside, err := countOutside(ctx, source, clusterKeys, table.Prefix(work.Prefix)); outside == 0 || err != nil {
			return work.Prefix, err
		}
	}
	first, err := firstKey(ctx, source, "/")
	segment, _, nested := strings.Cut(strings.TrimPrefix(first, "/"), "/")
	// A newline would end the prefix in a ledger's key.
	if !nested || strings.Contains(segment, "\n") {
		return "/", err
	}
	common := "/" + segment + "/"
	if outside, err := countOutside(ctx, source, clusterKeys, table.Prefix(common)); outside > 0 || err != nil {
		return "/", err
	}
	return common, nil
}

// countOutside never counts the inner keys, which takes kine a time that follows their number.
func countOutside(ctx context.Context, source Source, outer, inner table.Range) (int64, error) {
	var outside int64
	for _, keys := range outer.Without(inner) {
		count, err := source.Count(ctx, keys)
		if err != nil {
			return 0, err
		}
		outside += count
	}
	return outside, nil
}

func (s selection) rename(key string) string { return s.to + strings.TrimPrefix(key, s.from) }

// original returns the source's name for a stored key.
func (s selection) original(key string) string { return s.from + strings.TrimPrefix(key, s.to) }

// fills reports whether any of the source's keys will be stored under a prefix.
func (s selection) fills(ctx context.Context, source Source, prefix string) (bool, error) {
	if !strings.HasPrefix(prefix, s.to) {
		return strings.HasPrefix(s.to, prefix), nil
	}
	first, err := firstKey(ctx, source, s.original(prefix))
	return first != "", err
}

// admit returns an entry under its new key, unless it could not be stored or read there.
func (s selection) admit(entry table.Row) (table.Row, error) {
	key := s.rename(entry.Key)
	switch {
	case len(key) > table.MaxKeyBytes:
		return table.Row{}, refusalError{fmt.Errorf("cannot import the key of %d bytes that starts with %.200q: %w; delete it from etcd first", len(key), entry.Key, table.ErrKeyTooLong)}
	case len(entry.Value) > table.MaxValueBytes:
		return table.Row{}, refusalError{fmt.Errorf("cannot import %q: %w; shrink or delete it in etcd first", entry.Key, table.ErrValueTooLarge)}
	}
	if err := s.checkPortable(entry); err != nil {
		return table.Row{}, err
	}
	entry.Key = key
	return entry, nil
}

// checkPortable refuses to move a value that could not be decrypted under another key.
func (s selection) checkPortable(entry table.Row) error {
	rest, encrypted := bytes.CutPrefix(entry.Value, []byte(encryptedPrefix))
	if !encrypted || !s.moved {
		return nil
	}
	if provider, _, _ := bytes.Cut(rest, []byte(":")); !slices.Contains(portableProviders, string(provider)) {
		return refusalError{fmt.Errorf("cannot move %q to %s: it is encrypted with %.16q, which binds it to its key; keep the prefix, "+
			"as a tenant with own keys can, or first rewrite the encrypted resources with secretbox, aescbc or identity", entry.Key, s.to, provider)}
	}
	return nil
}

func (s selection) entries(ctx context.Context, source Source) entries {
	return func(yield func(table.Row, error) bool) {
		for entry, err := range source.Entries(ctx, s.from) {
			if entry.Key == compactionKey {
				continue
			}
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

// countSkipped leaves out the compaction keys, which every cluster has and none needs.
func countSkipped(ctx context.Context, source Source, prefix string) (Skipped, error) {
	outside, outsideErr := countOutside(ctx, source, clusterKeys, table.Prefix(prefix))
	slashless, slashlessErr := countOutside(ctx, source, table.Range{}, clusterKeys)
	compactions, compactionsErr := source.Count(ctx, table.Prefix(compactionKey))
	if err := cmp.Or(outsideErr, slashlessErr, compactionsErr); err != nil {
		return Skipped{}, err
	}
	return Skipped{OutsidePrefix: outside, WithoutSlash: slashless - compactions}, nil
}
