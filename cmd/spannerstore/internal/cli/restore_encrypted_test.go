package cli

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/kv"
)

// writeEncrypted writes an object as an apiserver that has just loaded a configuration would, and returns its revision.
func writeEncrypted(t *testing.T, store *kv.Store, configuration, key string, object storedtest.Object) string {
	t.Helper()
	keyring, err := stored.LoadKeyring(t.Context(), configuration)
	require.NoError(t, err)
	value, err := keyring.Seal(t.Context(), kubekeys.ResourceOf(key[len(defaultCluster):]), key, object.Stored())
	require.NoError(t, err)
	return fmt.Sprint(put(t, store, key, string(value)).Revision)
}

func TestEncryptedDefinitionsAreReadWithTheConfiguration(t *testing.T) {
	const definitionKey, ownerKey = "/registry/apiextensions.k8s.io/customresourcedefinitions/mice.example.com", "/registry/example.com/mice/shop/grey"
	definition := storedtest.New("apiextensions.k8s.io/v1 CustomResourceDefinition", "mice.example.com", "1").
		Set(`{spec: {group: example.com, scope: Namespaced, names: {kind: Mouse, singular: mouse}}}`)
	owner := storedtest.New("example.com/v1 Mouse", "grey", "2")
	loseOwner := func(resources string) (o operator, store *kv.Store, at, flag string) {
		o, store = newCluster(t)
		keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", resources, "one")
		writeEncrypted(t, store, keys, definitionKey, definition)
		writeEncrypted(t, store, keys, ownerKey, owner)
		at = writeEncrypted(t, store, keys, settingsKey, storedtest.New("v1 ConfigMap", "settings", "3").OwnedBy("operator", owner))
		deleteKey(t, store, ownerKey)
		deleteKey(t, store, settingsKey)
		return o, store, at, "--" + encryptionFlag + "=" + keys
	}

	o, store, at, flag := loseOwner(`"*.*"`)
	require.Contains(t, o.run("restore", "--at", at, settingsKey, "--yes", flag), "It belongs to mice.example.com/grey, which is gone.")
	require.Equal(t, []string{ownerKey, settingsKey}, revivedIn(o.run("restore", "--at", at, "-n", "shop", "--dry-run", flag)), "the owner comes first")
	require.Contains(t, o.run("history", "mouse", "grey", "-n", "shop", flag), "DELETED")
	deleteKey(t, store, definitionKey)
	require.Contains(t, o.run("history", "mouse", "grey", "-n", "shop", flag), "DELETED")

	o, _, at, _ = loseOwner(stored.CustomResourceDefinitions.Name)
	require.Contains(t, o.run("restore", "--at", at, settingsKey, "--yes"), "whether the owner exists cannot be told")
	o.fails("there is no object", "get", settingsKey)
}

// revivedIn returns the keys that a plan revives, in order.
func revivedIn(plan string) (keys []string) {
	for _, match := range regexp.MustCompile(`(?m)^revive +(\S+)`).FindAllStringSubmatch(plan, -1) {
		keys = append(keys, match[1])
	}
	return keys
}
