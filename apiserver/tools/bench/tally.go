package main

import (
	"cmp"
	"encoding/base64"
	"maps"
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spannerstore/spannerstore/internal/frame"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
)

// The kinds of traffic.
const (
	commits      = "Commits"
	openingReads = "Reads before a commit"
	headReads    = "Reads of the lanes"
	changeStream = "Change stream"
	directReads  = "Direct reads"
	otherReads   = "Gets, lists, counts and expiry"
)

var kindOfTag = map[string]string{"write": openingReads, "heads": headReads, "changes": changeStream, table.DirectReadTag: directReads}

// measure is a column: the first three are of a kind of traffic, and the others of a resource.
type measure int

const (
	calls measure = iota
	rows
	wireBytes

	creates
	updates
	deletes
	newBytes
	oldBytes
	compressedBytes
)

type cell struct {
	of      string
	measure measure
}

// tally is what has passed the proxy, or a share of it.
type tally map[cell]float64

// plus returns t with so many times other added.
func (t tally) plus(times float64, other tally) tally {
	sum := tally{}
	maps.Copy(sum, t)
	for c, value := range other {
		sum[c] += times * value
	}
	return sum
}

func (t tally) per(count float64) tally { return tally{}.plus(1/count, t) }

// total adds up columns.
func (t tally) total(measures ...measure) (sum float64) {
	for c, value := range t {
		if slices.Contains(measures, c.measure) {
			sum += value
		}
	}
	return sum
}

// meter counts an apiserver's calls. It must see the database's first commit, to tell creates from updates.
type meter struct {
	proxy *faultproxy.Proxy

	mu      sync.Mutex
	written tally
	// stored has the size of each object.
	stored map[string]int
}

func startMeter(proxy *faultproxy.Proxy) *meter {
	m := &meter{proxy: proxy, written: tally{}, stored: map[string]int{}}
	proxy.Inject(func(call faultproxy.Call) faultproxy.Fault {
		if commit, ok := call.Request.(*spannerpb.CommitRequest); ok {
			m.noteCommit(commit)
		}
		return faultproxy.Fault{}
	})
	return m
}

func (m *meter) noteCommit(commit *spannerpb.CommitRequest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.written[cell{commits, calls}]++
	m.written[cell{commits, rows}] += float64(len(commit.GetMutations()))
	m.written[cell{commits, wireBytes}] += float64(proto.Size(commit))
	for _, mutation := range commit.GetMutations() {
		for _, row := range mutation.GetInsertOrUpdate().GetValues() {
			m.noteWrite(string(bytesIn(row, 0)), bytesIn(row, 1))
		}
		for _, key := range mutation.GetDelete().GetKeySet().GetKeys() {
			m.noteWrite(string(bytesIn(key, 0)), nil)
		}
	}
}

// noteWrite takes a nil value for a delete.
func (m *meter) noteWrite(key string, value []byte) {
	resource, ok := resourceOf(key)
	if !ok {
		return
	}
	old, existed := m.stored[key]
	m.written[cell{resource, oldBytes}] += float64(old)
	switch {
	case value == nil:
		m.written[cell{resource, deletes}]++
		delete(m.stored, key)
		return
	case existed:
		m.written[cell{resource, updates}]++
	default:
		m.written[cell{resource, creates}]++
	}
	m.stored[key] = len(value)
	m.written[cell{resource, newBytes}] += float64(len(value))
	m.written[cell{resource, compressedBytes}] += float64(compressedSize(value))
}

// compressedSize is that of a value under Kubernetes' --storage-compression-config, with its default least size.
func compressedSize(value []byte) int {
	const leastBytes = 1 << 10
	if len(value) < leastBytes {
		return len(value)
	}
	return len(frame.Pack(value))
}

// read returns all that has passed so far.
func (m *meter) read() tally {
	m.mu.Lock()
	all := maps.Clone(m.written)
	m.mu.Unlock()
	for tag, traffic := range m.proxy.Reads() {
		kind := cmp.Or(kindOfTag[tag], otherReads)
		all[cell{kind, calls}] += float64(traffic.Calls)
		all[cell{kind, rows}] += float64(traffic.Rows)
		all[cell{kind, wireBytes}] += float64(traffic.Bytes)
	}
	return all
}

// count returns how many objects of a resource are stored.
func (m *meter) count(resource string) (objects int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key := range m.stored {
		if its, _ := resourceOf(key); its == resource {
			objects++
		}
	}
	return objects
}

func resourceOf(key string) (resource string, ok bool) {
	rest, ok := strings.CutPrefix(key, "/registry/")
	resource, _, _ = strings.Cut(rest, "/")
	if resource == "minions" {
		resource = "nodes"
	}
	return resource, ok
}

func bytesIn(row *structpb.ListValue, column int) []byte {
	decoded, _ := base64.StdEncoding.DecodeString(row.GetValues()[column].GetStringValue()) // The client encoded it.
	return decoded
}
