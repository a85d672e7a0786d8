package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

// storedRows reads what a database has under prefix, behind the servers' backs.
func storedRows(t *testing.T, database, prefix string) map[string]table.Row {
	t.Helper()
	name, err := spannerdb.ParseName(database)
	require.NoError(t, err)
	client, err := spannerdb.Dial(t.Context(), name)
	require.NoError(t, err)
	defer client.Close()

	rows := map[string]table.Row{}
	_, err = client.Read(t.Context(), table.Read{Ranges: []table.Range{table.Prefix(prefix)}}, func(row table.Row) error {
		rows[row.Key] = row
		return nil
	})
	require.NoError(t, err)
	return rows
}

// storedValue returns the bytes of a key that must exist.
func storedValue(t *testing.T, database, key string) string {
	t.Helper()
	rows := storedRows(t, database, key)
	require.Contains(t, rows, key)
	return string(rows[key].Value)
}
