package top

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/sizing"
)

const (
	rowFormat = "%8s  %9s  %9s  "
	// fightsOnScreen leaves room for the tables.
	fightsOnScreen = 2
)

var headings = map[Group]string{Clusters: "CLUSTER", Resources: "RESOURCE", Namespaces: "NAMESPACE", Objects: "OBJECT", Managers: "FIELD MANAGER"}

// Text returns the whole report.
func (r Report) Text() string {
	lines := r.totals()
	for _, group := range Groups {
		if len(r.By[group]) > 0 {
			lines = append(append(lines, ""), r.table(group, len(r.By[group]), math.MaxInt)...)
		}
	}
	if len(r.Fights) > 0 {
		lines = append(append(lines, ""), r.fightLines(len(r.Fights), math.MaxInt)...)
	}
	return strings.Join(lines, "\n") + "\n"
}

// Screen returns as much as fits a terminal. The groups share its lines, and one that needs few leaves the rest to the others.
func (r Report) Screen(width, height int) []string {
	groups := slices.DeleteFunc(slices.Clone(Groups), func(group Group) bool {
		return len(r.By[group]) == 0 || group == Clusters && !r.severalClusters && len(r.By) > 1
	})
	lines := append(r.totals(), r.fightLines(fightsOnScreen, width)...)
	rows := map[Group]int{}
	for round, left := 0, height-len(lines)-len(groups); round < height; round++ {
		for _, group := range groups {
			if round < len(r.By[group]) && left > 0 {
				rows[group]++
				left--
			}
		}
	}
	for _, group := range groups {
		lines = append(lines, r.table(group, rows[group], width)...)
	}
	return lines[:min(len(lines), max(height, 0))]
}

// IsHeading reports whether a line of a Screen is that of a table.
func IsHeading(line string) bool { return strings.HasPrefix(line, "WRITES/S") }

func (r Report) totals() []string {
	return []string{
		fmt.Sprintf("%s writes/s, %s/s. %.0f%% of the writes change only a timestamp.", rate(r.WritesPerSecond), size(r.BytesPerSecond), 100*r.OnlyTimestamps),
		fmt.Sprintf("Estimate for this load: %s processing units, $%s a month.", between(r.Units), between(r.Dollars)),
	}
}

func (r Report) table(group Group, rows, width int) []string {
	lines := []string{fmt.Sprintf(rowFormat, "WRITES/S", "BYTES/S", "TIME ONLY") + headings[group]}
	for _, row := range r.By[group][:rows] {
		onlyTimestamps := "-"
		if row.OnlyTimestamps > 0 {
			onlyTimestamps = fmt.Sprintf("%.0f%%", 100*row.OnlyTimestamps)
		}
		figures := fmt.Sprintf(rowFormat, rate(row.WritesPerSecond), size(row.BytesPerSecond), onlyTimestamps)
		lines = append(lines, figures+shorten(r.name(row.Cluster, row.Name), width-len(figures)))
	}
	return lines
}

func (r Report) fightLines(most, width int) (lines []string) {
	for _, f := range r.Fights[:min(len(r.Fights), most)] {
		lines = append(lines,
			shorten(fmt.Sprintf("Fight: %s and %s, %d times,", stored.Printable(f.Managers[0]), stored.Printable(f.Managers[1]), f.Turns), width),
			shorten(fmt.Sprintf("  over %s of %s", stored.Printable(f.Field), r.name(f.Cluster, f.Object)), width))
	}
	return lines
}

func (r Report) name(cluster, name string) string {
	if r.severalClusters && cluster != "" {
		return stored.Printable(cluster) + " " + stored.Printable(name)
	}
	return stored.Printable(name)
}

// shorten cuts out the middle, as generated names differ at their ends.
func shorten(text string, width int) string {
	letters := []rune(text)
	if len(letters) <= width {
		return text
	}
	half := max(width-1, 0) / 2
	return string(letters[:half]) + "~" + string(letters[len(letters)-half:])
}

func rate(perSecond float64) string {
	switch {
	case perSecond >= 100:
		return fmt.Sprintf("%.0f", perSecond)
	case perSecond >= 1:
		return fmt.Sprintf("%.1f", perSecond)
	default:
		return fmt.Sprintf("%.2f", perSecond)
	}
}

func size(bytes float64) string { return humanize.IBytes(uint64(math.Round(bytes))) }

func between(s sizing.Span) string {
	low, high := humanize.Comma(int64(math.Ceil(s.Low))), humanize.Comma(int64(math.Ceil(s.High)))
	if low == high {
		return low
	}
	return low + " to " + high
}
