package cli

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/common/model"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// timeFlag is a flag that names a point in the past. Durations count back from
// Spanner's clock, so it is resolved only once that is known.
type timeFlag struct {
	text string
	// locate is nil if the flag was not given.
	locate func(now time.Time) revision.Revision
}

func addTimeFlag(cmd *cobra.Command, name, usage string) *timeFlag {
	flag := &timeFlag{}
	cmd.Flags().Var(flag, name, usage+": how long ago (20m, 1.5h, 2d), a date and time, or a revision")
	return flag
}

func (f *timeFlag) Type() string   { return "time" }
func (f *timeFlag) String() string { return f.text }
func (f *timeFlag) given() bool    { return f.locate != nil }

// resolve returns the zero time if the flag was not given. A revision stands for its commit's time.
func (f *timeFlag) resolve(now time.Time) time.Time {
	if !f.given() {
		return time.Time{}
	}
	return f.locate(now).Timestamp().Time()
}

func (f *timeFlag) Set(text string) (err error) {
	f.text = text
	f.locate, err = parseMoment(text, time.Local)
	return err
}

// leastRevision lies in 2001. A smaller number is etcd's revision, a Unix time, or a duration without its unit.
const leastRevision = 1e18

var (
	// A revision may come with its time, as status prints it.
	revisionPattern = regexp.MustCompile(`^(\d+)( \(.*\))?$`)
	unitAsWord      = regexp.MustCompile(`^([\d.]+) ?(?:(s)econd|(m)inute|(h)our|(d)ay|(w)eek)s?$`)

	// Each of these layouts is tried with each zone. Those without a year are times of day.
	layouts = []string{"2006-01-02T15:04:05", "2006-01-02 15:04:05", "2006-01-02T15:04", "2006-01-02 15:04", "2006-01-02", "20060102T150405", "15:04:05", "15:04"}
	zones   = []string{"Z07:00", " Z07:00", "Z0700", " Z0700", " UTC", ""}
	// These are what `date -u` and `kubectl describe` print.
	wholeLayouts = []string{"Mon Jan 2 15:04:05 UTC 2006", "Mon Jan 2 3:04:05 PM UTC 2006", time.RFC1123Z}
)

func parseMoment(text string, local *time.Location) (func(now time.Time) revision.Revision, error) {
	text = strings.ToUpper(strings.Join(strings.Fields(text), " "))
	if match := revisionPattern.FindStringSubmatch(text); match != nil {
		number, err := strconv.ParseInt(match[1], 10, 64)
		if err != nil || number < leastRevision {
			return nil, fmt.Errorf("%s is not a revision, which has 19 digits, and a duration needs its unit, as in 20m", match[1])
		}
		return func(time.Time) revision.Revision { return revision.Revision(number) }, nil
	}
	if ago, err := parseAgo(text); err == nil && !strings.ContainsAny(text, "+-") {
		return func(now time.Time) revision.Revision { return lastRevisionAt(now.Add(-ago)) }, nil
	}
	instant, layout := parseTime(text)
	switch hasZone := strings.Contains(layout, "07") || strings.Contains(layout, "UTC"); {
	case layout == "":
		return nil, errors.New("give how long ago, such as 20m, 1.5h or 2d, a time with its zone, such as 2026-03-01T09:30:00Z or 09:30Z, or a revision")
	case !hasZone && (!isUTC(instant.In(local)) || !isUTC(time.Now().In(local))):
		// The output is in UTC, so either guess could pick the wrong hour unnoticed.
		return nil, fmt.Errorf("give a time with its zone: add Z for UTC, or an offset such as this machine's %s", time.Now().In(local).Format("-07:00"))
	case strings.Contains(layout, "2006"):
		return func(time.Time) revision.Revision { return lastRevisionAt(instant) }, nil
	}
	return func(now time.Time) revision.Revision { return lastRevisionAt(lastTimeClockRead(instant, now)) }, nil
}

// parseAgo needs two parsers: Go's takes fractions, and Prometheus' takes days and weeks.
func parseAgo(text string) (time.Duration, error) {
	text = unitAsWord.ReplaceAllString(strings.TrimSuffix(strings.ToLower(text), " ago"), "$1$2$3$4$5$6")
	if ago, err := model.ParseDuration(text); err == nil {
		return time.Duration(ago), nil
	}
	return time.ParseDuration(text)
}

// parseTime also returns the layout that fits, or "" if none does.
func parseTime(text string) (time.Time, string) {
	all := slices.Clone(wholeLayouts)
	for _, layout := range layouts {
		for _, zone := range zones {
			all = append(all, layout+zone)
		}
	}
	for _, layout := range all {
		if instant, err := time.ParseInLocation(layout, text, time.UTC); err == nil {
			return instant, layout
		}
	}
	return time.Time{}, ""
}

func isUTC(instant time.Time) bool {
	_, offset := instant.Zone()
	return offset == 0
}

// lastTimeClockRead returns the latest time up to now with clock's time of day.
func lastTimeClockRead(clock, now time.Time) time.Time {
	year, month, day := now.In(clock.Location()).Date()
	today := time.Date(year, month, day, clock.Hour(), clock.Minute(), clock.Second(), clock.Nanosecond(), clock.Location())
	if today.After(now) {
		return today.AddDate(0, 0, -1)
	}
	return today
}

// lastRevisionAt returns the lowest or the highest revision for a time that is out of their range.
func lastRevisionAt(instant time.Time) revision.Revision {
	return revision.OfRow(revision.FromTime(instant), math.MaxInt64)
}
