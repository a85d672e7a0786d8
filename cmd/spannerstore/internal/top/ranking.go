package top

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

const (
	// kept is how many names a ranking keeps when it is full, which it is at twice as many.
	kept = 10000
	// longestName is above that of any Kubernetes object with its resource and its namespace.
	longestName = 600
	// forgotten is the share of a write below which a name that has faded is dropped.
	forgotten = 0.01
)

// subject is what a row is about. Its cluster is empty if it spans them all.
type subject struct{ cluster, name string }

// count is the writes of one subject since the ranking last took it in.
type count struct {
	subject
	writes, bytes, onlyTimestamps float64
	// missed is the most weight that the subject can have had before that.
	missed float64
	// fields is nil but for an object that has been updated.
	fields *fieldHistory
}

// ranking counts the heaviest subjects in bounded memory. One that has over a ten-thousandth of the weight is never dropped.
type ranking struct {
	byBytes bool
	counts  map[subject]*count
	// dropped is the most weight that a subject which is not counted can have had.
	dropped float64
}

func (r *ranking) weight(c *count) float64 {
	if r.byBytes {
		return c.bytes
	}
	return c.writes
}

func (r *ranking) of(s subject) *count {
	s.cluster, s.name = s.cluster[:min(len(s.cluster), longestName)], s.name[:min(len(s.name), longestName)]
	if c := r.counts[s]; c != nil {
		return c
	}
	if len(r.counts) >= 2*kept {
		r.dropLightest()
	}
	c := &count{subject: subject{strings.Clone(s.cluster), strings.Clone(s.name)}, missed: r.dropped}
	r.counts[c.subject] = c
	return c
}

func (r *ranking) dropLightest() {
	most := func(c *count) float64 { return r.weight(c) + c.missed }
	all := slices.SortedFunc(maps.Values(r.counts), func(a, b *count) int { return cmp.Compare(most(b), most(a)) })
	r.dropped = max(r.dropped, most(all[kept]))
	for _, c := range all[kept:] {
		delete(r.counts, c.subject)
	}
}

func (r *ranking) heaviest() []*count {
	return slices.SortedFunc(maps.Values(r.counts), func(a, b *count) int {
		return cmp.Or(cmp.Compare(r.weight(b), r.weight(a)), strings.Compare(a.cluster, b.cluster), strings.Compare(a.name, b.name))
	})
}

func (c *count) fade(factor float64) {
	for _, part := range []*float64{&c.writes, &c.bytes, &c.onlyTimestamps, &c.missed} {
		*part *= factor
	}
}

func (r *ranking) fade(factor float64) {
	r.dropped *= factor
	for s, c := range r.counts {
		if c.fade(factor); c.writes < forgotten {
			delete(r.counts, s)
		}
	}
}
