package fakespanner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// MaxReaders is how many queries may be open on one partition.
	MaxReaders = 20
	heartbeat  = time.Second
)

// ErrRefused answers a change-stream query past MaxReaders, or by the fault RefuseStream.
var ErrRefused = errors.New("too many concurrent readers of the partition")

// Changes implements table.Client.
func (c *Client) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	s := c.spanner
	k, err := c.send(ctx, TagChanges, query.Partition, 0)
	if err != nil {
		return err
	}
	if err := k.reply(ctx); err != nil {
		return err
	}
	p, alive, err := c.open(query)
	if err != nil {
		return err
	}
	if p == nil {
		for _, child := range alive {
			if err := visit(table.Record{At: query.Start, Children: []string{child.token}}); err != nil {
				return err
			}
		}
		return nil
	}
	r := &reader{call: k, partition: p, query: query, next: query.Start, spoke: s.Now()}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		p.readers--
	}()
	return r.run(ctx, visit)
}

// open returns the query's partition, or for the first query those alive at its start.
func (c *Client) open(query table.StreamQuery) (*partition, []*partition, error) {
	s := c.spanner
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.happens(s.faults.RefuseStream, "refuse", query.Partition) {
		return nil, nil, ErrRefused
	}
	if query.Start > s.Now() || query.Start < s.layouts[0].from || query.End < query.Start {
		return nil, nil, fmt.Errorf("%w: the bounds are out of range", table.ErrPartitionGone)
	}
	if query.Partition == "" {
		return nil, s.layoutAt(query.Start), nil
	}
	p := s.byToken[query.Partition]
	if p == nil || query.Start < p.start || query.Start > p.end {
		return nil, nil, fmt.Errorf("%w: the start is outside the partition", table.ErrPartitionGone)
	}
	if s.stats.MostReaders = max(s.stats.MostReaders, p.readers+1); p.readers == MaxReaders {
		return nil, nil, ErrRefused
	}
	p.readers++
	return p, nil, nil
}

type reader struct {
	*call
	partition *partition
	query     table.StreamQuery
	// next is the first time not yet sent, and spoke when the last record was.
	next, spoke revision.Timestamp
}

type step struct {
	records []table.Record
	// done ends the query, with err. Otherwise the reader waits for wake or changed.
	done    bool
	err     error
	wake    revision.Timestamp
	changed <-chan struct{}
}

func (s step) cost() (rows float64) {
	for _, record := range s.records {
		if record.Data != nil {
			rows += costOf(len(record.Data.Mods), record.Data.Size())
		}
	}
	return rows
}

func (r *reader) run(ctx context.Context, visit func(table.Record) error) error {
	for {
		if err := r.client.thaw(ctx); err != nil {
			return err
		}
		next := r.step()
		if err := r.work(ctx, next.cost()); err != nil {
			return err
		}
		for _, record := range next.records {
			if record.Data != nil {
				if err := r.download(ctx, record.Data.Size()); err != nil {
					return err
				}
			}
			if err := visit(record); err != nil {
				return err
			}
		}
		if next.done {
			return next.err
		}
		timer := time.NewTimer(next.wake.Sub(r.client.spanner.Now()))
		select {
		case <-ctx.Done():
		case <-timer.C:
		case <-next.changed:
		}
		timer.Stop()
	}
}

func (r *reader) step() step {
	c, s, p := r.client, r.client.spanner, r.partition
	s.mu.Lock()
	defer s.mu.Unlock()
	now, delay := s.Now(), s.config.StreamDelay
	if now < p.stalledUntil {
		return step{wake: p.stalledUntil}
	}
	last := min(r.query.End, p.end)
	through := min(now.Add(-delay), last)
	var next step
	i := sort.Search(len(p.records), func(i int) bool { return p.records[i].At >= r.next })
	for ; i < len(p.records) && p.records[i].At <= through; i++ {
		data := p.records[i].Data
		if c.happens(s.faults.CutStream, "cut", data.TransactionID, data.Sequence) {
			next.done, next.err = true, ErrInjected
			return next
		}
		if !c.happens(s.faults.DropRecord, "drop", data.TransactionID, data.Sequence) {
			next.records = append(next.records, p.records[i])
		}
	}
	r.next = max(r.next, through+1)
	if through == last {
		next.done = true
		if p.end > r.query.End {
			return next
		}
		if c.happens(s.faults.OmitChildren, "omit", p.token) {
			s.stats.OmittedChildren++
		} else {
			next.records = append(next.records, table.Record{At: p.end, Children: slices.Clone(p.children)})
		}
		return next
	}
	if len(next.records) > 0 {
		r.spoke = now
	} else if now >= r.spoke.Add(heartbeat) {
		if r.spoke = now; through >= r.query.Start {
			next.records = []table.Record{{At: through}}
		}
	}
	next.wake = min(r.spoke.Add(heartbeat), last.Add(delay))
	if i < len(p.records) {
		next.wake = min(next.wake, p.records[i].At.Add(delay))
	}
	// A later commit cannot be due before the one that is awaited, give or take a microsecond.
	if i == len(p.records) {
		next.changed = p.changed
	}
	return next
}
