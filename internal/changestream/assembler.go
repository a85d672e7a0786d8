package changestream

import (
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Transaction is a whole transaction on the table. If it has neither a Commit nor
// External keys, it is a commit whose values were not wanted.
type Transaction struct {
	At     revision.Timestamp
	Commit *table.Commit
	// External has the keys of a transaction that this library did not make.
	External []string
}

// TouchesLanes reports whether an external write makes sequence numbers untrustworthy.
func (t Transaction) TouchesLanes() bool { return slices.ContainsFunc(t.External, isLane) }

func isLane(key string) bool {
	_, lane := table.LaneOf(key)
	return lane
}

// assembler joins a transaction's records, which may come from several partitions
// and more than once. Its zero value is ready. It is not safe for concurrent use.
type assembler struct {
	incomplete map[transactionID]*assembly
	bytes      int64
}

type assembly struct {
	sequences []string
	rows      []rowChange
	// detail is the least that any of its parts had.
	detail detail
}

// add takes a part, and returns its transaction if that is now whole and worth reporting.
func (a *assembler) add(p part) (Transaction, bool) {
	whole := a.incomplete[p.id]
	if whole == nil && p.records == 1 {
		return (&assembly{rows: p.rows, detail: p.detail}).outcome(p.id.at)
	}
	if whole == nil {
		if a.incomplete == nil {
			a.incomplete = map[transactionID]*assembly{}
		}
		whole = &assembly{detail: allValues}
		a.incomplete[p.id] = whole
	}
	if slices.Contains(whole.sequences, p.sequence) {
		return Transaction{}, false
	}
	if len(whole.rows)+len(p.rows) > revision.Slots+1 {
		// No commit has so many rows, and of an external write only the keys matter.
		a.dropValues(whole)
		dropValues(p.rows)
	}
	whole.sequences = append(whole.sequences, p.sequence)
	whole.rows = append(whole.rows, p.rows...)
	whole.detail = min(whole.detail, p.detail)
	a.bytes += size(p.rows)
	if len(whole.sequences) < p.records {
		return Transaction{}, false
	}
	delete(a.incomplete, p.id)
	a.bytes -= size(whole.rows)
	return whole.outcome(p.id.at)
}

// prune forgets transactions from before read, which every partition has passed:
// their parts are repeats. Of those no longer wanted it keeps enough to tell an external write.
func (a *assembler) prune(read revision.Timestamp, wanted func(revision.Timestamp) bool) {
	for id, whole := range a.incomplete {
		if id.at < read {
			a.bytes -= size(whole.rows)
			delete(a.incomplete, id)
		} else if !wanted(id.at) {
			a.dropValues(whole)
		}
	}
}

func (a *assembler) dropValues(whole *assembly) {
	if whole.detail == allValues {
		a.bytes -= dropValues(whole.rows)
		whole.detail = systemValues
	}
}

// dropValues returns the bytes that it freed.
func dropValues(rows []rowChange) int64 {
	before := size(rows)
	for i := range rows {
		if row := &rows[i]; !table.System.Contains(row.Key) {
			row.Value, row.Previous = nil, nil
		}
	}
	return before - size(rows)
}

func size(rows []rowChange) (bytes int64) {
	for i := range rows {
		bytes += rows[i].Size()
	}
	return bytes
}

// outcome reports nothing of a transaction that changed only other tables, nor of
// one with a lane whose records cannot be trusted.
func (t *assembly) outcome(at revision.Timestamp) (Transaction, bool) {
	if commit := t.commit(at); commit != nil {
		if t.detail < allValues {
			commit = nil
		}
		return Transaction{At: at, Commit: commit}, true
	}
	external := Transaction{At: at}
	for _, row := range t.rows {
		external.External = append(external.External, row.Key)
	}
	return external, len(t.rows) > 0 && (t.detail > noValues || !external.TouchesLanes())
}

// commit returns nil unless the rows are one lane and exactly its manifest's keys.
func (t *assembly) commit(at revision.Timestamp) *table.Commit {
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
