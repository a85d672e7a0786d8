package cli

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// timeFlag is a flag that names a point in the past. Durations count back from
// Spanner's clock, so it is resolved only once that is known.
type timeFlag struct {
	// locate is nil if the flag was not given.
	locate func(now time.Time) revision.Revision
}

func addTimeFlag(cmd *cobra.Command, name, usage string) *timeFlag {
	flag := &timeFlag{}
	cmd.Flags().Var(flag, name, usage+": how long ago (20m, 1.5h, 2d), a date and time, or a revision")
	return flag
}

func (f *timeFlag) Type() string   { return "time" }
func (f *timeFlag) String() string { return "" }
func (f *timeFlag) given() bool    { return f.locate != nil }

// resolve returns the zero time if the flag was not given. A revision stands for its commit's time.
func (f *timeFlag) resolve(now time.Time) time.Time {
	if !f.given() {
		return time.Time{}
	}
	return f.locate(now).Timestamp().Time()
}

func (f *timeFlag) Set(text string) (err error) {
	f.locate, err = parseMoment(text, time.Local)
	return err
}

var (
	errNotAMoment = errors.New("give how long ago, such as 20m or 1.5h, a time with its zone, such as 2026-03-01T09:30:00Z, or a revision")

	// A revision may come with its time, as status prints it.
	revisionPattern = regexp.MustCompile(`^(\d+)( \(.*\))?$`)
	durationTerm    = regexp.MustCompile(`^(\d+\.?\d*|\.\d+) ?([A-Z]+) ?`)
	durationUnits   = map[string]time.Duration{
		"MS": time.Millisecond,
		"S":  time.Second, "SEC": time.Second, "SECOND": time.Second,
		"M": time.Minute, "MIN": time.Minute, "MINUTE": time.Minute,
		"H": time.Hour, "HR": time.Hour, "HOUR": time.Hour,
		"D": 24 * time.Hour, "DAY": 24 * time.Hour,
		"W": 7 * 24 * time.Hour, "WEEK": 7 * 24 * time.Hour,
		"Y": 365 * 24 * time.Hour, "YEAR": 365 * 24 * time.Hour,
	}

	zoneLayouts = []string{"Z07:00", " Z07:00", "Z0700", " Z0700", "Z07", " Z07", " UTC", " GMT"}
	// afterOffset is what Go prints behind a zone's offset: its name, which says less, and perhaps a monotonic reading.
	afterOffset = regexp.MustCompile(`( [+-]\d{4}) (?:[A-Z]+|[+-]\d+)(?: M=[+-][\d.]+)?$`)
	// dateLayouts are ISO 8601, with the liberties that people take.
	dateLayouts = []string{
		"2006-01-02T15:04:05", "2006-01-02 15:04:05", "2006-01-02T15:04", "2006-01-02 15:04", "2006/01/02 15:04:05", "2006-01-02",
		"20060102T150405", "20060102T1504",
	}
	clockLayouts = []string{"15:04:05", "15:04"}
	// wordyLayouts are what date and kubectl describe print.
	wordyLayouts = []string{"Mon Jan 2 15:04:05 UTC 2006", "Mon Jan 2 3:04:05 PM UTC 2006", "Mon, 2 Jan 2006 15:04:05 Z0700", "Mon, 2 Jan 2006 15:04:05 GMT"}
)

// leastRevision lies in 2001. A smaller number is etcd's revision, a Unix time, or a duration without its unit.
const leastRevision = 1e18

func parseMoment(text string, local *time.Location) (func(now time.Time) revision.Revision, error) {
	text = strings.ToUpper(strings.Join(strings.Fields(strings.Trim(strings.TrimSpace(text), `"`)), " "))
	text = afterOffset.ReplaceAllString(text, "$1")
	if match := revisionPattern.FindStringSubmatch(text); match != nil {
		number, err := strconv.ParseInt(match[1], 10, 64)
		if err != nil || number < leastRevision {
			return nil, fmt.Errorf("%s is not a revision, which has 19 digits, and a duration needs its unit, as in 20m", match[1])
		}
		return func(time.Time) revision.Revision { return revision.Revision(number) }, nil
	}
	if ago, ok := parseAgo(text); ok {
		return func(now time.Time) revision.Revision { return lastRevisionAt(now.Add(-ago)) }, nil
	}
	for _, layout := range wordyLayouts {
		if instant, err := time.Parse(layout, text); err == nil {
			return func(time.Time) revision.Revision { return lastRevisionAt(instant) }, nil
		}
	}
	if instant, err := parseZoned(text, dateLayouts, local); !errors.Is(err, errNotAMoment) {
		return func(time.Time) revision.Revision { return lastRevisionAt(instant) }, err
	}
	clock, err := parseZoned(text, clockLayouts, local)
	return func(now time.Time) revision.Revision { return lastRevisionAt(lastTimeClockRead(clock, now)) }, err
}

// parseAgo takes fractions, days and words together, which neither Go's parser nor Prometheus' does.
func parseAgo(text string) (time.Duration, bool) {
	text = strings.TrimPrefix(strings.TrimSuffix(text, " AGO"), "-")
	var total float64
	for first := true; first || text != ""; first = false {
		term := durationTerm.FindStringSubmatch(text)
		if term == nil {
			return 0, false
		}
		unit, known := durationUnits[term[2]]
		if !known {
			unit, known = durationUnits[strings.TrimSuffix(term[2], "S")]
		}
		count, err := strconv.ParseFloat(term[1], 64)
		if !known || err != nil {
			return 0, false
		}
		total, text = total+count*float64(unit), text[len(term[0]):]
	}
	return time.Duration(min(math.Round(total), math.MaxInt64/2)), true
}

// parseZoned accepts a time with no zone only where the local one is UTC. The
// output is in UTC, so elsewhere a guess would pick the wrong hour without a sign.
func parseZoned(text string, layouts []string, local *time.Location) (time.Time, error) {
	for _, layout := range layouts {
		for _, zone := range zoneLayouts {
			if instant, err := time.Parse(layout+zone, text); err == nil {
				return instant, nil
			}
		}
		instant, err := time.Parse(layout, text)
		if err != nil {
			continue
		}
		here := instant.In(local)
		if instant.Year() == 0 {
			here = time.Now().In(local)
		}
		if _, offset := here.Zone(); offset != 0 {
			return time.Time{}, fmt.Errorf("give a time with its zone: add Z for UTC, or %s for this machine's", here.Format("-07:00"))
		}
		return instant, nil
	}
	return time.Time{}, errNotAMoment
}

// lastTimeClockRead returns the latest time up to now with clock's time of day.
func lastTimeClockRead(clock, now time.Time) time.Time {
	_, offset := clock.Zone()
	zone := time.FixedZone("", offset)
	year, month, day := now.In(zone).Date()
	today := time.Date(year, month, day, clock.Hour(), clock.Minute(), clock.Second(), clock.Nanosecond(), zone)
	if today.After(now) {
		return today.AddDate(0, 0, -1)
	}
	return today
}

// lastRevisionAt keeps a time that no revision can hold from wrapping round.
func lastRevisionAt(instant time.Time) revision.Revision {
	return revision.OfRow(revision.FromTime(instant), math.MaxInt64)
}
