package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// follow runs a command line that was given as advice, which names its own database.
func follow(t *testing.T, line string, more ...string) string {
	t.Helper()
	words := strings.Fields(line)
	require.Equal(t, "spannerstore", words[0], line)
	return operator{t: t}.run(append(words[1:], more...)...)
}

func plannedKeys(plan string) []string {
	return regexp.MustCompile(`/registry/\S+`).FindAllString(plan, -1)
}

func putObject(t *testing.T, store *kv.Store, key string, object storedtest.Object) revision.Revision {
	t.Helper()
	return put(t, store, "/registry/"+key, string(object.Value())).Revision
}

func (o operator) object(key string) *stored.Object {
	o.t.Helper()
	return stored.NewObject([]byte(o.run("get", "/registry/"+key, "-o", "raw")))
}

func (o operator) actions(flags ...string) (actions []actionReport) {
	o.t.Helper()
	for line := range strings.Lines(o.run(append([]string{"history", "--summary", "-o", "json"}, flags...)...)) {
		actions = append(actions, parse[actionReport](o.t, line))
	}
	return actions
}

func configMap(name string) storedtest.Object {
	return storedtest.New("v1 ConfigMap", name, "1").By("installer", `{data: {colour: blue, size: small}}`)
}

func TestASummarysCommandUndoesItsActionAndNoOther(t *testing.T) {
	o, store := newCluster(t)
	var since revision.Revision
	for i := range 8 {
		since = putObject(t, store, fmt.Sprint("configmaps/shop/", i), configMap("a"))
	}
	bad := configMap("a").By("bad", `{data: {colour: red}}`)
	for i := range 7 {
		putObject(t, store, fmt.Sprint("configmaps/shop/", i), bad)
		if i == 3 {
			putObject(t, store, "configmaps/shop/7", configMap("a").By("bystander", `{data: {size: medium}}`))
		}
	}
	putObject(t, store, "configmaps/shop/added", storedtest.New("v1 ConfigMap", "added", "2").By("bad", `{data: {colour: red}}`))
	putObject(t, store, "configmaps/shop/0", bad.By("fixer", `{data: {size: large}}`))
	putObject(t, store, "configmaps/shop/1", bad.By("fixer", `{data: {colour: green}}`))

	actions := o.actions("--since", fmt.Sprint(since))
	require.Len(t, actions, 3)
	require.Regexp(t, ` --until \d+ -n shop --manager=bad --prune --database=`, actions[0].Undo[0])
	require.Regexp(t, ` --until \d+ configmaps/0 configmaps/1 -n shop --database=`, actions[2].Undo[0])
	done := follow(t, actions[0].Undo[0], "--yes")
	require.Contains(t, done, "skip    /registry/configmaps/shop/1\n        Left, as it has changed again since: data.colour (by fixer).")
	require.Contains(t, done, "reverted 6, deleted 1 and skipped 1")
	for key, want := range map[string]string{"0": "blue large", "1": "green small", "2": "blue small", "7": "blue medium"} {
		data := o.object("configmaps/shop/" + key).Strings("data")
		require.Equal(t, want, data["colour"]+" "+data["size"], key)
	}
	require.Empty(t, o.actions("--since", fmt.Sprint(since))[0].Undo, "nothing is left that it could undo")
}

func TestADeletedOwnerAndItsDependentGetOneCommand(t *testing.T) {
	o, store := newCluster(t)
	const definition, shelf = "/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com", "example.com/shelves/top"
	owner := storedtest.New("example.com/v1 Shelf", "top", "2").By("installer", `{size: 1}`)
	put(t, store, definition, shelfDefinition)
	putObject(t, store, shelf, owner)
	since := putObject(t, store, "configmaps/shop/owned", configMap("owned").OwnedBy("operator", owner))
	deleteKey(t, store, "/registry/"+shelf)
	deleteKey(t, store, "/registry/configmaps/shop/owned")

	for _, scope := range [][]string{nil, {"cm", "owned", "-n", "shop"}} {
		actions := o.actions(append(scope, "--since", fmt.Sprint(since))...)
		require.Len(t, actions, 1)
		require.Len(t, actions[0].Undo, 1)
		require.Equal(t, []string{"/registry/" + shelf, "/registry/configmaps/shop/owned"}, plannedKeys(follow(t, actions[0].Undo[0], "--dry-run")))
	}
	follow(t, o.actions("--since", fmt.Sprint(since))[0].Undo[0], "--yes")
	require.Equal(t, o.object(shelf).Meta().UID, o.object("configmaps/shop/owned").Meta().OwnerReferences[0].UID)
}

func TestRestoreTakesSeveralObjectsAsKubectlDoes(t *testing.T) {
	o, store := newCluster(t)
	keys := []string{"configmaps/default/c", "configmaps/shop/a", "configmaps/shop/b", "secrets/shop/a"}
	var at string
	for _, key := range keys {
		at = fmt.Sprint(putObject(t, store, key, configMap("a")))
	}
	for _, key := range keys {
		deleteKey(t, store, "/registry/"+key)
	}
	dir := t.TempDir()
	manifest := func(kind, metadata string) string {
		return fmt.Sprintf("apiVersion: v1\nkind: %s\nmetadata: {%s}\n---\n", kind, metadata)
	}
	require.NoError(t, os.Mkdir(filepath.Join(dir, "deeper"), 0o700))
	for name, text := range map[string]string{
		"one.yaml": manifest("ConfigMap", "name: a, namespace: shop") + manifest("ConfigMap", "name: refused, namespace: shop"),
		"two.yml":  manifest("ConfigMap", "name: c"), "README.md": "not a manifest", "deeper/three.json": manifest("Secret", "name: a, namespace: shop"),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	o.input = manifest("ConfigMap", "name: b")
	for args, want := range map[string][]int{
		"cm a b a -n shop":      {1, 2},
		"cm/b secret/a -n shop": {2, 3},
		"cm,secrets -n shop":    {1, 2, 3},
		"cm,secrets a -n shop":  {1, 3},
		"/registry/" + keys[0] + " /registry/secrets/ secret/a -n shop": {0, 3},
		"-f " + dir:               {0, 1},
		"-R -f " + dir:            {0, 1, 3},
		"-f - -n shop":            {2},
		"-f - -n shop --until 0s": {2},
	} {
		var wantKeys []string
		for _, i := range want {
			wantKeys = append(wantKeys, "/registry/"+keys[i])
		}
		require.Equal(t, wantKeys, plannedKeys(o.run(append([]string{"restore", "--at", at, "--dry-run"}, strings.Fields(args)...)...)), args)
	}
	for args, message := range map[string]string{
		"cm a typo -n shop":        "configmaps/typo -n shop has not existed",
		"cm a secret/a -n shop":    "either as RESOURCE NAME NAME",
		"-f - -n typo":             "has not existed",
		"-n other -f " + dir:       "is in the namespace shop",
		"cm a -f " + dir:           "either with -f or as arguments",
		"-f " + t.TempDir():        "there are no manifests",
		"-n shop --manager=":       "--manager is empty",
		"-n shop --until 2h":       "--until must be later",
		"-n shop --from backup.db": "none of the others can be",
	} {
		o.fails(message, append([]string{"restore", "--at", at, "--yes"}, strings.Fields(args)...)...)
	}
	_, notes, err := o.try("restore", "--at", at, "-n", "shop", "--manager", "kubectl")
	require.NoError(t, err)
	require.Contains(t, notes, "3 changes with no manager")
}

func TestATimeBeforeTheClusterBeganGetsCommandsThatWork(t *testing.T) {
	o, store := newCluster(t)
	putObject(t, store, "configmaps/shop/a", configMap("a"))
	before := o.run("ls", "/")
	_, _, err := o.try("restore", "-n", "shop", "--at", "20m", "--prune", "--yes")
	commands := regexp.MustCompile(`spannerstore .*`).FindAllString(err.Error(), -1)
	require.Len(t, commands, 2)
	require.Contains(t, follow(t, commands[0]), "configmaps/a created in shop")
	require.Contains(t, follow(t, commands[1]), "skip    /registry/configmaps/shop/a")
	require.Equal(t, before, o.run("ls", "/"))
	o.fails("where this cluster's history begins", "restore", "-n", "shop", "--at", "2h", "--until", "1h")
	require.Contains(t, o.run("restore", "-n", "shop", "--at", "20m", "--manager", "installer", "--prune", "--dry-run"), "delete  ")
}

func TestAReplacementIsOneActionWhoseUndoKeepsTheObjects(t *testing.T) {
	o, store := newCluster(t)
	putObject(t, store, "configmaps/shop/a", configMap("a"))
	since := putObject(t, store, "configmaps/shop/b", configMap("b"))
	for _, name := range []string{"a", "b"} {
		deleteKey(t, store, "/registry/configmaps/shop/"+name)
	}
	for _, name := range []string{"a", "b", "c"} {
		putObject(t, store, "configmaps/shop/"+name, storedtest.New("v1 ConfigMap", name, "2").By("kubectl-replace", `{data: {colour: red}}`))
	}
	actions := o.actions("--since", fmt.Sprint(since))
	require.Len(t, actions, 1)
	require.Equal(t, "configmaps/a and configmaps/b deleted and made again, configmaps/c created in shop kubectl-replace", actions[0].Summary+" "+actions[0].Manager)
	require.Contains(t, follow(t, actions[0].Undo[0], "--yes"), "reverted 2, deleted 1")
	require.Equal(t, "blue", o.object("configmaps/shop/a").Text("data", "colour"))
}

func TestASummarySaysThatItsCommandSkipsObjects(t *testing.T) {
	o, store := newCluster(t)
	since := fmt.Sprint(putObject(t, store, "configmaps/shop/first", configMap("first")))
	for _, name := range []string{"a", "b"} {
		putObject(t, store, "configmaps/shop/"+name, configMap(name))
	}
	putObject(t, store, "configmaps/shop/a", configMap("a").By("alice", `{data: {colour: red}}`))
	require.Equal(t, 1, o.actions("--since", since)[0].Skips)
	require.Contains(t, o.run("history", "--summary", "--since", since), "--prune")
	require.Contains(t, o.run("history", "--summary", "--since", since), "(It skips 1 object, and its plan says why.)")
}

func TestEachRestoreIsOneActionThatCanBeUndoneAlone(t *testing.T) {
	o, store := newCluster(t)
	putObject(t, store, "configmaps/blog/gone", configMap("gone"))
	putObject(t, store, "configmaps/shop/later", configMap("later"))
	at := fmt.Sprint(putObject(t, store, "configmaps/shop/edited", configMap("edited")))
	bad := configMap("any").By("bad", `{data: {colour: red}}`)
	deleteKey(t, store, "/registry/configmaps/blog/gone")
	putObject(t, store, "configmaps/shop/edited", bad)
	putObject(t, store, "configmaps/shop/later", bad)
	since := fmt.Sprint(putObject(t, store, "configmaps/shop/new", bad))
	o.run("restore", "--at", at, "--prune", "--yes", "-n", "shop", "cm/edited", "cm/new", "/registry/configmaps/blog/gone")
	o.run("restore", "--at", at, "--yes", "-n", "shop", "cm/later")

	actions := o.actions("--since", since)
	require.Len(t, actions, 2)
	require.Equal(t, "configmaps/new deleted, configmaps/gone created, configmaps/edited changed in blog and shop spannerstore", actions[0].Summary+" "+actions[0].Manager)
	require.Contains(t, follow(t, actions[0].Undo[0], "--yes"), "Revived 1, reverted 1, deleted 1 and skipped 0")
	require.Equal(t, "red blue", o.object("configmaps/shop/edited").Text("data", "colour")+" "+o.object("configmaps/shop/later").Text("data", "colour"))
}

func TestNothingReturnsForAnOwnerWhoseDefinitionIsGone(t *testing.T) {
	o, store := newCluster(t)
	const definition = "/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.example.com"
	owner := storedtest.New("example.com/v1 Shelf", "top", "2").By("installer", `{size: 1}`)
	put(t, store, definition, shelfDefinition)
	putObject(t, store, "example.com/shelves/top", owner)
	at := fmt.Sprint(putObject(t, store, "configmaps/shop/owned", configMap("owned").OwnedBy("operator", owner)))
	for _, key := range []string{"/registry/example.com/shelves/top", "/registry/configmaps/shop/owned", definition} {
		deleteKey(t, store, key)
	}
	plan := o.run("restore", "--at", at, "cm/owned", "-n", "shop", "--dry-run")
	require.Contains(t, plan, "skip    /registry/configmaps/shop/owned")
	require.Contains(t, plan, "It belongs to shelves.example.com/top")

	// The summary gives the owner's reason, as that has the way out.
	ownerDeleted := o.actions("--since", at)[0]
	require.Empty(t, ownerDeleted.Undo)
	require.Contains(t, ownerDeleted.NoUndo, "shelves.example.com/top: It needs crd/shelves.example.com, which is deleted")
	require.Contains(t, follow(t, strings.Split(ownerDeleted.NoUndo, "`")[1], "--yes"), "Revived 1, reverted 0, deleted 0 and skipped 0")
	require.Contains(t, follow(t, o.actions("--since", at)[0].Undo[0], "--yes"), "Revived 2, reverted 0, deleted 0 and skipped 0")
}

func TestTheAdviceForUndoingARestoreKeepsWhatOthersHaveDoneSince(t *testing.T) {
	for _, source := range []string{"--at", "--from"} {
		t.Run(source, func(t *testing.T) {
			o, store := newCluster(t)
			putObject(t, store, "namespaces/shop", storedtest.New("v1 Namespace", "shop", "2"))
			putObject(t, store, "configmaps/shop/deleted", configMap("deleted"))
			past := fmt.Sprint(putObject(t, store, "configmaps/shop/edited", configMap("edited")))
			if source == "--from" {
				past = filepath.Join(t.TempDir(), "backup.db")
				o.run("export", past)
			}
			deleteKey(t, store, "/registry/configmaps/shop/deleted")
			putObject(t, store, "configmaps/shop/edited", configMap("edited").By("alice", `{data: {colour: red}}`))
			_, advice, err := o.try("restore", source, past, "-n", "shop", "--yes")
			require.NoError(t, err)
			putObject(t, store, "configmaps/shop/later", configMap("later"))

			summary := follow(t, strings.Split(advice, "`")[1])
			follow(t, regexp.MustCompile(`undo: (.*)`).FindStringSubmatch(summary)[1], "--yes")
			require.Equal(t, []string{"/registry/configmaps/shop/edited", "/registry/configmaps/shop/later"}, plannedKeys(o.run("ls", "cm")))
			require.Equal(t, "red", o.object("configmaps/shop/edited").Text("data", "colour"))
		})
	}
}
