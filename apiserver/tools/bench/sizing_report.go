package main

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"text/tabwriter"
)

// What is assumed of a cluster.
const (
	statusesAnHour = 12
	podsAnHour     = 30
	podsOnNode     = 30
	apiservers     = 3
)

// Google's estimates for 1,000 processing units of a regional instance, in rows of 1 KB
// a second, and the share of them that it advises using.
const (
	peakWrites, peakReads = 3500, 22500
	// peakGroupedWrites is for writes that share their commits.
	peakGroupedWrites = 22500
	advisedUse        = 0.65
)

// List prices in dollars a month, for the three replicas of a regional instance of the Standard edition.
const (
	unitPrice = 3 * 0.030 * 730 / 100
	gbPrice   = 3 * 0.10
)

const kb, hour, day = 1000, 3600, 24 * 3600

var trafficKinds = []string{commits, openingReads, headReads, changeStream, directReads, otherReads}

// nodeHour is a node with its pods.
func (c costs) nodeHour() tally {
	return tally{}.plus(hour, c.nodeSecond).plus(statusesAnHour, c.nodeStatus).plus(podsAnHour, c.podLife)
}

// resources leaves out those whose writes are only the noise of subtracting the background.
func (t tally) resources() (names []string) {
	for c := range maps.Keys(t) {
		if c.measure == oldBytes && t.writesOf(c.of) > t.total(creates, updates, deletes)/100 {
			names = append(names, c.of)
		}
	}
	slices.Sort(names)
	return names
}

func (t tally) writesOf(resource string) float64 {
	return t[cell{resource, creates}] + t[cell{resource, updates}] + t[cell{resource, deletes}]
}

// units returns the processing units for so much each second, if a node can write so many rows in a
// second beside their commits. A row counts once for each KB, and at least once. Direct reads are
// left out: a stream that is on time makes none.
func (t tally) units(rowsASecond float64) (rowUnits, streamUnits, readUnits float64) {
	// Each commit is a write of its own, with its lane.
	recorded := t[cell{commits, calls}]
	var written, old float64
	for _, resource := range t.resources() {
		before, after, writes := t[cell{resource, oldBytes}]/kb, t[cell{resource, newBytes}]/kb, t.writesOf(resource)
		written, recorded, old = written+max(writes, after), recorded+max(writes, before+after), old+max(writes, before)
	}
	reads := t[cell{commits, calls}] + old + max(t[cell{otherReads, calls}], t[cell{otherReads, wireBytes}]/kb) + apiservers*t[cell{headReads, calls}]
	const scale = 1000 / advisedUse
	rowUnits = t[cell{commits, calls}]/peakWrites + written/rowsASecond
	return scale * rowUnits, scale * (recorded/rowsASecond + apiservers*recorded/peakReads), scale * reads / peakReads
}

// span is an estimate by the two models: that rows share the cost of their commit, and that each KB costs a commit.
type span struct{ low, high float64 }

func (s span) plus(times float64, other span) span {
	return span{s.low + times*other.low, s.high + times*other.high}
}

func (s span) String() string { return fmt.Sprintf("%.0f to %.0f", s.low, s.high) }

func (t tally) allUnits() span {
	sum := func(rowUnits, streamUnits, readUnits float64) float64 { return rowUnits + streamUnits + readUnits }
	return span{sum(t.units(peakGroupedWrites)), sum(t.units(peakWrites))}
}

// dollars is a month of so many units, and of what a second's writes leave behind. Spanner
// removes old versions between an hour and a week after they were replaced.
func (t tally) dollars(units span, liveBytes float64) span {
	sold := func(units float64) float64 {
		if units > 1000 {
			return 1000 * math.Ceil(units/1000)
		}
		return 100 * math.Ceil(units/100)
	}
	stored := func(versionSeconds float64) float64 {
		return (liveBytes + versionSeconds*t.total(oldBytes) + day*t.total(oldBytes, newBytes)) / 1e9
	}
	return span{unitPrice*sold(units.low) + gbPrice*stored(hour), unitPrice*sold(units.high) + gbPrice*stored(7*day)}
}

func (t tally) meanBytes(resource string) float64 {
	return t[cell{resource, newBytes}] / (t[cell{resource, creates}] + t[cell{resource, updates}])
}

func (c costs) print(out io.Writer) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	defer table.Flush()
	for _, part := range []struct {
		name string
		tally
	}{
		{"An idle second", c.idleSecond}, {"A node's lease, every 10 s", tally{}.plus(10, c.nodeSecond)},
		{"A node's status", c.nodeStatus}, {"A pod's life", c.podLife},
	} {
		fmt.Fprintf(table, "\n%s\tCalls\tRows\tKB on the wire\n", part.name)
		for _, kind := range trafficKinds {
			fmt.Fprintf(table, "  %s\t%.2f\t%.2f\t%.2f\n", kind, part.tally[cell{kind, calls}], part.tally[cell{kind, rows}], part.tally[cell{kind, wireBytes}]/kb)
		}
		fmt.Fprintln(table, "  Writes of\tCreates\tUpdates\tDeletes\tNew KB\tOld KB\tNew KB, compressed")
		for _, r := range part.resources() {
			at := func(m measure) float64 { return part.tally[cell{r, m}] }
			fmt.Fprintf(table, "  %s\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f\n", r, at(creates), at(updates), at(deletes), at(newBytes)/kb, at(oldBytes)/kb, at(compressedBytes)/kb)
		}
	}

	working, quiet := c.nodeHour().per(hour), c.nodeSecond.plus(statusesAnHour/float64(hour), c.nodeStatus)
	fmt.Fprintf(table, "\nProcessing units for a node with %d new pods an hour, on %d apiservers\tRows\tChange stream\tReads\n", podsAnHour, apiservers)
	for _, rowsASecond := range []float64{peakGroupedWrites, peakWrites} {
		rowUnits, streamUnits, readUnits := working.units(rowsASecond)
		fmt.Fprintf(table, "  At %.0f rows a second\t%.2f\t%.2f\t%.2f\n", rowsASecond, rowUnits, streamUnits, readUnits)
	}
	compressed := working.compressed().allUnits()
	fmt.Fprintf(table, "Compressed, %.2f to %.2f in all.\n", compressed.low, compressed.high)
	// An Event lasts an hour.
	live := c.nodeStatus.meanBytes("nodes") + podsOnNode*c.podLife.meanBytes("pods") + podsAnHour*c.podLife[cell{"events", newBytes}]
	fmt.Fprintln(table, "\nNodes\tWrites/s\tUnits\tDollars a month\tUnits with no new pods\tObjects, GB\tA week of versions, GB\tA day of the stream, GB")
	for _, nodes := range []float64{10, 100, 1000, 5000, 130_000} {
		second, units := c.idleSecond.plus(nodes, working), c.idleSecond.allUnits().plus(nodes, working.allUnits())
		fmt.Fprintf(table, "%.0f\t%.0f\t%s\t%s\t%s\t%.3f\t%.1f\t%.1f\n", nodes, second.total(creates, updates, deletes),
			units, second.dollars(units, nodes*live), c.idleSecond.allUnits().plus(nodes, quiet.allUnits()),
			nodes*live/1e9, 7*day*second.total(oldBytes)/1e9, day*second.total(oldBytes, newBytes)/1e9)
	}
	c.printTenants(table, live)
}

// printTenants takes each tenant for an idle control plane with a few busy nodes, on as many replicas as there were apiservers.
// Tenants share commits and reads of the lanes, which this does not count on, so it errs on the high side.
func (c costs) printTenants(table io.Writer, nodeBytes float64) {
	fmt.Fprintln(table, "\nTenants\tNodes of each\tWrites/s\tUnits\tDollars a month")
	for _, tenants := range []float64{100, 1000} {
		for _, nodes := range []float64{0, 3} {
			working := c.nodeHour().per(hour)
			second := tally{}.plus(tenants, c.idleSecond.plus(nodes, working))
			units := span{}.plus(tenants, c.idleSecond.allUnits().plus(nodes, working.allUnits()))
			fmt.Fprintf(table, "%.0f\t%.0f\t%.0f\t%s\t%s\n", tenants, nodes, second.total(creates, updates, deletes), units, second.dollars(units, tenants*nodes*nodeBytes))
		}
	}
}

// compressed returns t as it would be if every value were compressed as Kubernetes can.
func (t tally) compressed() tally {
	smaller := maps.Clone(t)
	for _, r := range t.resources() {
		ratio := t[cell{r, compressedBytes}] / t[cell{r, newBytes}]
		smaller[cell{r, newBytes}] *= ratio
		smaller[cell{r, oldBytes}] *= ratio
	}
	return smaller
}

// writeMix saves a node's writes in an hour, for the simulation to replay.
func (c costs) writeMix(path string) error {
	type writes struct {
		Creates int `json:"creates"`
		Updates int `json:"updates"`
		Deletes int `json:"deletes"`
		Bytes   int `json:"bytes"`
	}
	t, mix := c.nodeHour(), map[string]writes{}
	for _, r := range t.resources() {
		whole := func(m measure) int { return max(0, int(math.Round(t[cell{r, m}]))) }
		mix[r] = writes{Creates: whole(creates), Updates: whole(updates), Deletes: whole(deletes), Bytes: int(t.meanBytes(r))}
	}
	text, err := json.MarshalIndent(mix, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644) //nolint:gosec // It is test data.
}
