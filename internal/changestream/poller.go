package changestream

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/dblog"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// followSpan bounds a following query, well below Spanner's hour for a stream.
	followSpan = 5 * time.Minute
	// silenceLimit is ten missed heartbeats. Only the silent query is started again.
	silenceLimit = 10 * time.Second
	// refusalLimit is how many errors in a row a partition may answer with.
	refusalLimit = 3
	// root stands for the query that lists the partitions alive at the start.
	root = ""
)

// ErrRefused means that a partition keeps failing, as it does when it has twenty
// readers already. The poller keeps its place, and may read on later.
var ErrRefused = errors.New("the change stream is refusing queries")

var errSilent = fmt.Errorf("no record or heartbeat in %s", silenceLimit)

// handler takes a data record. Calls are concurrent, and an error stops the poller.
type handler func(at revision.Timestamp, data *table.DataRecord) error

// Poller remembers how far it has read each partition. Only one of its reading
// methods may run at a time.
type Poller struct {
	client  table.Client
	metrics *metrics.Set
	log     *dblog.Log
	handle  handler

	mu         sync.Mutex
	partitions map[string]*partition
}

type partition struct {
	// from is the time of the last record received, and so where to resume. The
	// end of a query proves nothing: it may have left out its child record.
	from revision.Timestamp
	// finished partitions stay a while, since each parent announces a merged child.
	finished bool
}

func newPoller(client table.Client, m *metrics.Set, log *dblog.Log, start revision.Timestamp, handle handler) *Poller {
	return &Poller{client: client, metrics: m, log: log, handle: handle, partitions: map[string]*partition{root: {from: start}}}
}

// ReadUntil reads every partition up to a time in the past.
func (p *Poller) ReadUntil(ctx context.Context, end revision.Timestamp) error {
	return p.read(ctx, plan{end: func(revision.Timestamp) revision.Timestamp { return end }})
}

// Follow reads changes as they come, until an error. now estimates Spanner's clock.
func (p *Poller) Follow(ctx context.Context, now func() revision.Timestamp) error {
	return p.read(ctx, plan{follow: true, end: func(from revision.Timestamp) revision.Timestamp {
		return max(from, now()).Add(followSpan)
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
}

// read retries what may pass. After any error but ErrRefused, a new poller is needed.
// One partition's refusal ends every query: part of a stream is of little use, and
// the readers that it frees give another server the whole.
func (p *Poller) read(ctx context.Context, plan plan) error {
	group, ctx := errgroup.WithContext(ctx)
	// Children do not wait for their parents, as the sequencer restores the order.
	var start func(token string, partition *partition)
	start = func(token string, partition *partition) {
		group.Go(func() error { return p.readPartition(ctx, plan, token, partition, start) })
	}
	p.mu.Lock()
	for token, partition := range p.partitions {
		if !partition.finished {
			start(token, partition)
		}
	}
	p.mu.Unlock()
	return group.Wait()
}

func (p *Poller) readPartition(ctx context.Context, plan plan, token string, state *partition, start func(string, *partition)) error {
	backoff := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 10}
	pause, refusals := backoff.DelayFunc(), 0
	for {
		// Only this goroutine writes state.from.
		query := table.StreamQuery{Partition: token, Start: state.from, End: plan.end(state.from)}
		if query.Start > query.End {
			return nil
		}
		outcome := p.query(ctx, query, state, start)
		if state.from > query.Start {
			pause, refusals = backoff.DelayFunc(), 0
		}
		switch err := outcome.err; {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case outcome.fatal:
			p.metrics.StreamErrors.Inc()
			return err
		case err != nil:
			p.metrics.StreamErrors.Inc()
			if !outcome.silent {
				refusals++
			}
			if refusals == refusalLimit {
				return fmt.Errorf("%w: %w", ErrRefused, err)
			}
			p.log.Failure(err, "A change-stream query failed, and will be resumed")
		case outcome.ended:
			p.finish(state)
			return nil
		case !plan.follow && token != root:
			return nil
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause()):
		}
	}
}

type queryOutcome struct {
	err error
	// ended is whether the partition named its children. A silent query was given
	// up on, and a fatal error would only come again.
	ended, silent, fatal bool
}

func (p *Poller) query(ctx context.Context, query table.StreamQuery, state *partition, start func(string, *partition)) (outcome queryOutcome) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watchdog := time.AfterFunc(silenceLimit, cancel)
	defer watchdog.Stop()
	endsWithData := false
	outcome.err = p.client.Changes(ctx, query, func(record table.Record) error {
		watchdog.Reset(silenceLimit)
		if record.Data != nil {
			if err := p.handle(record.At, record.Data); err != nil {
				outcome.fatal = true
				return err
			}
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		if len(record.Children) == 0 && query.Partition != root {
			state.from, endsWithData = max(state.from, record.At), record.Data != nil
		}
		for _, token := range record.Children {
			outcome.ended = true
			if p.partitions[token] == nil {
				p.partitions[token] = &partition{from: max(record.At, query.Start)}
				start(token, p.partitions[token])
			}
		}
		return nil
	})
	if outcome.err == nil && endsWithData {
		// That microsecond is complete, and its records may be large.
		p.mu.Lock()
		state.from++
		p.mu.Unlock()
	}
	if outcome.silent = ctx.Err() != nil; outcome.silent && outcome.err != nil {
		outcome.err = errSilent
	}
	outcome.fatal = outcome.fatal || errors.Is(outcome.err, table.ErrPartitionGone) || errors.Is(outcome.err, table.ErrBadRecord)
	return outcome
}

func (p *Poller) finish(state *partition) {
	p.mu.Lock()
	defer p.mu.Unlock()
	state.finished = true
	// A parent is never read past its child's start, so these have no live parent.
	_, read := p.progress()
	maps.DeleteFunc(p.partitions, func(_ string, old *partition) bool { return old.finished && old.from < read })
}
