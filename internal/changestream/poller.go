// Package changestream reads the change stream's tree of partitions, and joins
// its records into commits. It orders nothing, and may repeat records.
package changestream

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// followWindow bounds a following query, well below Spanner's hour for a stream.
	followWindow = 5 * time.Minute
	// silenceLimit is twenty missed heartbeats: the connection is dead.
	silenceLimit = 20 * time.Second
	// root stands for the query that lists the partitions alive at the start.
	root = ""
)

// Handler takes a data record. Calls are concurrent, and an error stops the poller.
type Handler func(at revision.Timestamp, data *table.DataRecord) error

// Poller remembers how far it has read each partition. Only one of its reading
// methods may run at a time.
type Poller struct {
	client  table.Client
	metrics *metrics.Set
	handle  Handler

	mu         sync.Mutex
	partitions map[string]*partition
}

type partition struct {
	// from is the time of the last record received, and so where to resume. The
	// end of a query proves nothing: it may have left out its child record.
	from revision.Timestamp
	// finished partitions stay a while, since each parent announces a merged child.
	finished bool
	// busy partitions have had a data record.
	busy bool
}

// NewPoller returns a poller of the changes at or after start.
func NewPoller(client table.Client, m *metrics.Set, start revision.Timestamp, handle Handler) *Poller {
	return &Poller{client: client, metrics: m, handle: handle, partitions: map[string]*partition{root: {from: start}}}
}

// ReadUntil reads every partition up to a time in the past.
func (p *Poller) ReadUntil(ctx context.Context, end revision.Timestamp) error {
	return p.read(ctx, until(end))
}

// ReadEnoughUntil is ReadUntil, except that it reads the partitions which never had
// data only if the others were not enough. The emulator puts all data in one
// partition, and takes as long to answer for an empty one.
func (p *Poller) ReadEnoughUntil(ctx context.Context, end revision.Timestamp, enough func() bool) error {
	plan := until(end)
	plan.leaveOut = func(state *partition) bool { return !state.busy }
	if err := p.read(ctx, plan); err != nil || enough() {
		return err
	}
	plan.leaveOut = func(state *partition) bool { return state.busy }
	return p.read(ctx, plan)
}

// Follow reads changes as they come, until an error. now estimates Spanner's clock.
func (p *Poller) Follow(ctx context.Context, now func() revision.Timestamp) error {
	return p.read(ctx, plan{follow: true, end: func(from revision.Timestamp) revision.Timestamp {
		return max(from, now()).Add(followWindow)
	}})
}

// Progress returns the number of live partitions, and a time before which all are read.
func (p *Poller) Progress() (live int, read revision.Timestamp) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.progress()
}

func (p *Poller) progress() (live int, read revision.Timestamp) {
	for _, partition := range p.partitions {
		if !partition.finished {
			if live++; live == 1 || partition.from < read {
				read = partition.from
			}
		}
	}
	return live, read
}

type plan struct {
	follow bool
	end    func(from revision.Timestamp) revision.Timestamp
	// leaveOut, unless it is nil, spares partitions that are known at the start.
	leaveOut func(*partition) bool
}

func until(end revision.Timestamp) plan {
	return plan{end: func(revision.Timestamp) revision.Timestamp { return end }}
}

// read retries what may pass, and returns what will not: the handler's error, a
// malformed record, or table.ErrPartitionGone, after which a new poller is needed.
func (p *Poller) read(ctx context.Context, plan plan) error {
	group, ctx := errgroup.WithContext(ctx)
	// Children do not wait for their parents, as the sequencer restores the order.
	var start func(token string, partition *partition)
	start = func(token string, partition *partition) {
		group.Go(func() error { return p.readPartition(ctx, plan, token, partition, start) })
	}
	p.mu.Lock()
	for token, partition := range p.partitions {
		if !partition.finished && (plan.leaveOut == nil || !plan.leaveOut(partition)) {
			start(token, partition)
		}
	}
	p.mu.Unlock()
	return group.Wait()
}

func (p *Poller) readPartition(ctx context.Context, plan plan, token string, state *partition, start func(string, *partition)) error {
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 10}
	pause := backoff.DelayFunc()
	for {
		// Only this goroutine writes state.from.
		query := table.StreamQuery{Partition: token, Start: state.from, End: plan.end(state.from)}
		if query.Start > query.End {
			return nil
		}
		ended, fatal, err := p.query(ctx, query, state, start)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case fatal != nil:
			return fatal
		case err != nil:
			p.metrics.StreamErrors.Inc()
			if errors.Is(err, table.ErrPartitionGone) || errors.Is(err, table.ErrBadRecord) {
				return err
			}
			klog.V(2).InfoS("A change-stream query failed, and will be resumed", "err", err)
		case ended:
			p.finish(state)
			return nil
		case !plan.follow && token != root:
			return nil
		}
		if state.from > query.Start {
			pause = backoff.DelayFunc()
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause()):
		}
	}
}

// query reports whether the partition named its children, and the handler's
// error apart from the query's own.
func (p *Poller) query(ctx context.Context, query table.StreamQuery, state *partition, start func(string, *partition)) (ended bool, fatal, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watchdog := time.AfterFunc(silenceLimit, cancel)
	defer watchdog.Stop()
	err = p.client.Changes(ctx, query, func(record table.Record) error {
		watchdog.Reset(silenceLimit)
		if record.Data != nil {
			if fatal = p.handle(record.At, record.Data); fatal != nil {
				return fatal
			}
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		state.busy = state.busy || record.Data != nil
		if len(record.Children) == 0 && query.Partition != root {
			state.from = max(state.from, record.At)
		}
		for _, token := range record.Children {
			ended = true
			if p.partitions[token] == nil {
				p.partitions[token] = &partition{from: max(record.At, query.Start)}
				start(token, p.partitions[token])
			}
		}
		return nil
	})
	return ended, fatal, err
}

func (p *Poller) finish(state *partition) {
	p.mu.Lock()
	defer p.mu.Unlock()
	state.finished = true
	// A parent is never read past its child's start, so these have no live parent.
	_, read := p.progress()
	maps.DeleteFunc(p.partitions, func(_ string, old *partition) bool { return old.finished && old.from < read })
}
