package spannertest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

func TestOnlyOurOwnEmulatorKeepsSpentDatabases(t *testing.T) {
	databases := spentDatabases{byHost: map[string][]spannerdb.Name{}}
	databases.open("ours")
	var names, dropped []spannerdb.Name
	for i := range spentKept + 2 {
		name, err := spannerdb.ParseName(fmt.Sprint(emulatorInstance, "/databases/test-", i))
		require.NoError(t, err)
		names = append(names, name)
		if due, found := databases.add("ours", name); found {
			dropped = append(dropped, due)
		}
	}
	require.Equal(t, names[:2], dropped)

	databases.close("ours")
	for _, host := range []string{"ours", "another's", ""} {
		due, found := databases.add(host, names[5])
		require.True(t, found)
		require.Equal(t, names[5], due)
	}
}
