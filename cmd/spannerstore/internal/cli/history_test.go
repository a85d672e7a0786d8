package cli

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const settingsKey = "/registry/configmaps/shop/settings"

func settings(colour string) string {
	return `{"apiVersion":"v1","data":{"colour":"` + colour + `"},"kind":"ConfigMap","metadata":{"name":"settings"}}`
}

func deleteKey(t *testing.T, store *kv.Store, key string) revision.Revision {
	t.Helper()
	result, err := store.Write(t.Context(), table.Write{Key: key, Expect: table.AnyRevision, Delete: true})
	require.NoError(t, err)
	require.True(t, result.Applied, key)
	return result.Revision
}

func TestHistory(t *testing.T) {
	o, store := newCluster(t)
	put(t, store, "/registry/namespaces/shop", "{}")
	created := put(t, store, settingsKey, settings("blue")).Revision
	put(t, store, settingsKey+"-2", settings("grey"))
	put(t, store, "/registry/configmaps/shop-2/settings", settings("grey"))
	put(t, store, "/registry/clusterroles/shop", "{}")
	changed := put(t, store, settingsKey, settings("red")).Revision
	put(t, store, "/registry/secrets/shop/login", ciphertext)
	deleted := deleteKey(t, store, settingsKey)
	require.NoError(t, maintain.Compact(t.Context(), store, deleted))

	var changes []string
	for line := range strings.Lines(o.run("history", "cm", "settings", "-n", "shop", "--since", "30d", "-o", "json")) {
		change := parse[historyReport](t, line)
		changes = append(changes, fmt.Sprint(change.Revision, " ", change.Type, " ", change.Object.Object["data"]))
	}
	require.Equal(t, []string{
		fmt.Sprint(created, " ADDED map[colour:blue]"), fmt.Sprint(changed, " MODIFIED map[colour:red]"), fmt.Sprint(deleted, " DELETED map[colour:red]"),
	}, changes)
	require.Equal(t, []string{"/registry/namespaces/shop", settingsKey, settingsKey + "-2", settingsKey, "/registry/secrets/shop/login", settingsKey},
		keysIn(o.run("history", "-n", "shop")))
	require.Len(t, keysIn(o.run("history", "cm", "--since", fmt.Sprint(created))), 4)
	require.Len(t, keysIn(o.run("history", "/registry/configmaps/shop/")), 4)
	require.Len(t, keysIn(o.run("history", settingsKey)), 3)

	require.Contains(t, o.run("history", settingsKey, "--diff"), " data:\n-  colour: blue\n+  colour: red\n")
	require.Contains(t, o.run("history", "secrets", "-n", "shop", "--diff"), "(no diff: the value is encrypted with aescbc:v1:key1")
	_, note, err := o.try("history", "deploy")
	require.NoError(t, err)
	require.Contains(t, note, "no such changes since")
	o.fails("in the future", "history", "--since", "2200-01-01T00:00:00Z")
}

func TestAtTakesWhatHistoryPrints(t *testing.T) {
	o, store := newCluster(t)
	put(t, store, settingsKey, settings("blue"))
	put(t, store, settingsKey, settings("red"))
	deleted := deleteKey(t, store, settingsKey)
	lines := strings.Split(o.run("history", settingsKey), "\n")
	for i, colour := range []string{"blue", "red"} {
		for _, at := range strings.Fields(lines[i])[:2] {
			require.Contains(t, o.run("get", "cm", "settings", "-n", "shop", "--at", at), "colour: "+colour)
			require.Contains(t, o.run("get", "cm", "-A", "--at", at), "colour: "+colour)
			require.Equal(t, []string{settingsKey}, keysIn(o.run("ls", "cm", "--at", at)))
			require.Contains(t, keysIn(o.run("ls", "--at", at)), "configmaps")
		}
	}
	require.Equal(t, settings("red"), o.run("get", settingsKey, "-o", "raw", "--at", fmt.Sprint(deleted-1)))
	o.fails("there was no object at "+settingsKey+" then", "get", settingsKey, "--at", fmt.Sprint(deleted))

	_, _, err := o.try("ls", "pods", "--at", "2d")
	require.ErrorContains(t, err, "the earliest usable time is ")
	_, advice, _ := strings.Cut(err.Error(), "as far as it can: ")
	require.Empty(t, follow(t, advice))
}

func TestADeletedDefinitionStillNamesItsObjects(t *testing.T) {
	o, store := newCluster(t)
	const definition, shelf = "/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com", "/registry/example.com/shelves/top"
	put(t, store, definition, shelfDefinition)
	at := fmt.Sprint(put(t, store, shelf, widgetJSON).Revision)
	deleteKey(t, store, shelf)
	deleteKey(t, store, definition)
	require.Equal(t, []string{shelf, shelf}, keysIn(o.run("history", "shelf", "top")))
	require.Equal(t, widgetJSON, o.run("get", "shelf", "top", "--at", at, "-o", "raw"))
	require.Equal(t, []string{definition, shelf}, keysIn(o.run("restore", "shelf", "--at", at, "--dry-run")))
}
