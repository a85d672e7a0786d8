package fakespanner

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ErrInjected is the error of every injected fault but an abort.
var ErrInjected = errors.New("injected fault")

// Client is one process's connection.
type Client struct {
	spanner *Spanner
	name    string
	// frozenUntil holds up every request and reply, as if the process were stopped.
	frozenUntil atomic.Int64
	// freezeAtWrite is how long the next transaction freezes the client before it begins.
	freezeAtWrite atomic.Int64
}

var _ table.Client = (*Client)(nil)

// Connect returns a client. Its name enters the model's random choices.
func (s *Spanner) Connect(name string) *Client { return &Client{spanner: s, name: name} }

// Freeze delivers nothing to or from the client for d.
func (c *Client) Freeze(d time.Duration) { c.frozenUntil.Store(int64(c.spanner.Now().Add(d))) }

// FreezeAtNextWrite calls Freeze when the client next begins a transaction.
func (c *Client) FreezeAtNextWrite(d time.Duration) { c.freezeAtWrite.Store(int64(d)) }

// travel is one way of a call with the given mean latency.
func (c *Client) travel(ctx context.Context, latency time.Duration, label string) error {
	if err := sleep(ctx, time.Duration(float64(latency)/2*(0.5+c.spanner.random(c.name, "latency", label)))); err != nil {
		return err
	}
	return c.thaw(ctx)
}

func (c *Client) thaw(ctx context.Context) error {
	if frozen := revision.Timestamp(c.frozenUntil.Load()).Sub(c.spanner.Now()); c.frozenUntil.Load() != 0 && frozen > 0 {
		return sleep(ctx, frozen)
	}
	return ctx.Err()
}

// happens needs the lock, for the chance that its caller reads.
func (c *Client) happens(chance float64, labels ...string) bool {
	return chance > 0 && c.spanner.random(append(labels, c.name)...) < chance
}

// read runs look at a timestamp, with the lock held, between the two ways of a call.
func (c *Client) read(ctx context.Context, at revision.Timestamp, label string, look func(revision.Timestamp)) (revision.Timestamp, error) {
	s := c.spanner
	if err := c.travel(ctx, s.config.ReadLatency, label); err != nil {
		return 0, err
	}
	if at > s.Now() {
		// A read in the future blocks.
		if err := sleep(ctx, min(at, s.Now().Add(time.Hour)).Sub(s.Now())); err != nil {
			return 0, err
		}
	}
	s.mu.Lock()
	if at == 0 {
		at = s.Now()
	}
	failed := c.happens(s.faults.FailRead, "read", label)
	look(at)
	s.mu.Unlock()
	if err := c.travel(ctx, s.config.ReadLatency, label); err != nil {
		return 0, err
	}
	if failed {
		return 0, ErrInjected
	}
	return at, nil
}

// Read implements table.Client.
func (c *Client) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	var rows []table.Row
	versioned := read.At != 0
	at, err := c.read(ctx, read.At, read.Tag+read.Range.Start+strings.Join(read.Keys, ""), func(at revision.Timestamp) {
		read.At = at
		rows = c.spanner.rows(read)
	})
	if err != nil {
		return 0, err
	}
	expired := versioned && at < c.spanner.Horizon()
	if expired {
		// Versions can expire in the middle of a read.
		rows = rows[:len(rows)/2]
	}
	for _, row := range rows {
		if err := visit(row); err != nil {
			return 0, err
		}
	}
	if expired {
		return 0, table.ErrVersionsExpired
	}
	return at, nil
}

// Count implements table.Client.
func (c *Client) Count(ctx context.Context, at revision.Timestamp, keys table.Range) (count int64, err error) {
	_, err = c.Read(ctx, table.Read{At: at, Range: keys, Tag: "count"}, func(table.Row) error { count++; return nil })
	return count, err
}

// Expiring implements table.Client.
func (c *Client) Expiring(ctx context.Context, by revision.Timestamp, limit int) (rows []table.Row, at revision.Timestamp, err error) {
	s := c.spanner
	at, err = c.read(ctx, 0, "expiry", func(at revision.Timestamp) {
		for _, key := range slices.Sorted(maps.Keys(s.expiring)) {
			if found, ok := s.at(key, at); ok && found.TTL > 0 && found.ExpiryHint <= by && len(rows) < limit {
				found.Value = nil
				rows = append(rows, found.row())
			}
		}
	})
	return rows, at, err
}

// transaction is optimistic: it aborts if anything that it read has changed.
type transaction struct {
	client *Client
	keys   []string
	readAt revision.Timestamp
}

// Begin implements table.Client.
func (c *Client) Begin(ctx context.Context, keys []string) (table.Transaction, []table.Row, error) {
	if d := time.Duration(c.freezeAtWrite.Swap(0)); d > 0 {
		c.Freeze(d)
	}
	var rows []table.Row
	at, err := c.read(ctx, 0, "begin"+keys[0], func(at revision.Timestamp) { rows = c.spanner.rows(table.Read{At: at, Keys: keys}) })
	if err != nil {
		return nil, nil, err
	}
	return &transaction{client: c, keys: keys, readAt: at}, rows, nil
}

func (t *transaction) Rollback(ctx context.Context) {
	_ = t.client.travel(ctx, 2*t.client.spanner.config.ReadLatency, "rollback") // There is nothing to release.
}

func (t *transaction) Commit(ctx context.Context, mutations []table.Mutation) (revision.Timestamp, error) {
	c, s := t.client, t.client.spanner
	if err := c.travel(ctx, s.config.CommitLatency, t.keys[0]); err != nil {
		return 0, err
	}
	at, outcome := t.decide(mutations)
	if at != 0 {
		// Nobody hears of a commit before its timestamp has passed.
		if err := sleep(ctx, at.Sub(s.Now())); err != nil {
			return 0, err
		}
	}
	if err := c.travel(ctx, s.config.CommitLatency, t.keys[0]); err != nil {
		return 0, err
	}
	if outcome != nil {
		return 0, outcome
	}
	return at, nil
}

func (t *transaction) decide(mutations []table.Mutation) (revision.Timestamp, error) {
	c, s := t.client, t.client.spanner
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.happens(s.faults.LoseRequest, "request", t.keys[0]) {
		return 0, ErrInjected
	}
	changed := slices.ContainsFunc(t.keys, func(key string) bool {
		versions := s.versions[key]
		return len(versions) > 0 && versions[len(versions)-1].at > t.readAt
	})
	if changed || c.happens(s.faults.Abort, "abort", t.keys[0]) {
		s.stats.Aborts++
		return 0, table.ErrAborted
	}
	// The timestamp is above every read so far, and so above every version that was read.
	tick := revision.Timestamp(s.config.Tick.Microseconds())
	at := (s.Now()/tick + 1) * tick
	if c.happens(0.2, "adjacent", t.keys[0]) {
		at++
	}
	for lane := range revision.Lanes {
		if versions := s.versions[table.LaneKey(lane)]; len(versions) > 0 && versions[len(versions)-1].at == at {
			s.stats.Ties++
			break
		}
	}
	s.apply(at, mutations)
	if c.happens(s.faults.LoseReply, "reply", t.keys[0]) {
		return at, ErrInjected
	}
	return at, nil
}
