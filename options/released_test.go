package options_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
)

// These flags are in servers' manifests. Add to them at each release, and never remove one.
func TestReleasedFlagsStay(t *testing.T) {
	const database = "projects/p/instances/i/databases/d"
	for _, poller := range []spannerstore.PollerMode{"auto", "follow", "window"} {
		spanner, _, err := parse("--storage-backend=spanner", "--spanner-database="+database, "--spanner-create-schema",
			"--spanner-database-overrides=/events#"+database, "--spanner-poller="+string(poller),
			"--spanner-watch-history-size=64Mi", "--spanner-progress-interval=2s")
		require.NoError(t, err)
		require.NoError(t, spanner.Validate())
		require.True(t, spanner.Enabled())
		require.Equal(t, []string{"/events#" + database}, spanner.DatabaseOverrides)
		require.Equal(t, spannerstore.Config{
			Database: database, CreateSchema: true, Poller: poller, HistoryBytes: 64 << 20, ProgressInterval: 2 * time.Second,
		}, spanner.Config)
	}
}

func TestReleasedConnectionFlagsStay(t *testing.T) {
	for flags, want := range map[string]spannerstore.Connection{
		"--spanner-endpoint=omni:15000 --spanner-omni --spanner-plain-text": {Endpoint: "omni:15000", Omni: true, PlainText: true},
		"--spanner-endpoint=omni:15000 --spanner-omni --spanner-ca-file=ca --spanner-cert-file=cert --spanner-key-file=key": {
			Endpoint: "omni:15000", Omni: true, CAFile: "ca", CertFile: "cert", KeyFile: "key",
		},
	} {
		spanner, _, err := parse(strings.Fields("--storage-backend=spanner --spanner-database=projects/p/instances/i/databases/d " + flags)...)
		require.NoError(t, err)
		require.NoError(t, spanner.Validate())
		require.Equal(t, want, spanner.Config.Connection)
	}
}
