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

	"github.com/spannerstore/spannerstore/internal/sizing"
)

// What is assumed of a cluster.
const (
	statusesAnHour = 12
	podsAnHour     = 30
	podsOnNode     = 30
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

// load takes t for one second.
func (t tally) load() sizing.Load {
	load := sizing.Load{
		Commits:    t[cell{commits, calls}],
		OtherReads: max(t[cell{otherReads, calls}], t[cell{otherReads, wireBytes}]/kb) + sizing.Apiservers*t[cell{headReads, calls}],
	}
	for _, resource := range t.resources() {
		load.AddWrites(t.writesOf(resource), t[cell{resource, oldBytes}], t[cell{resource, newBytes}])
	}
	load.OldBytes, load.NewBytes = t.total(oldBytes), t.total(newBytes)
	return load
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
	fmt.Fprintf(table, "\nProcessing units for a node with %d new pods an hour, on %d apiservers\tRows\tChange stream\tReads\n", podsAnHour, sizing.Apiservers)
	for _, rowsASecond := range []float64{sizing.PeakGroupedWrites, sizing.PeakWrites} {
		rowUnits, streamUnits, readUnits := working.load().UnitsAt(rowsASecond)
		fmt.Fprintf(table, "  At %.0f rows a second\t%.2f\t%.2f\t%.2f\n", rowsASecond, rowUnits, streamUnits, readUnits)
	}
	compressed := working.compressed().load().Units()
	fmt.Fprintf(table, "Compressed, %.2f to %.2f in all.\n", compressed.Low, compressed.High)
	// An Event lasts an hour.
	live := c.nodeStatus.meanBytes("nodes") + podsOnNode*c.podLife.meanBytes("pods") + podsAnHour*c.podLife[cell{"events", newBytes}]
	fmt.Fprintln(table, "\nNodes\tWrites/s\tUnits\tDollars a month\tUnits with no new pods\tObjects, GB\tA week of versions, GB\tA day of the stream, GB")
	for _, nodes := range []float64{10, 100, 1000, 5000, 130_000} {
		second, units := c.idleSecond.plus(nodes, working), c.idleSecond.load().Units().Plus(nodes, working.load().Units())
		fmt.Fprintf(table, "%.0f\t%.0f\t%s\t%s\t%s\t%.3f\t%.1f\t%.1f\n", nodes, second.total(creates, updates, deletes),
			units, second.load().Dollars(units, nodes*live), c.idleSecond.load().Units().Plus(nodes, quiet.load().Units()),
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
			units := sizing.Span{}.Plus(tenants, c.idleSecond.load().Units().Plus(nodes, working.load().Units()))
			fmt.Fprintf(table, "%.0f\t%.0f\t%.0f\t%s\t%s\n", tenants, nodes, second.total(creates, updates, deletes), units, second.load().Dollars(units, tenants*nodes*nodeBytes))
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
