package changestream

import (
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ExternalWrite is a transaction on the table that this library did not make.
type ExternalWrite struct {
	At   revision.Timestamp
	Keys []string
}

// TouchesLanes reports whether the edit makes sequence numbers untrustworthy.
func (e *ExternalWrite) TouchesLanes() bool {
	return slices.ContainsFunc(e.Keys, func(key string) bool {
		_, lane := table.LaneOf(key)
		return lane
	})
}

// Assembler joins a transaction's records, which may come from several partitions
// and more than once. Its zero value is ready. It is not safe for concurrent use.
type Assembler struct {
	incomplete map[transactionID]*transaction
	bytes      int64
}

type transaction struct {
	sequences []string
	rows      []rowChange
}

// Add takes a part. If that completes its transaction, it returns a commit or an external write.
func (a *Assembler) Add(part Part) (*table.Commit, *ExternalWrite) {
	whole := a.incomplete[part.id]
	if whole == nil && part.records == 1 {
		return (&transaction{rows: part.rows}).outcome(part.id.at)
	}
	if whole == nil {
		if a.incomplete == nil {
			a.incomplete = map[transactionID]*transaction{}
		}
		whole = &transaction{}
		a.incomplete[part.id] = whole
	}
	if slices.Contains(whole.sequences, part.sequence) {
		return nil, nil
	}
	whole.sequences = append(whole.sequences, part.sequence)
	whole.rows = append(whole.rows, part.rows...)
	a.bytes += size(part.rows)
	if len(whole.sequences) < part.records {
		return nil, nil
	}
	delete(a.incomplete, part.id)
	a.bytes -= size(whole.rows)
	return whole.outcome(part.id.at)
}

// Prune forgets transactions from before read, which every partition has passed:
// their parts are repeats. Of those from before released it keeps only the keys,
// which is enough to tell an external write.
func (a *Assembler) Prune(read, released revision.Timestamp) {
	for id, whole := range a.incomplete {
		if id.at >= read && id.at >= released {
			continue
		}
		a.bytes -= size(whole.rows)
		if id.at < read {
			delete(a.incomplete, id)
			continue
		}
		for i := range whole.rows {
			if row := &whole.rows[i]; !table.System.Contains(row.Key) {
				row.Value, row.Previous = nil, nil
			}
		}
		a.bytes += size(whole.rows)
	}
}

// Bytes returns the size of the incomplete transactions.
func (a *Assembler) Bytes() int64 { return a.bytes }

func size(rows []rowChange) (bytes int64) {
	for i := range rows {
		bytes += rows[i].Size()
	}
	return bytes
}

// outcome returns neither for a transaction that changed only other tables.
func (t *transaction) outcome(at revision.Timestamp) (*table.Commit, *ExternalWrite) {
	if commit := t.commit(at); commit != nil || len(t.rows) == 0 {
		return commit, nil
	}
	edit := &ExternalWrite{At: at}
	for _, row := range t.rows {
		edit.Keys = append(edit.Keys, row.Key)
	}
	return nil, edit
}

// commit returns nil unless the rows are one lane and exactly its manifest's keys.
func (t *transaction) commit(at revision.Timestamp) *table.Commit {
	commit := &table.Commit{At: at}
	var manifest []string
	changes := make(map[string]*table.Change, len(t.rows))
	for i := range t.rows {
		row := &t.rows[i]
		lane, isLane := table.LaneOf(row.Key)
		if !isLane {
			changes[row.Key] = &row.Change
			continue
		}
		var err error
		if manifest, err = table.DecodeManifest(row.manifest); err != nil {
			return nil
		}
		commit.Lane, commit.Sequence = lane, table.DecodeNumber(row.Value)
	}
	if commit.Sequence == 0 || len(manifest) != len(t.rows)-1 {
		return nil
	}
	commit.Changes = make([]table.Change, len(manifest))
	for slot, key := range manifest {
		change := changes[key]
		if change == nil {
			return nil
		}
		delete(changes, key)
		change.Revision = revision.New(at, commit.Lane, slot)
		commit.Changes[slot] = *change
	}
	return commit
}
