package fakespanner

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"sort"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/asm/base64" // The standard one is very slow under the race detector.

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// MaxPartitions is the number of buckets that keys are hashed into, unless a database starts with more partitions.
const MaxPartitions = 64

const never = revision.Timestamp(math.MaxInt64 / 2)

// partition has the records of the buckets [low, high) over the times [start, end).
type partition struct {
	token        string
	low, high    int
	start, end   revision.Timestamp
	children     []string
	records      []table.Record
	readers      int
	stalledUntil revision.Timestamp
	// changed is closed, and replaced, to wake the readers.
	changed chan struct{}
}

func (p *partition) wakeReaders() {
	close(p.changed)
	p.changed = make(chan struct{})
}

// layout is the partitions that are alive from a time on.
type layout struct {
	from       revision.Timestamp
	partitions []*partition
}

func (s *Spanner) newPartition(low, high int, start revision.Timestamp) *partition {
	p := &partition{token: "p" + strconv.Itoa(len(s.byToken)), low: low, high: high, start: start, end: never, changed: make(chan struct{})}
	s.byToken[p.token] = p
	return p
}

func (s *Spanner) buckets() int { return max(s.config.Partitions, MaxPartitions) }

func (s *Spanner) startPartitions(count int) {
	first := layout{from: s.Now()}
	for i := range count {
		first.partitions = append(first.partitions, s.newPartition(i*s.buckets()/count, (i+1)*s.buckets()/count, first.from))
	}
	s.layouts = []layout{first}
}

func (s *Spanner) layoutAt(at revision.Timestamp) []*partition {
	return s.layouts[sort.Search(len(s.layouts), func(i int) bool { return s.layouts[i].from > at })-1].partitions
}

// Split divides the nth live partition, counting round, if it has more than one bucket.
func (s *Spanner) Split(n int) {
	s.reshape(n, 1, func(old []*partition, at revision.Timestamp) []*partition {
		low, high := old[0].low, old[0].high
		if high-low < 2 {
			return nil
		}
		s.stats.Splits++
		return []*partition{s.newPartition(low, (low+high)/2, at), s.newPartition((low+high)/2, high, at)}
	})
}

// Merge joins the nth live partition, counting round, with the next.
func (s *Spanner) Merge(n int) {
	s.reshape(n, 2, func(old []*partition, at revision.Timestamp) []*partition {
		s.stats.Merges++
		return []*partition{s.newPartition(old[0].low, old[1].high, at)}
	})
}

func (s *Spanner) reshape(n, parents int, replace func([]*partition, revision.Timestamp) []*partition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.layouts[len(s.layouts)-1]
	if len(last.partitions) < parents {
		return
	}
	// The change comes after every timestamp that has been given out.
	at := max(s.Now().Add(s.config.Tick)+2, last.from+1)
	n %= len(last.partitions) - parents + 1
	old := last.partitions[n : n+parents]
	children := replace(old, at)
	if children == nil {
		return
	}
	for _, parent := range old {
		parent.end = at
		for _, child := range children {
			parent.children = append(parent.children, child.token)
		}
		parent.wakeReaders()
	}
	s.layouts = append(s.layouts, layout{at, slices.Concat(last.partitions[:n], children, last.partitions[n+parents:])})
}

// Stall silences the nth live partition, counting round, heartbeats too.
func (s *Spanner) Stall(n int, d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	live := s.layoutAt(s.Now())
	live[n%len(live)].stalledUntil = s.Now().Add(d)
}

type rowChange struct {
	table.Mutation
	kind     table.Kind
	previous []byte
	// previousHint is zero unless the previous row had a TTL.
	previousHint revision.Timestamp
}

// record spreads a commit over the partitions, one record for each kind of change in each.
func (s *Spanner) record(at revision.Timestamp, changes []rowChange) {
	type place struct {
		partition *partition
		kind      table.Kind
	}
	s.commits++
	live := s.layoutAt(at)
	records := map[place]*table.DataRecord{}
	touched := map[*partition]bool{}
	for _, change := range changes {
		bucket := int(crc32.ChecksumIEEE([]byte(change.Key))) % s.buckets()
		p := live[sort.Search(len(live), func(i int) bool { return live[i].high > bucket })]
		record := records[place{p, change.kind}]
		if record == nil {
			// Sequence numbers are unique, but not consecutive.
			record = &table.DataRecord{
				TransactionID: strconv.Itoa(s.commits), Sequence: fmt.Sprintf("%08d", 3*len(records)), Kind: change.kind, CaptureType: s.capture,
			}
			records[place{p, change.kind}] = record
			after := sort.Search(len(p.records), func(i int) bool { return p.records[i].At > at })
			p.records = slices.Insert(p.records, after, table.Record{At: at, Data: record})
			touched[p] = true
		}
		record.Mods = append(record.Mods, s.mod(change))
	}
	for _, record := range records {
		record.Records = len(records)
		s.stats.HistoryBytes += record.Size()
	}
	for p := range touched {
		p.wakeReaders()
	}
	if len(touched) > 1 {
		s.stats.SpanningCommits++
	}
}

func (s *Spanner) mod(change rowChange) table.Mod {
	quote := func(value []byte) string { return `"` + base64.StdEncoding.EncodeToString(value) + `"` }
	mod := table.Mod{Keys: `{"key":` + quote([]byte(change.Key)) + `}`, NewValues: "{}", OldValues: "{}"}
	if change.kind != table.Deleted {
		manifest := "null"
		if change.Manifest != nil {
			manifest = quote(change.Manifest)
		}
		mod.NewValues = `{"manifest":` + manifest + `,"position":"` + strconv.Itoa(change.Position) + `","value":` + quote(change.Value) + `}`
	}
	switch {
	case s.capture != table.CaptureType:
	case change.kind == table.Updated && bytes.Equal(change.previous, change.Value):
		s.stats.OmittedOldValues++
	case change.kind != table.Created:
		mod.OldValues = `{"value":` + quote(change.previous) + `}`
	}
	if s.capture == table.CaptureType && change.previousHint != 0 {
		rest := strings.TrimPrefix(mod.OldValues, "{")
		if rest != "}" {
			rest = "," + rest
		}
		mod.OldValues = fmt.Sprintf(`{"expiry_hint":"%d"%s`, change.previousHint, rest)
	}
	return mod
}
