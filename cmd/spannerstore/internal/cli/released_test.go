package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// These commands and flags are in scripts. Add to them at each release, and never remove one.
func TestReleasedCommandsAndFlagsStay(t *testing.T) {
	const (
		global   = "--database a --spanner-endpoint a --spanner-omni --spanner-plain-text --spanner-ca-file a --spanner-cert-file a --spanner-key-file a "
		output   = "--output json -o json "
		selector = output + "--prefix /a --tenant a --namespace a -n a "
		many     = selector + "--all-namespaces -A "
	)
	root := New()
	root.InitDefaultVersionFlag()
	require.NoError(t, root.ParseFlags([]string{"--version", "-v"}))
	for name, flags := range map[string]string{
		"init":  output + "-o text --print --version-retention 7d",
		"check": output + "-o text --max-commit-latency 1s --max-read-latency 1s --max-stream-delay 1s --min-retention 1d",
		"import": output + "-o text --prefix /a --from-etcd a,b --cacert a --cert a --key a --insecure-skip-tls-verify --insecure-transport " +
			"--restart --abort --follow --to /b --tenant a --user a --password a",
		"export":  output + "-o text --prefix /a --at 20m --gzip --tenant a --to /b --each-tenant",
		"drop":    output + "-o text --prefix /a --tenant a --quiet-for 1s --yes -y",
		"status":  output + "-o text --prefix /a --tenant a --min-retention 1d",
		"version": output + "-o text",
		"ls":      many + "-o text --at 20m",
		"get":     many + "-o yaml -o raw --at 20m",
		"watch":   many + "-o text",
		"history": many + "-o text --since 20m --diff --until 1m --summary --who --manager a --type deleted --audit-log a --show-secrets --encryption-provider-config a",
		"restore": many + "-o text --at 20m --all --dry-run --keep-uids --prune --yes -y --diff --force --show-secrets --encryption-provider-config a",
		"rm":      selector + "-o text --yes -y",

		"tenant add":   output + "--own-keys --quota 1Gi --write-quota 1 --state serving",
		"tenant set":   output + "--quota 1Gi --write-quota 1 --state serving",
		"tenant ls":    output,
		"tenant clone": output + "--at 20m",
		"serve": "--name a --listen-client-urls a,b --advertise-client-urls a,b --listen-metrics-urls a,b --tenants " +
			"--cert-file a --key-file a --trusted-ca-file a --client-cert-auth --client-cert-allowed-hostname a,b --client-crl-file a " +
			"--cipher-suites a,b --tls-min-version TLS1.2 --tls-max-version TLS1.3 " +
			"--max-request-bytes 1 --max-requests 1 --max-streams 1 --max-watches 1 --shutdown-delay 1s --shutdown-timeout 1s " +
			"--admin-name a --default-quota 1Gi --default-write-quota 1 --memory-budget 1Gi --tenant-memory 1Gi " +
			"--spanner-create-schema --spanner-poller auto --watch-history-bytes 1 --watch-progress-notify-interval 1s --v 0 -v 0",
	} {
		cmd, _, err := New().Find(strings.Fields(name))
		require.NoError(t, err)
		require.Equal(t, "spannerstore "+name, cmd.CommandPath())
		require.NoError(t, cmd.ParseFlags(strings.Fields(global+flags)), name)
		require.Empty(t, cmd.Flags().Args(), name)
	}
}
