package changestream

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/pause"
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
	// noProgressLimit is for a refusal that shows as silence, as it does when the client tries again unseen.
	noProgressLimit = time.Minute
	// readAllLimit takes the place of those two in ReadAll, whose caller has no other source.
	readAllLimit = 5 * time.Minute
	// root stands for the query that lists the partitions alive at the start.
	root = ""
)

// ErrRefused means that a partition keeps failing, as it does when it has twenty
// readers already. The reader keeps its place, and may read on later.
var ErrRefused = errors.New("the change stream is refusing queries")

var errSilent = fmt.Errorf("no record or heartbeat in %s", silenceLimit)

var queryBackoff = wait.Backoff{Duration: 50 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 10}

type partition struct {
	token string
	// from is the time of the last record received, and so where to resume. The
	// end of a query proves nothing: it may have left out its child record.
	from revision.Timestamp
	// finished partitions stay a while, since each parent announces a merged child.
	finished bool
}

// poll is one call of Follow, ReadUntil or ReadAll. It retries what may pass. After
// any error but ErrRefused, a new reader is needed.
type poll struct {
	*Reader
	// now is nil unless the poll follows the stream. It otherwise stops at end.
	now func() revision.Timestamp
	end revision.Timestamp
	// readAll is set for ReadAll.
	readAll bool
	queries *errgroup.Group
}

// run ends every query once one fails: part of a stream is of little use, and the
// readers that it frees give another server the whole.
func (p *poll) run(ctx context.Context) error {
	p.queries, ctx = errgroup.WithContext(ctx)
	defer context.AfterFunc(ctx, func() { p.update(func() {}) })()
	p.mu.Lock()
	for _, state := range p.partitions {
		p.start(ctx, state)
	}
	p.mu.Unlock()
	return p.queries.Wait()
}

// start does not make children wait for their parents, as receivers restore the order.
func (p *poll) start(ctx context.Context, state *partition) {
	if !state.finished {
		p.queries.Go(func() error { return p.readPartition(ctx, state) })
	}
}

// readPartition is the only writer of state.
func (p *poll) readPartition(ctx context.Context, state *partition) error {
	delay, refusals, movedAt, askedAgain := queryBackoff.DelayFunc(), 0, time.Now(), false
	for {
		query := table.StreamQuery{Partition: state.token, Start: state.from, End: p.end}
		if p.now != nil {
			query.End = max(state.from, p.now()).Add(followSpan)
		}
		if query.Start > query.End {
			return nil
		}
		hasChildren, err := p.query(ctx, query, state)
		moved := state.from > query.Start
		if moved {
			delay, refusals, movedAt = queryBackoff.DelayFunc(), 0, time.Now()
		}
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			p.metrics.StreamErrors.Inc()
			if errors.Is(err, table.ErrPartitionGone) || errors.Is(err, table.ErrBadRecord) || errors.Is(err, errPartitionsApart) {
				return err
			}
			if !errors.Is(err, errSilent) {
				refusals++
			}
			if p.givesUp(err, refusals, time.Since(movedAt)) {
				return fmt.Errorf("%w: %w", ErrRefused, err)
			}
			p.log.Failure(err, "A change-stream query failed, and will be resumed")
		case hasChildren:
			p.update(func() { p.finish(state) })
			return nil
		case p.now != nil || state.token == root:
			// Only a child record ends these.
		case !p.readAll:
			return nil
		case askedAgain && !moved:
			p.update(func() { state.from = p.end + 1 })
			return nil
		default:
			// The query may have ended without its child record.
			askedAgain = true
		}
		if !pause.For(ctx, delay()) {
			return context.Cause(ctx)
		}
	}
}

func (p *poll) givesUp(err error, refusals int, sinceProgress time.Duration) bool {
	if code := status.Code(err); p.readAll && code != codes.PermissionDenied && code != codes.Unauthenticated {
		return sinceProgress > readAllLimit
	}
	return refusals >= refusalLimit || sinceProgress > noProgressLimit
}

func (p *poll) query(ctx context.Context, query table.StreamQuery, state *partition) (hasChildren bool, err error) {
	watched, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(silenceLimit, cancel)
	defer silence.Stop()
	endsWithData := false
	err = p.client.Changes(watched, query, func(record table.Record) error {
		silence.Stop()
		defer silence.Reset(silenceLimit)
		if len(record.Children) > 0 {
			hasChildren = true
			p.update(func() { p.adopt(ctx, record.Children, max(record.At, query.Start)) })
			return nil
		}
		if state.token != root {
			endsWithData = record.Data != nil
			p.update(func() { state.from = max(state.from, record.At) })
		}
		if record.Data == nil {
			return nil
		}
		if p.readAll {
			p.awaitOthers(ctx, record.At)
		}
		return p.receive(record.At, record.Data)
	})
	if err == nil && endsWithData {
		// That microsecond is complete, and its records may be large.
		p.update(func() { state.from++ })
	}
	if err != nil && watched.Err() != nil {
		err = errSilent
	}
	return hasChildren, err
}

func (p *poll) adopt(ctx context.Context, children []string, from revision.Timestamp) {
	for _, token := range children {
		if p.partitions[token] == nil {
			p.partitions[token] = &partition{token: token, from: from}
			p.start(ctx, p.partitions[token])
		}
	}
}

func (p *poll) finish(state *partition) {
	state.finished = true
	// A parent is never read past its child's start, so these have no live parent.
	_, read := p.progress()
	maps.DeleteFunc(p.partitions, func(_ string, old *partition) bool { return old.finished && old.from < read })
}

// awaitOthers delays a partition while many parts wait for slower ones. The slowest never waits.
func (p *poll) awaitOthers(ctx context.Context, at revision.Timestamp) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ctx.Err() == nil && p.assembler.bytes > readAllIncompleteBytes {
		if _, read := p.progress(); at <= read {
			return
		}
		p.updated.Wait()
	}
}
