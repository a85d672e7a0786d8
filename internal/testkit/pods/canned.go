package pods

import (
	"context"
	"encoding/base64"
	"maps"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// NewCannedStream returns a stream whose commit updates perCommit pods under a path prefix, with payloads of bytes.
func NewCannedStream(t testing.TB, prefix string, bytes, perCommit int) *CannedStream {
	stream := &CannedStream{now: revision.FromTime(time.Now()), system: map[string]table.Row{}, asked: make(chan int, 1)}
	var keys []string
	for i := range perCommit {
		keys = append(keys, prefix+Key(NumberedName(i)))
		stream.mods = append(stream.mods, cannedUpdate(keys[i], Encode(t, NumberedName(i), strings.Repeat("x", bytes)), "null"))
	}
	stream.manifest = strconv.Quote(base64.StdEncoding.EncodeToString(table.EncodeManifest(keys)))
	return stream
}

// Send streams the commit so many times.
func (c *CannedStream) Send(commits int) { c.asked <- commits }

func cannedUpdate(key string, value []byte, manifest string) table.Mod {
	const timeAndPosition = `"commit_time":"2026-01-02T03:04:05.678901Z","position":"7"`
	text := base64.StdEncoding.EncodeToString(value)
	return table.Mod{
		Keys:      `{"key":"` + base64.StdEncoding.EncodeToString([]byte(key)) + `"}`,
		NewValues: `{` + timeAndPosition + `,"expiry_hint":null,"expiry_shard":null,"manifest":` + manifest + `,"ttl_seconds":null,"value":"` + text + `"}`,
		OldValues: `{` + timeAndPosition + `,"value":"` + text + `"}`,
	}
}

// CannedStream stands in for Spanner at next to no cost. It keeps only the system
// rows, and streams the same commit of another server as often as it is asked to.
type CannedStream struct {
	table.Client
	mods     []table.Mod
	manifest string
	asked    chan int

	mu     sync.Mutex
	now    revision.Timestamp
	system map[string]table.Row
	// lane is one that the backend's first and only commit did not take.
	lane int
}

// Revision returns the current revision.
func (c *CannedStream) Revision() (current revision.Revision) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, row := range c.system {
		current = max(current, row.Revision)
	}
	return current
}

// Read implements table.Client.
func (c *CannedStream) Read(_ context.Context, _ table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for row := range maps.Values(c.system) {
		if err := visit(row); err != nil {
			return 0, err
		}
	}
	return c.now, nil
}

// ExpiringBetween implements table.Client.
func (c *CannedStream) ExpiringBetween(context.Context, revision.Timestamp, revision.Timestamp, int, func(table.Row) error) (revision.Timestamp, error) {
	return 0, nil
}

// Begin implements table.Client.
func (c *CannedStream) Begin(context.Context, []string) (table.Transaction, []table.Row, error) {
	return c, nil, nil
}

// Rollback implements table.Transaction.
func (c *CannedStream) Rollback(context.Context) {}

// Commit implements table.Transaction.
func (c *CannedStream) Commit(_ context.Context, mutations []table.Mutation) (revision.Timestamp, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now++
	for _, m := range mutations {
		c.system[m.Key] = table.Row{Key: m.Key, Value: m.Value, Revision: revision.OfRow(c.now, int64(m.Position))}
		if lane, ok := table.LaneOf(m.Key); ok {
			c.lane = (lane + 1) % revision.Lanes
		}
	}
	return c.now, nil
}

// Changes implements table.Client.
func (c *CannedStream) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	if query.Partition == "" {
		return visit(table.Record{At: query.Start, Children: []string{"only"}})
	}
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case commits := <-c.asked:
			for range commits {
				if err := visit(c.nextCommit()); err != nil {
					return err
				}
			}
		}
	}
}

func (c *CannedStream) nextCommit() table.Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now++
	key := table.LaneKey(c.lane)
	sequence := table.EncodeNumber(table.DecodeNumber(c.system[key].Value) + 1)
	c.system[key] = table.Row{Key: key, Value: sequence, Revision: revision.New(c.now, c.lane, len(c.mods)-1)}
	return table.Record{At: c.now, Data: &table.DataRecord{
		TransactionID: string(sequence), Sequence: "0", Records: 1, Kind: table.Updated, CaptureType: table.CaptureType,
		Mods: append([]table.Mod{cannedUpdate(key, sequence, c.manifest)}, c.mods...),
	}}
}
