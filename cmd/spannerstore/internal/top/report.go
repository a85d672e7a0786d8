package top

import (
	"cmp"
	"math"
	"slices"

	"github.com/spannerstore/spannerstore/internal/sizing"
)

// Report is the load of a period.
type Report struct {
	Seconds float64 `json:"seconds"`
	Rates
	Units   sizing.Span `json:"processingUnits"`
	Dollars sizing.Span `json:"dollarsPerMonth"`
	// By has the heaviest rows of each group.
	By     map[Group][]Row `json:"by"`
	Fights []Fight         `json:"fights"`

	severalClusters bool
}

// Rates are those of some writes.
type Rates struct {
	Writes          int64   `json:"writes"`
	WritesPerSecond float64 `json:"writesPerSecond"`
	BytesPerSecond  float64 `json:"bytesPerSecond"`
	// OnlyTimestamps is the share of the writes that changed nothing else.
	OnlyTimestamps float64 `json:"onlyTimestamps"`
}

// Row is a cluster, a resource, a namespace, an object or a field manager.
type Row struct {
	// Cluster is set for a namespace and for an object.
	Cluster string `json:"cluster,omitempty"`
	Name    string `json:"name"`
	Rates
}

// Fight is two field managers that keep changing one field after each other.
type Fight struct {
	Cluster  string    `json:"cluster"`
	Object   string    `json:"object"`
	Field    string    `json:"field"`
	Managers [2]string `json:"managers"`
	// Turns counts the times that one of them took the field back.
	Turns int `json:"turns"`
}

func (t *Tally) perSecond() float64 {
	if t.seconds == 0 {
		return 0
	}
	return 1 / t.seconds
}

func (t *Tally) ratesOf(c *count) Rates {
	rates := Rates{Writes: int64(math.Round(c.writes)), WritesPerSecond: c.writes * t.perSecond(), BytesPerSecond: c.bytes * t.perSecond()}
	if c.writes > 0 {
		rates.OnlyTimestamps = c.onlyTimestamps / c.writes
	}
	return rates
}

// Report has up to limit rows for each of some groups, and up to limit fights.
func (t *Tally) Report(groups []Group, limit int) Report {
	r := Report{Seconds: t.seconds, Rates: t.ratesOf(&t.total), By: map[Group][]Row{}, severalClusters: len(t.rankings[Clusters].counts) > 1}
	r.Units, r.Dollars = t.estimate()
	for _, group := range groups {
		heaviest := t.rankings[group].heaviest()
		r.By[group] = []Row{}
		for _, c := range heaviest[:min(len(heaviest), limit)] {
			r.By[group] = append(r.By[group], Row{c.cluster, c.name, t.ratesOf(c)})
		}
	}
	fights := t.fights()
	r.Fights = fights[:min(len(fights), limit)]
	return r
}

func (t *Tally) fights() []Fight {
	fights := []Fight{}
	for _, c := range t.rankings[Objects].heaviest() {
		if c.fields == nil {
			continue
		}
		for _, f := range c.fields.fields {
			if f.turns >= leastTurns && (!t.fading || t.latest.Timestamp().Time().Sub(f.taken) < truce) {
				fights = append(fights, Fight{c.cluster, c.name, f.path, [2]string{min(f.last, f.previous), max(f.last, f.previous)}, f.turns})
			}
		}
	}
	slices.SortStableFunc(fights, func(a, b Fight) int { return cmp.Compare(b.Turns, a.Turns) })
	return fights
}

// estimate leaves out the objects themselves, which take far less room than their history.
func (t *Tally) estimate() (units, dollars sizing.Span) {
	writes := t.total.writes * t.perSecond()
	low := t.load.Times(t.perSecond())
	low.OtherReads = writes * sizing.OtherReadsPerWrite
	high := low
	if t.options.InEtcd {
		low.Commits, high.Commits = writes*sizing.CommitsPerWrite, writes
	}
	units = sizing.Span{Low: low.Units().Low, High: high.Units().High}
	return units, low.Dollars(units, 0)
}
