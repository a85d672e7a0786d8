package stored_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

func TestADiffHidesTheValuesOfSecrets(t *testing.T) {
	before := storedtest.New("v1 Secret", "login", "1").Set(`{data: {same: c2VjcmV0MQ==, changed: c2VjcmV0Mg==, removed: c2VjcmV0Mw==},
		metadata: {annotations: {team: shop, kubectl.kubernetes.io/last-applied-configuration: c2VjcmV0, other/original: '{"stringData":{"a":"c2VjcmV0"}}'}}}`)
	after := before.Set(`{data: {changed: c2VjcmV0NA==, removed: null, added: c2VjcmV0NQ==}}`)
	for _, sides := range [][2]*stored.Object{{before.Stored(), after.Stored()}, {nil, after.Stored()}, {before.Stored(), nil}} {
		hidden, err := stored.Diff(sides[0], sides[1], false)
		require.NoError(t, err)
		require.NotContains(t, hidden, "c2VjcmV0")
		require.Equal(t, sides[0] == nil || sides[1] == nil, strings.Contains(hidden, "team: shop"))
		shown, err := stored.Diff(sides[0], sides[1], true)
		require.NoError(t, err)
		require.Contains(t, shown, "same: c2VjcmV0MQ==")
	}
	hidden, err := stored.Diff(before.Stored(), after.Stored(), false)
	require.NoError(t, err)
	require.Contains(t, hidden, "-  changed: '*** (before)'\n-  removed: '***'\n+  added: '***'\n+  changed: '*** (after)'\n   same: '***'\n")
}

func TestAKeyringKnowsTheGroupOfEachResource(t *testing.T) {
	keyring, err := stored.LoadKeyring(t.Context(), storedtest.WriteKeys(t.TempDir(), "aescbc", `secrets, events, deployments.apps, "*.example.com"`, "one"))
	require.NoError(t, err)
	for name, want := range map[string]string{
		"secrets": "aescbc:v1:one", "events": "aescbc:v1:one", "deployments": "aescbc:v1:one", "widgets.example.com": "aescbc:v1:one", "pods": "", "daemonsets": "",
	} {
		key, err := keyring.CurrentKey(t.Context(), kubekeys.Named(name))
		require.NoError(t, err)
		require.Equal(t, want, key, name)
	}
}

func TestAnyNameIsOneWordToAShell(t *testing.T) {
	for name, want := range map[string]string{
		"system:node": "system:node", "an auditor": "'an auditor'", "$(x)": "'$(x)'", "it's": `$'it\'s'`, "a\nb": `$'a\nb'`, "": "''",
	} {
		require.Equal(t, want, stored.ShellWord(name))
	}
}
