package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// hostile clears the screen in two ways, and starts a line of its own.
const hostile = "\x1b[2J\u009b2J\x7f\r\nforged"

func requireHarmless(t *testing.T, printed string, args ...string) {
	t.Helper()
	require.Contains(t, printed, "forged", args)
	require.NotRegexp(t, `[\x1b\x{9b}\x7f\r]|(?m)^forged`, printed, args)
}

func TestStoredTextNeverDrivesTheTerminal(t *testing.T) {
	o, store := newCluster(t)
	const ofUnknownKind, inOldVersion = "/registry/configmaps/odd/kind", "/registry/pods/odd/version"
	envelope, err := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: hostile}}).Marshal()
	require.NoError(t, err)
	put(t, store, ofUnknownKind, "k8s\x00"+string(envelope))
	put(t, store, "/registry/odd"+hostile+"/name", "{}")
	put(t, store, inOldVersion, `{"apiVersion":"\u001b\nforged","kind":"Pod"}`)
	at := fmt.Sprint(put(t, store, loginKey, "k8s:enc:aescbc:v1:"+hostile+":old").Revision)
	put(t, store, loginKey, "k8s:enc:aescbc:v1:"+hostile+":new")
	deleteKey(t, store, inOldVersion)

	for _, args := range [][]string{
		{"get", loginKey},
		{"get", ofUnknownKind},
		{"get", "secrets", "-n", "shop"},
		{"get", "od"},
		{"ls", "-o", "json"},
		{"ls", "secrets", "-o", "json"},
		{"history", "--diff"},
		{"history", "--diff", "-o", "json"},
		{"restore", loginKey, "--at", at, "--diff", "--dry-run"},
		{"restore", inOldVersion, "--at", at, "--dry-run"},
	} {
		stdout, stderr, _ := o.try(args...) // An error is printed too.
		requireHarmless(t, stdout+stderr, args...)
	}
	require.Contains(t, o.run("__complete", "get", "odd"), `odd\x1b[2J`)
}

func TestEveryCommandsMessagesAreEscaped(t *testing.T) {
	var stderr strings.Builder
	root := New()
	root.AddCommand(&cobra.Command{Use: "careless", RunE: func(cmd *cobra.Command, _ []string) error {
		cmd.PrintErrln("Warning: " + hostile)
		return errors.New(hostile)
	}})
	root.SetArgs([]string{"careless"})
	root.SetErr(&stderr)
	require.Error(t, root.ExecuteContext(t.Context()))
	requireHarmless(t, stderr.String())
	require.Equal(t, 2, strings.Count(stderr.String(), "forged"))
}

func TestEscapedObjectsKeepTheirMeaning(t *testing.T) {
	o, store := newCluster(t)
	put(t, store, settingsKey, settings(`\u001b[2J\u009b2J\u007f\r\nforged`))
	for _, as := range []string{"json", "yaml"} {
		printed := o.run("get", settingsKey, "-o", as)
		requireHarmless(t, printed, as)
		var parsed corev1.ConfigMap
		require.NoError(t, yaml.Unmarshal([]byte(printed), &parsed))
		require.Equal(t, hostile, parsed.Data["colour"])
	}
}

func TestRawBytesStayOffATerminal(t *testing.T) {
	o, store := newCluster(t)
	put(t, store, loginKey, hostile)
	require.Equal(t, hostile, o.run("get", loginKey, "-o", "raw"))

	cmd := New()
	cmd.SetArgs([]string{"get", loginKey, "-o", "raw", "--database", o.database})
	cmd.SetOut(newTerminal(t))
	cmd.SetErr(io.Discard)
	require.ErrorContains(t, cmd.ExecuteContext(t.Context()), "not plain text")
}

func TestATerminalStillGetsItsProgressBar(t *testing.T) {
	var display progressDisplay
	root := New()
	root.AddCommand(&cobra.Command{Use: "slow", Run: func(cmd *cobra.Command, _ []string) {
		display = newProgress(cmd.ErrOrStderr())
	}})
	terminal := newTerminal(t)
	root.SetArgs([]string{"slow"})
	root.SetErr(terminal)
	require.NoError(t, root.ExecuteContext(t.Context()))
	require.Equal(t, &barProgress{w: terminal}, display)
}

func newTerminal(t *testing.T) *os.File {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { terminal.Close() })
	return terminal
}
