package cli

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
)

func TestRestoreShowsThePlanAsksAndCanBeUndone(t *testing.T) {
	o, store := newCluster(t)
	const namespace, secret, newer = "/registry/namespaces/shop", "/registry/secrets/shop/login", "/registry/configmaps/shop/newer"
	put(t, store, namespace, widgetJSON)
	put(t, store, secret, ciphertext)
	at := fmt.Sprint(put(t, store, settingsKey, settings("blue")).Revision)
	put(t, store, settingsKey, settings("red"))
	put(t, store, newer, settings("red"))
	put(t, store, "/registry/pods/default/web", "another namespace")
	put(t, store, "/registry2/configmaps/shop/settings", "another cluster")
	deleteKey(t, store, secret)
	deleteKey(t, store, namespace)
	untouched := o.run("ls", "/")

	plan, summary, err := o.try("restore", "--at", at, "-n", "shop", "--dry-run", "--yes")
	require.NoError(t, err)
	require.Equal(t, "revert  "+settingsKey+"\nrevive  "+secret+"\nrevive  "+namespace+"\n", plan)
	require.Contains(t, summary, "2 to revive, 1 to revert and 0 to delete")
	require.Contains(t, summary, "Newer, and left alone: 1 object, such as "+newer)
	require.Equal(t, plan, o.fails("nothing was restored", "restore", "--at", at, "-n", "shop"))
	require.Equal(t, "delete  "+newer+"\n", o.run("restore", "--at", at, "cm", "newer", "-n", "shop", "--prune", "--dry-run"))
	require.Len(t, keysIn(o.run("restore", "--at", at, "--all", "--prune", "--dry-run")), 5)
	require.Equal(t, untouched, o.run("ls", "/"))

	o.input = "y\n"
	done, advice, err := o.try("restore", "--at", at, "-n", "shop")
	require.NoError(t, err)
	require.Equal(t, plan+"Revived 2, reverted 1, deleted 0 and skipped 0.\n", done)
	require.Equal(t, ciphertext, o.run("get", secret, "-o", "raw"))
	require.Equal(t, settings("blue"), o.run("get", settingsKey, "-o", "raw"))
	require.Empty(t, o.run("restore", "--at", at, "-n", "shop"))

	undo := regexp.MustCompile(`To undo it, use (.*)\.\n`).FindStringSubmatch(advice)[1]
	lines := strings.Split(o.run(append([]string{"restore", "-n", "shop", "-y", "-o", "json"}, strings.Fields(undo)...)...), "\n")
	require.Equal(t, restore.Outcome{Reverted: 1, Deleted: 2}, parse[restoreReport](t, lines[3]).Outcome)
	require.Equal(t, keysIn(untouched), keysIn(o.run("ls", "/")))
	require.Equal(t, settings("red"), o.run("get", settingsKey, "-o", "raw"))
}

// slowAnswer says yes after something else has happened.
type slowAnswer func()

func (meanwhile slowAnswer) Read(into []byte) (int, error) {
	meanwhile()
	return copy(into, "y"), io.EOF
}

func TestRestoreReportsWhatChangedWhileItAsked(t *testing.T) {
	o, store := newCluster(t)
	at := fmt.Sprint(put(t, store, settingsKey, settings("blue")).Revision)
	put(t, store, settingsKey, settings("red"))
	var out strings.Builder
	cmd := New()
	cmd.SetArgs([]string{"restore", settingsKey, "--at", at, "--database", o.database})
	cmd.SetIn(slowAnswer(func() { put(t, store, settingsKey, settings("green")) }))
	cmd.SetOut(&out)
	cmd.SetErr(io.Discard)
	require.ErrorContains(t, cmd.ExecuteContext(t.Context()), "1 object changed after the plan; to restore that too, run it again with --at "+at)
	require.Contains(t, out.String(), "Skipped "+settingsKey)
	require.Equal(t, settings("green"), o.run("get", settingsKey, "-o", "raw"))
}

func TestRestoreRefusesAnUnclearScope(t *testing.T) {
	o, _ := newCluster(t)
	o.fails("say how far to go back", "restore", "--all")
	for message, args := range map[string][]string{
		"say what to restore":             {"-n", ""},
		"takes no resource or namespace":  {"--all", "-n", "shop"},
		"say which configmaps to restore": {"cm"},
		"one cluster at a time":           {"--all", "--prefix", "/"},
		"is not under /registry/":         {"/registry2/pods/"},
		"a name goes with one namespace":  {"cm", "settings", "-A"},
	} {
		o.fails(message, append([]string{"restore", "--at", "0s", "--yes", "--prune"}, args...)...)
	}
}
