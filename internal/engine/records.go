package engine

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// A client chooses its keys, so these bound the records that one key makes a call read.
const (
	mostDirectories    = 8
	mostDirectoryBytes = 1 << 10
)

// records are in the order of their prefixes, so each comes before those within it.
type records []Record

// recordsOf decodes those among rows that overlap keys, with what earlier releases
// stored in their place. Without heads it leaves that out.
func recordsOf(rows []table.Row, heads *kv.Heads, keys table.Range) records {
	found := map[string]Record{}
	for _, row := range rows {
		if prefix, isRecord := strings.CutPrefix(row.Key, table.RecordPrefix); isRecord && table.Prefix(prefix).Overlaps(keys) {
			found[prefix] = decodeRecord(row)
		}
	}
	if heads != nil {
		addLegacy(found, rows, heads)
	}
	sorted := slices.SortedFunc(maps.Values(found), func(a, b Record) int { return cmp.Compare(a.Prefix, b.Prefix) })
	return records(sorted).overlapping(keys)
}

func (rs records) where(wanted func(Record) bool) (found records) {
	for _, r := range rs {
		if wanted(r) {
			found = append(found, r)
		}
	}
	return found
}

func (rs records) overlapping(keys table.Range) records {
	return rs.where(func(r Record) bool { return r.keys().Overlaps(keys) })
}

// above returns the records that cover a key or a prefix.
func (rs records) above(key string) records { return rs.overlapping(table.Single(key)) }

// at returns the record of a prefix, which is vacant if there is none.
func (rs records) at(prefix string) Record {
	if i := slices.IndexFunc(rs, func(r Record) bool { return r.Prefix == prefix }); i >= 0 {
		return rs[i]
	}
	return Record{Prefix: prefix, State: Vacant}
}

func (rs records) anyCluster() bool { return slices.ContainsFunc(rs, Record.IsCluster) }

// refusal returns the first error that check finds.
func (rs records) refusal(check func(Record) error) error {
	for _, r := range rs {
		if err := check(r); err != nil {
			return err
		}
	}
	return nil
}

// directoriesOf returns the prefixes of key that end in a slash, the shortest first.
// Those past the first own bytes, which an operator chose, count only within the limits.
func directoriesOf(key string, own int) (directories []string) {
	for i := range min(len(key), table.MaxKeyBytes-len(table.MarkerPrefix)) {
		if i >= own && (len(directories) >= mostDirectories || i >= mostDirectoryBytes) {
			break
		}
		if key[i] == '/' {
			directories = append(directories, key[:i+1])
		}
	}
	return directories
}

// rowsAbout returns the rows that can hold a record which overlaps a prefix.
func rowsAbout(prefix string) (rows []table.Range) {
	for _, kind := range []string{table.RecordPrefix, table.LegacyFloorPrefix} {
		rows = append(rows, table.Prefix(kind+prefix))
		for _, directory := range directoriesOf(strings.TrimSuffix(prefix, "/"), len(prefix)) {
			rows = append(rows, table.Single(kind+directory))
		}
	}
	return rows
}
