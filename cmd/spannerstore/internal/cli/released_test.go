package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// These commands and flags are in scripts. Add to them at each release, and never remove one.
func TestReleasedCommandsAndFlagsStay(t *testing.T) {
	const selector = "--prefix /a --namespace a -n a"
	for name, flags := range map[string]string{
		"init":   "--print",
		"import": "--prefix /a --from-etcd a,b --cacert a --cert a --key a --insecure-skip-tls-verify --insecure-transport --restart --abort",
		"export": "--prefix /a --at 20m",
		"status": "--prefix /a --min-retention 1d",
		"ls":     selector + " -o text",
		"get":    selector + " -o yaml -o raw",
		"watch":  selector + " -o text",
		"rm":     selector + " --yes -y",
	} {
		cmd, _, err := New().Find([]string{name})
		require.NoError(t, err)
		require.Equal(t, name, cmd.Name())
		require.NoError(t, cmd.ParseFlags(strings.Fields("--database a --output json -o json "+flags)), name)
		require.Empty(t, cmd.Flags().Args(), name)
	}
}
