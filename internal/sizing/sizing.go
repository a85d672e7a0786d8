// Package sizing is the model of docs/sizing.md. It turns a load into Spanner's processing units, and those into dollars.
package sizing

import (
	"fmt"
	"math"
)

// Apiservers is how many are taken to read the change stream.
const Apiservers = 3

// Google's estimates for 1,000 processing units of a regional instance, in rows of 1 KB
// a second, and the share of them that it advises using.
const (
	PeakWrites = 3500
	// PeakGroupedWrites is for writes that share their commits.
	PeakGroupedWrites = 22500
	peakReads         = 22500
	advisedUse        = 0.65
)

// List prices in dollars a month, for the three replicas of a regional instance of the Standard edition.
const (
	unitPrice = 3 * 0.030 * 730 / 100
	gbPrice   = 3 * 0.10
)

// What `make sizing` has measured for each write of a busy cluster, for a caller that sees only the writes.
const (
	CommitsPerWrite    = 0.4
	OtherReadsPerWrite = 2.3
)

const kb, hour, day = 1000, 3600, 24 * 3600

// Load is what a cluster asks of Spanner in one second.
type Load struct {
	Commits float64
	// OtherReads are the gets, the lists and every apiserver's reads of the heads.
	OtherReads float64
	// OldBytes are those of the values that are replaced or deleted, and NewBytes of those that are written.
	OldBytes, NewBytes float64

	// These count each row once for each KB, and at least once.
	written, recorded, old float64
}

// AddWrites counts writes of about one size.
func (l *Load) AddWrites(writes, oldBytes, newBytes float64) {
	l.OldBytes += oldBytes
	l.NewBytes += newBytes
	l.written += max(writes, newBytes/kb)
	l.recorded += max(writes, (oldBytes+newBytes)/kb)
	l.old += max(writes, oldBytes/kb)
}

// Times returns a multiple of the load.
func (l Load) Times(factor float64) Load {
	for _, part := range []*float64{&l.Commits, &l.OtherReads, &l.OldBytes, &l.NewBytes, &l.written, &l.recorded, &l.old} {
		*part *= factor
	}
	return l
}

// UnitsAt returns the processing units, if 1,000 of them can write so many rows in a second
// beside their commits. Direct reads are left out: a stream that is on time makes none.
func (l Load) UnitsAt(rowsASecond float64) (rows, stream, reads float64) {
	const scale = 1000 / advisedUse
	// Each commit is a write of its own, with its lane.
	recorded := l.Commits + l.recorded
	rows = l.Commits/PeakWrites + l.written/rowsASecond
	stream = recorded/rowsASecond + Apiservers*recorded/peakReads
	reads = (l.Commits + l.old + l.OtherReads) / peakReads
	return scale * rows, scale * stream, scale * reads
}

// Span is an estimate by the two models: that rows share the cost of their commit, and that each KB costs a commit.
type Span struct {
	Low  float64 `json:"low"`
	High float64 `json:"high"`
}

// Plus adds a multiple of another estimate.
func (s Span) Plus(times float64, other Span) Span {
	return Span{s.Low + times*other.Low, s.High + times*other.High}
}

func (s Span) String() string { return fmt.Sprintf("%.0f to %.0f", s.Low, s.High) }

// Units returns the processing units that the load needs.
func (l Load) Units() Span {
	sum := func(rows, stream, reads float64) float64 { return rows + stream + reads }
	return Span{sum(l.UnitsAt(PeakGroupedWrites)), sum(l.UnitsAt(PeakWrites))}
}

// Dollars is a month of so many units, and of what the load leaves behind. Spanner
// removes old versions between an hour and a week after they were replaced.
func (l Load) Dollars(units Span, liveBytes float64) Span {
	sold := func(units float64) float64 {
		if units > 1000 {
			return 1000 * math.Ceil(units/1000)
		}
		return 100 * max(math.Ceil(units/100), 1)
	}
	stored := func(versionSeconds float64) float64 {
		return (liveBytes + versionSeconds*l.OldBytes + day*(l.OldBytes+l.NewBytes)) / 1e9
	}
	return Span{unitPrice*sold(units.Low) + gbPrice*stored(hour), unitPrice*sold(units.High) + gbPrice*stored(7*day)}
}
