package transfer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

// CloneOptions configure Clone.
type CloneOptions struct {
	From, To string
	// At is the time to read at, or zero for now.
	At       time.Time
	Progress progress.Reporter
	// Plan, if it is set, says how the copy is to differ. It is called once, before
	// anything is written, and may read the original's rows as often as it needs.
	Plan func(rows iter.Seq2[table.Row, error], etcdPrefix string) (Changes, error)
}

// Changes are how a copy differs from its original, by the keys as the tenant's clients name them.
// They are settled beforehand, as an import must find the same bytes each time that it reads its source.
type Changes struct {
	LeftOut map[string]bool
	Values  map[string][]byte
}

// CloneResult describes a finished clone.
type CloneResult struct {
	Contents
	// Time is when the original had these contents, on Spanner's clock.
	Time time.Time `json:"time"`
	// EtcdPrefix is the --etcd-prefix of the original's apiservers, and so of the copy's.
	EtcdPrefix string `json:"etcdPrefix"`
}

// Clone imports one tenant into another that has no keys, which it adds if need be. The
// copy has own keys, under the names that the original's clients use, so ciphertext stays valid.
// After a failure another call resumes, from the original as it is by then. It keeps
// nothing that the earlier one wrote unless it would write the same, whatever their plans.
func Clone(ctx context.Context, database *engine.Engine, options CloneOptions) (CloneResult, error) {
	if options.From == options.To {
		return CloneResult{}, errors.New("a tenant cannot be cloned onto itself; `spannerstore restore` takes one back in time")
	}
	original, err := inspectOriginal(ctx, database, options)
	if err != nil {
		return CloneResult{}, err
	}
	served, err := clusters.ServedPrefix(ctx, original)
	if err != nil {
		return CloneResult{}, err
	}
	served = strings.TrimSuffix(original.Keyspace().Named(served), "/")
	source := &cloneSource{original: original}
	if options.Plan != nil {
		rows := withProgress(source.Entries(ctx, ""), "planning", options.Progress)
		if source.Changes, err = options.Plan(rows, served); err != nil {
			return CloneResult{}, err
		}
	}
	prepared, err := prepareCopy(ctx, database, options, original.Record())
	if err != nil {
		return CloneResult{}, err
	}
	imported, err := Import(ctx, database, source, ImportOptions{
		Tenant: options.To, Restart: prepared.State == engine.Importing, Progress: options.Progress, cloneOf: options.From, cloneInto: prepared.Began,
	})
	return CloneResult{Contents: imported.Contents, Time: original.Now(), EtcdPrefix: served}, err
}

func inspectOriginal(ctx context.Context, database *engine.Engine, options CloneOptions) (*engine.Inspection, error) {
	now, err := database.InspectTenant(ctx, options.From)
	if err != nil {
		return nil, err
	}
	then, err := now.At(ctx, options.At)
	if err != nil {
		return nil, err
	}
	if work := then.Unfinished(); len(work) > 0 {
		return nil, work[0].Unfinished()
	}
	first, err := then.Present.First(ctx, clusterKeys)
	if err == nil && first == nil {
		err = fmt.Errorf("the tenant %s has no keys to copy at that time; `spannerstore tenant ls` lists the tenants", options.From)
	}
	return then, err
}

// prepareCopy returns the record of a tenant that has no keys, or an unfinished clone of the same original.
func prepareCopy(ctx context.Context, database *engine.Engine, options CloneOptions, original engine.Record) (engine.Record, error) {
	target, err := database.InspectTenant(ctx, options.To)
	if err != nil {
		return engine.Record{}, err
	}
	found := target.Record()
	if found.State == engine.Importing && found.CloneOf == options.From {
		return found, nil
	}
	if found.State == engine.Dropped {
		return found, fmt.Errorf("%s has been dropped; to use the name again, run `spannerstore tenant add %[1]s --own-keys` first", options.To)
	}
	if err := found.Unfinished(); err != nil {
		return found, err
	}
	first, err := target.Present.First(ctx, clusterKeys)
	switch {
	case err != nil:
		return found, err
	case first != nil:
		return found, fmt.Errorf("the tenant %s has keys already; choose another name, or drop it first", options.To)
	case found.OwnKeys:
		return found, nil
	case found.IsCluster():
		return found, fmt.Errorf("the tenant %s has no own keys, which a copy needs; choose another name", options.To)
	}
	return target.AddTenant(ctx, engine.Settings{OwnKeys: true, Quota: original.Quota})
}

func withProgress(rows entries, stage string, reporter progress.Reporter) entries {
	return func(yield func(table.Row, error) bool) {
		reporter.Begin(stage, -1)
		for row, err := range rows {
			if !yield(row, err) {
				return
			}
			reporter.Advance(1)
		}
	}
}

// cloneSource is a tenant's keys as its clients see them, after the changes.
type cloneSource struct {
	original *engine.Inspection
	Changes
}

func (s *cloneSource) Revision() int64 { return int64(s.original.Revision) }

func (s *cloneSource) Entries(ctx context.Context, prefix string) entries {
	keyspace := s.original.Keyspace()
	return func(yield func(table.Row, error) bool) {
		for row, err := range s.original.Present.Rows(table.AtLowPriority(ctx), table.Prefix(keyspace.Stored(prefix))) {
			entry := table.Row{Key: keyspace.Named(row.Key), Value: row.Value, TTL: timeLeft(row, s.original)}
			if value, changed := s.Values[entry.Key]; changed {
				entry.Value = value
			}
			if (err != nil || !s.LeftOut[entry.Key]) && !yield(entry, err) {
				return
			}
		}
	}
}

func (s *cloneSource) Count(ctx context.Context, keys table.Range) (int64, error) {
	count, err := s.original.Present.Count(ctx, s.original.Keyspace().StoredRange(keys))
	for key := range s.LeftOut {
		if keys.Contains(key) {
			count--
		}
	}
	return count, err
}
