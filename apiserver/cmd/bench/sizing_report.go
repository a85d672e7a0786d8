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
	advisedUse            = 0.65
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

// units returns the processing units for so much each second. A row counts once for each KB,
// and at least once. Direct reads are left out: a stream that is on time makes none.
func (t tally) units() (rowUnits, streamUnits, readUnits float64) {
	written, recorded := t[cell{commits, calls}], t[cell{commits, calls}] // Each commit has a lane.
	var old float64
	for _, resource := range t.resources() {
		before, after, writes := t[cell{resource, oldBytes}]/kb, t[cell{resource, newBytes}]/kb, t.writesOf(resource)
		written, recorded, old = written+max(writes, after), recorded+max(writes, before+after), old+max(writes, before)
	}
	reads := t[cell{commits, calls}] + old + max(t[cell{otherReads, calls}], t[cell{otherReads, wireBytes}]/kb) + apiservers*t[cell{headReads, calls}]
	const scale = 1000 / advisedUse
	return scale * written / peakWrites, scale * (recorded/peakWrites + apiservers*recorded/peakReads), scale * reads / peakReads
}

func (t tally) allUnits() float64 {
	rowUnits, streamUnits, readUnits := t.units()
	return rowUnits + streamUnits + readUnits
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
		fmt.Fprintln(table, "  Writes of\tCreates\tUpdates\tDeletes\tNew KB\tOld KB\tNew KB under zstd")
		for _, r := range part.resources() {
			at := func(m measure) float64 { return part.tally[cell{r, m}] }
			fmt.Fprintf(table, "  %s\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f\t%.2f\n", r, at(creates), at(updates), at(deletes), at(newBytes)/kb, at(oldBytes)/kb, at(compressedBytes)/kb)
		}
	}

	working, quiet := c.nodeHour().per(hour), c.nodeSecond.plus(statusesAnHour/float64(hour), c.nodeStatus)
	rowUnits, streamUnits, readUnits := working.units()
	fmt.Fprintf(table, "\nProcessing units for a node with %d new pods an hour, on %d apiservers: rows %.2f, change stream %.2f, reads %.2f. Compressed, %.2f in all.\n",
		podsAnHour, apiservers, rowUnits, streamUnits, readUnits, working.compressed().allUnits())
	// An Event lasts an hour.
	live := c.nodeStatus.meanBytes("nodes") + podsOnNode*c.podLife.meanBytes("pods") + podsAnHour*c.podLife[cell{"events", newBytes}]
	fmt.Fprintln(table, "\nNodes\tWrites/s\tUnits\tUnits with no new pods\tObjects, GB\tAn hour of versions, GB\tA day of the stream, GB")
	for _, nodes := range []float64{10, 100, 1000, 5000, 130_000} {
		second := c.idleSecond.plus(nodes, working)
		fmt.Fprintf(table, "%.0f\t%.0f\t%.0f\t%.0f\t%.3f\t%.3f\t%.2f\n", nodes, second.total(creates, updates, deletes),
			c.idleSecond.allUnits()+nodes*working.allUnits(), c.idleSecond.allUnits()+nodes*quiet.allUnits(),
			nodes*live/1e9, hour*second.total(oldBytes)/1e9, day*second.total(oldBytes, newBytes)/1e9)
	}
}

// compressed returns t as it would be if every value were stored under zstd.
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
