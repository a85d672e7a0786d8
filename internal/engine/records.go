package engine

import (
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/table"
)

// A client chooses its keys, so these bound the records that one key makes a call read.
const (
	mostDirectories    = 8
	mostDirectoryBytes = 1 << 10
)

// records are in the order of their prefixes, so each comes before those within it.
type records []Record

// recordsOf decodes the records that overlap keys, among rows that are in order.
func recordsOf(rows []table.Row, keys table.Range) (found records) {
	for _, row := range rows {
		if prefix, isRecord := strings.CutPrefix(row.Key, table.RecordPrefix); isRecord && table.Prefix(prefix).Overlaps(keys) {
			found = append(found, decodeRecord(row))
		}
	}
	return found
}

func (rs records) where(wanted func(Record) bool) (found records) {
	for _, r := range rs {
		if wanted(r) {
			found = append(found, r)
		}
	}
	return found
}

// above returns the records that cover a key or a prefix.
func (rs records) above(key string) records {
	return rs.where(func(r Record) bool { return r.keys().Contains(key) })
}

// except leaves out the record of a prefix.
func (rs records) except(prefix string) records {
	return rs.where(func(r Record) bool { return r.Prefix != prefix })
}

// at returns the record of a prefix, which is vacant if there is none.
func (rs records) at(prefix string) Record {
	if i := slices.IndexFunc(rs, func(r Record) bool { return r.Prefix == prefix }); i >= 0 {
		return rs[i]
	}
	return Record{Prefix: prefix, State: Vacant}
}

// refusal returns the first error that check finds.
func (rs records) refusal(check func(Record) error) error {
	for _, r := range rs {
		if err := check(r); err != nil {
			return err
		}
	}
	return nil
}

// awaited returns a *ClosedError for the first record whose cluster is still in an etcd. An import of a wider prefix ends that too.
func (rs records) awaited() error {
	return rs.refusal(func(r Record) error {
		hasCome := func(around Record) bool { return around.Began > r.AwaitedAt || around.Moved.Alarm != 0 }
		if r.AwaitedAt == 0 || r.Closed() != nil || slices.ContainsFunc(rs.above(r.Prefix), hasCome) {
			return nil
		}
		return &ClosedError{r}
	})
}

// directoriesOf returns the prefixes of key that end in a slash, the shortest first.
// Those past the first own bytes, which an operator chose, count only within the limits.
func directoriesOf(key string, own int) (directories []string) {
	for i := range min(len(key), table.MaxKeyBytes-len(table.RecordPrefix)) {
		if i >= own && (len(directories) >= mostDirectories || i >= mostDirectoryBytes) {
			break
		}
		if key[i] == '/' {
			directories = append(directories, key[:i+1])
		}
	}
	return directories
}

// recordRows returns the rows in which a record that overlaps a prefix can be stored.
func recordRows(prefix string) []table.Range {
	rows := []table.Range{table.Prefix(table.RecordPrefix + prefix)}
	for _, directory := range directoriesOf(strings.TrimSuffix(prefix, "/"), len(prefix)) {
		rows = append(rows, table.Single(table.RecordPrefix+directory))
	}
	return rows
}

// rowOf returns the row of key among rows that are in order, or nil.
func rowOf(rows []table.Row, key string) *table.Row {
	if i, found := slices.BinarySearchFunc(rows, key, func(row table.Row, key string) int { return strings.Compare(row.Key, key) }); found {
		return &rows[i]
	}
	return nil
}
