package history

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostPasses is how often the stream is read while gaps remain that direct reads cannot fill.
const mostPasses = 3

var errGaps = errors.New("the change stream left out commits; try again, or choose a later time")

// pastRead is one call of Gather.
type pastRead struct {
	*Past
	after     revision.Revision
	wanted    func(key string) bool
	visit     func(Change) error
	coverage  *coverage
	reader    *changestream.Reader
	reporting rate.Sometimes
	stop      context.CancelFunc

	mu sync.Mutex
	// visitErr stops the reading.
	visitErr error
	// renumbered means that an external write touched a lane, so gaps prove nothing.
	renumbered bool
	restored   restores
}

// Gather visits the changes above a revision whose keys are wanted, in any order and
// perhaps more than once. It reads the stream to its end, since nothing else shows an
// external write, and fails if a commit is missing. It runs at low priority.
func (p *Past) Gather(ctx context.Context, after revision.Revision, wanted func(key string) bool, visit func(Change) error) error {
	return p.gather(ctx, after, wanted, restores{}, visit)
}

// gather also fills restored.
func (p *Past) gather(ctx context.Context, after revision.Revision, wanted func(key string) bool, restored restores, visit func(Change) error) error {
	if err := p.check(ctx, after, p.stream); err != nil {
		return err
	}
	reading, stop := context.WithCancel(table.AtLowPriority(ctx))
	defer stop()
	r := &pastRead{Past: p, after: after, wanted: wanted, visit: visit, restored: restored, stop: stop, reporting: rate.Sometimes{Interval: time.Second}}
	err := r.run(reading)
	if isGone(err) && isGone(p.stream(ctx, after.Timestamp())) {
		return p.outOfReach(ctx, after, p.stream)
	}
	return cmp.Or(r.visitErr, err)
}

func (r *pastRead) run(ctx context.Context) error {
	first := r.after.Timestamp()
	switch start, err := r.store.HeadsAt(ctx, first-1); {
	case err == nil:
		r.coverage = newCoverage(&start.Lanes, &r.heads.Lanes)
	case isGone(err):
		r.coverage = newCoverageSince(first, &r.heads.Lanes)
	default:
		return err
	}
	for range mostPasses {
		r.reader = newReader(r.store, first, changestream.Receiver{Streamed: r.streamed, Downloaded: r.report})
		if err := r.reader.ReadAll(ctx, r.heads.ReadAt); err != nil || r.renumbered {
			return err
		}
		// The next pass makes up for any failure.
		_ = r.coverage.fill(ctx, r.store, r.add)
		if r.coverage.complete() {
			return nil
		}
	}
	return errGaps
}

func (r *pastRead) report(revision.Timestamp, int64) {
	r.reporting.Do(func() {
		first := r.after.Timestamp()
		_, read := r.reader.Progress()
		r.OnProgress(read.Sub(first), r.heads.ReadAt.Sub(first))
	})
}

func (r *pastRead) streamed(transaction changestream.Transaction) {
	if transaction.Commit != nil {
		r.add(transaction.Commit)
	}
	for _, key := range transaction.External {
		r.take(Change{Change: table.Change{Key: key, Revision: transaction.At.Last()}, External: true})
	}
}

// add passes on repeats too, as a sequence number may have been used again.
func (r *pastRead) add(commit *table.Commit) {
	r.coverage.add(commit)
	for _, change := range commit.Changes {
		r.take(Change{Change: change})
	}
}

func (r *pastRead) take(change Change) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, isLane := table.LaneOf(change.Key); isLane {
		r.renumbered = true
	}
	if change.Key == table.RestoreKey {
		r.restored.add(change.Value)
	}
	if r.visitErr == nil && change.Revision > r.after && r.keys.Contains(change.Key) && r.wanted(change.Key) {
		r.visitErr = r.visit(change)
	}
	if r.visitErr != nil {
		r.stop()
	}
}
