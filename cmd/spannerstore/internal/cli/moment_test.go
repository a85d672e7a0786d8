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
		"2026-03-01T10:30:00+0100", "2026-03-01 10:30:00 +0100", "2026-03-01 10:30 +01:00", "2026-03-01 09:30:00 UTC",
		"2026-03-01 09:30", "2026-03-01 9:30 utc", "20260301T093000Z", "20260301T173000+0800",
		"Sun Mar  1 09:30:00 UTC 2026", "Sun Mar  1 09:30:00 AM UTC 2026", "Sun, 01 Mar 2026 10:30:00 +0100",
		"09:30:00.000Z", "09:30Z", "09:30", "10:30+01:00", "23:30-10:00",
		"1439m", "23h59m", "23.5h29m", "0d23h59m", "1439 minutes ago", "86340 seconds", "86340s",
		"1772357400000000999", "1772357400000000999 (2026-03-01T09:30:00Z)",
	} {
		locate, err := parseMoment(typed, time.UTC)
		require.NoError(t, err, typed)
		require.EqualValues(t, 1772357400000000999, locate(now), typed)
	}
}

func TestDurationsOfTheManual(t *testing.T) {
	now := time.Date(2026, 3, 2, 9, 30, 0, 0, time.UTC)
	for typed, ago := range map[string]time.Duration{
		"20m": 20 * time.Minute, "1.5h": 90 * time.Minute, "2d": 48 * time.Hour,
		"5 minutes ago": 5 * time.Minute, "1 hour ago": time.Hour, "2 days ago": 48 * time.Hour, "1 week": 7 * 24 * time.Hour,
	} {
		var flag timeFlag
		require.NoError(t, flag.Set(typed))
		require.Equal(t, now.Add(-ago), flag.resolve(now), typed)
	}
}

func TestUnclearTimesAreRefused(t *testing.T) {
	for typed, want := range map[string]string{
		"":                        "give how long ago",
		"yesterday":               "give how long ago",
		"2 months":                "give how long ago",
		"1 30m":                   "give how long ago",
		"+20m":                    "give how long ago",
		"1.5d":                    "give how long ago",
		"-20m":                    "give how long ago",
		"100000y":                 "give how long ago",
		"01/03/2026 09:30":        "give how long ago",
		"2026-03-01 09:30:00 CST": "a time with its zone",
		"2026-03-01 09:30":        "add Z for UTC, or an offset such as this machine's +01:00",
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
	for typed, future := range map[string]bool{"9999-01-01T00:00:00Z": true, "0001-01-01T00:00:00Z": false, "200y": false} {
		require.NoError(t, flag.Set(typed))
		require.Equal(t, future, flag.resolve(now).After(now), typed)
		require.NotZero(t, flag.resolve(now))
	}
}
