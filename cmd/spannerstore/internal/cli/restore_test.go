package cli

import (
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestRestoreShowsThePlanAsksAndCanBeUndone(t *testing.T) {
	o, store := newCluster(t)
	const namespace, secret, newer = "/registry/namespaces/shop", "/registry/secrets/shop/login", "/registry/configmaps/shop/newer"
	put(t, store, namespace, widgetJSON)
	put(t, store, secret, ciphertext)
	at := fmt.Sprint(put(t, store, settingsKey, settings("blue")).Revision)
	put(t, store, settingsKey, settings("red"))
	put(t, store, newer, settings("red"))
	deleteKey(t, store, "/registry/pods/default/web")
	put(t, store, "/registry2/configmaps/shop/settings", "another cluster")
	deleteKey(t, store, secret)
	deleteKey(t, store, namespace)
	untouched := o.run("ls", "/")

	plan, summary, err := o.try("restore", "--at", at, "-n", "shop", "--dry-run", "--yes")
	require.NoError(t, err)
	require.Equal(t, "revert  "+settingsKey+"\nrevive  "+secret+"\nrevive  "+namespace+"\nskip    "+newer+"\n        It is newer. --prune deletes what is newer.\n", plan)
	require.Contains(t, summary, "2 to revive, 1 to revert and 0 to delete")
	require.Contains(t, summary, "Skipped: 1 object")
	require.Equal(t, plan, o.fails("nothing was restored", "restore", "--at", at, "-n", "shop"))
	require.Equal(t, "delete  "+newer+"\n", o.run("restore", "--at", at, "cm", "newer", "-n", "shop", "--prune", "--dry-run"))
	require.Len(t, keysIn(o.run("restore", "--at", at, "--all", "--prune", "--dry-run")), 5)
	require.Equal(t, untouched, o.run("ls", "/"))

	o.input = "y\n"
	done, advice, err := o.try("restore", "--at", at, "-n", "shop")
	require.NoError(t, err)
	require.Equal(t, plan+"Revived 2, reverted 1, deleted 0 and skipped 1.\n", done)
	require.Equal(t, ciphertext, o.run("get", secret, "-o", "raw"))
	require.Equal(t, settings("blue"), o.run("get", settingsKey, "-o", "raw"))
	require.NotContains(t, o.run("restore", "--at", at, "-n", "shop"), "rev")

	beforeRestore := regexp.MustCompile(`To undo it, .* --since (\d+)`).FindStringSubmatch(advice)[1]
	lines := strings.Split(o.run("restore", "-n", "shop", "-y", "-o", "json", "--at", beforeRestore, "--prune"), "\n")
	require.Equal(t, restore.Outcome{Reverted: 1, Deleted: 1, Skipped: 1}, parse[restoreReport](t, lines[3]).Outcome)
	require.Contains(t, parse[stepReport](t, lines[2]).Reason, "contains objects that stay")
	require.ElementsMatch(t, append(keysIn(untouched), namespace), keysIn(o.run("ls", "/")))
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

func TestRestoreTiesNothingToAnOwnerThatIsMadeAgainWhileItAsks(t *testing.T) {
	const ownerKey = "/registry/deployments/shop/web"
	owner, orphan := storedtest.New("apps/v1 Deployment", "web", "1"), storedtest.New("v1 ConfigMap", "settings", "2")
	for _, ownerWasDeleted := range []bool{true, false} {
		o, store := newCluster(t)
		put(t, store, ownerKey, string(owner.Value()))
		at := fmt.Sprint(put(t, store, settingsKey, string(orphan.OwnedBy("kubectl", owner).Value())).Revision)
		put(t, store, settingsKey, string(orphan.Value()))
		if ownerWasDeleted {
			deleteKey(t, store, ownerKey)
		}
		o.beforeInput = func() { put(t, store, ownerKey, string(storedtest.New("apps/v1 Deployment", "web", "3").Value())) }
		require.Contains(t, o.fails("changed after the plan", "restore", "--at", at, "-n", "shop"), "Skipped "+settingsKey)
		require.Equal(t, string(orphan.Value()), o.run("get", settingsKey, "-o", "raw"))
	}
}

func TestRestoreRefusesAnUnclearScope(t *testing.T) {
	o, _ := newCluster(t)
	o.fails("say how far to go back", "restore", "--all")
	for message, args := range map[string][]string{
		"say what to restore":                 {"-n", ""},
		"takes no resource or namespace":      {"--all", "-n", "shop"},
		"say which configmaps to restore":     {"cm"},
		"one cluster at a time":               {"--all", "--prefix", "/"},
		"is not under /registry/":             {"/registry2/pods/"},
		"--force is for objects that":         {"-n", "default", "--force"},
		"namespaces/shpo has not existed":     {"-n", "shpo"},
		"namespaces/typo has not existed":     {"cm", "-n", "typo"},
		"pods/wbe -n default has not existed": {"pods", "wbe"},
		"needs the EncryptionConfiguration":   {"--all", "--encryption-provider-config", "absent.yaml"},
		"a name goes with one namespace":      {"cm", "settings", "-A"},
	} {
		o.fails(message, append([]string{"restore", "--at", "0s", "--yes", "--prune"}, args...)...)
	}
}

func TestRestoreSkipsWithoutFailingUntilItIsForced(t *testing.T) {
	o, store := newCluster(t)
	original := storedtest.New("v1 ConfigMap", "settings", "1").Set(`{data: {colour: blue}}`)
	at := fmt.Sprint(put(t, store, settingsKey, string(original.Value())).Revision)
	deleteKey(t, store, settingsKey)
	put(t, store, settingsKey, string(storedtest.New("v1 ConfigMap", "settings", "2").Set(`{data: {colour: red}}`).Value()))

	require.Contains(t, o.run("restore", "--at", at, "-n", "shop", "--yes"), "skip    "+settingsKey+"\n        It was deleted and made again")
	require.Contains(t, o.run("restore", "--at", at, "cm/settings", "-n", "shop", "--force", "--yes", "--diff"), "-  colour: red\n+  colour: blue\n")
	restored := stored.NewObject([]byte(o.run("get", settingsKey, "-o", "raw")))
	require.Equal(t, "blue", restored.Text("data", "colour"))
	require.Equal(t, storedtest.UID("2"), restored.Meta().UID)
}

func TestDiffsOfEncryptedSecrets(t *testing.T) {
	o, store := newCluster(t)
	const key = "/registry/secrets/shop/login"
	keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "one")
	keyring, err := stored.LoadKeyring(t.Context(), keys)
	require.NoError(t, err)
	write := func(password string) string {
		value, err := keyring.Seal(t.Context(), stored.Secrets, key, storedtest.New("v1 Secret", "login", "1").Set(`{data: {password: `+password+`}}`).Stored())
		require.NoError(t, err)
		return fmt.Sprint(put(t, store, key, string(value)).Revision)
	}
	at := write("b2xk")
	write("bmV3")
	for _, command := range [][]string{{"restore", "--at", at, "--dry-run"}, {"history", "--since", at}} {
		run := func(flags ...string) string { return o.run(slices.Concat(command, []string{key, "--diff"}, flags)...) }
		require.Contains(t, run(), "(no diff: the value is encrypted with aesgcm:v1:one")
		require.Contains(t, run("--encryption-provider-config", keys), "-  password: '*** (before)'\n+  password: '*** (after)'\n")
		require.Contains(t, run("--encryption-provider-config", keys, "--show-secrets"), "password: b2xk")
	}
	o.fails("decrypts none of the values", "restore", "--at", at, key, "--yes", "--encryption-provider-config", storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "other"))
}
