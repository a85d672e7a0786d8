package cli

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTimesAsPeopleWriteThem(t *testing.T) {
	now := time.Date(2026, 3, 2, 9, 29, 0, 0, time.UTC)
	for _, typed := range []string{
		"2026-03-01T09:30:00Z", "2026-03-01t09:30:00.000000z", " 2026-03-01T10:30+01:00\r\n", "2026-03-01 04:30:00-05:00",
		"2026-03-01T10:30:00+0100", "2026-03-01 10:30:00 +0100", "2026-03-01 09:30:00 UTC", "2026-03-01 09:30:00 +0000 UTC",
		"2026-03-01 09:30", "2026-03-01 9:30 utc", "2026-03-01 09:30:00+00", `"2026-03-01T09:30:00Z"`, "2026/03/01 09:30:00",
		"Sun Mar  1 09:30:00 UTC 2026", "Sun Mar  1 09:30:00 AM UTC 2026", "Sun, 01 Mar 2026 10:30:00 +0100",
		"20260301T093000Z", "20260301t0930z", "20260301T173000+0800", "2026-03-01 17:30:00 +0800 CST", "2026-03-01 03:30:00 -0600 CST",
		"2026-03-01 15:15:00 +0545 +0545", "2026-03-01 10:30:00.000000123 +0100 CET m=+0.000012001",
		"09:30:00.000Z", "09:30", "10:30+01:00",
		"1439m", "-23h59m", "23.5h29m", "0.5d 719 minutes ago", "86340s", "23 hours 59 min",
		"1772357400000000999", "1772357400000000999 (2026-03-01T09:30:00Z)",
	} {
		locate, err := parseMoment(typed, time.UTC)
		require.NoError(t, err, typed)
		require.EqualValues(t, 1772357400000000999, locate(now), typed)
	}
}

func TestUnclearTimesAreRefused(t *testing.T) {
	for typed, want := range map[string]string{
		"":                        "give how long ago",
		"yesterday":               "give how long ago",
		"2 months":                "give how long ago",
		"01/03/2026 09:30":        "give how long ago",
		"2026-03-01 09:30:00 CST": "a time with its zone",
		"2026-03-01 09:30":        "add Z for UTC, or +01:00 for this machine's",
		"20260301T093000":         "add Z for UTC",
		"2026-03-01":              "add Z for UTC",
		"09:30":                   "add Z for UTC",
		"20":                      "needs its unit",
		"99999999999999999999":    "not a revision",
	} {
		_, err := parseMoment(typed, time.FixedZone("CET", 3600))
		require.ErrorContains(t, err, want, typed)
	}
}

func TestDistantTimesKeepTheirOrder(t *testing.T) {
	now := time.Date(2026, 3, 2, 9, 30, 0, 0, time.UTC)
	var flag timeFlag
	require.Zero(t, flag.resolve(now))
	for typed, future := range map[string]bool{"9999-01-01T00:00:00Z": true, "0001-01-01T00:00:00Z": false, "100000y": false} {
		require.NoError(t, flag.Set(typed))
		require.Equal(t, future, flag.resolve(now).After(now), typed)
		require.NotZero(t, flag.resolve(now))
	}
}
