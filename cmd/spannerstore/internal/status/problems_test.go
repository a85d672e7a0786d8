package status

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/check"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// These states take hours to reach, or are ones that the emulator refuses.
func TestProblemsOfAge(t *testing.T) {
	now := revision.FromTime(time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC))
	ago := func(d time.Duration) revision.Revision { return now.Add(-d).Last() }
	const day = 24 * time.Hour
	expired := []table.Row{{Revision: ago(2 * time.Hour), TTL: time.Hour}}
	for name, test := range map[string]struct {
		versions, changes string
		minimum           time.Duration
		heads             engine.Revisions
		expiring          []table.Row
		want              string
	}{
		"long versions, compacted":   {"7d", "1d", 0, engine.Revisions{Revision: ago(0), Floor: ago(time.Hour)}, nil, ""},
		"long versions, uncompacted": {"7d", "1d", 0, engine.Revisions{Revision: ago(0), Origin: ago(2 * day)}, nil, "(retention_period = '168h')"},
		"as long as asked":           {"48h", "1d", 2 * day, engine.Revisions{}, nil, ""},
		"short versions":             {"600s", "1d", 0, engine.Revisions{}, nil, "(version_retention_period = '1h')"},
		"short changes":              {"1h", "30m", 0, engine.Revisions{}, nil, "(retention_period = '24h')"},
		"expiry stuck":               {"1h", "1d", 0, engine.Revisions{Revision: ago(0)}, expired, "are still there"},
		"servers stopped":            {"1h", "1d", 0, engine.Revisions{Revision: ago(90 * time.Minute)}, expired, ""},
		"just imported":              {"1h", "1d", 0, engine.Revisions{Revision: ago(0), Reset: ago(time.Second)}, expired, ""},
	} {
		seen := Observations{Revisions: test.heads, expiring: test.expiring, Schema: schema.State{
			Version: schema.Version, StreamWatchesTable: true,
			DatabaseOptions: map[string]string{"version_retention_period": test.versions},
			StreamOptions:   map[string]string{"retention_period": test.changes, "value_capture_type": "NEW_ROW_AND_OLD_VALUES"},
		}}
		problems := seen.Problems(test.minimum)
		if test.want == "" {
			require.Empty(t, problems, name)
			continue
		}
		require.Len(t, problems, 1, name)
		require.Contains(t, problems[0], test.want, name)
	}
}

// The emulator refuses so short a period.
func TestCheckFindsAShortStreamRetention(t *testing.T) {
	seen := Observations{Schema: schema.State{StreamOptions: map[string]string{"retention_period": "30m"}}}
	report := check.NewReport(seen.database)
	report.Record(check.StreamRetention, seen.StreamRetention(), seen.streamRetentionProblem())
	require.Equal(t, []check.Name{check.StreamRetention}, report.Problems())
	require.Contains(t, report.Finding(check.StreamRetention).Fix, "(retention_period = '24h')")
}

func TestAnExportOfAStoppedClusterIsNoSignOfAnApiserver(t *testing.T) {
	now := revision.FromTime(time.Now())
	seen := Observations{
		Revisions: engine.Revisions{Revision: now.Last()}, Schema: schema.State{Version: schema.Version, StreamWatchesTable: true},
		expiring: []table.Row{{Revision: now.Add(-time.Hour).Last(), TTL: time.Minute}},
	}
	seen.Schema.StreamOptions = map[string]string{"value_capture_type": "NEW_ROW_AND_OLD_VALUES"}
	require.Len(t, seen.Problems(0), 1)
	seen.exports = []engine.Export{{Noted: seen.Revision}}
	require.Empty(t, seen.Problems(0))
}
