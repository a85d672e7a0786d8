package feed

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/sequencer"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	maxWindowCommits = 4096
	// windowTimeout is how long a window waits for the stream before it turns to repair.
	windowTimeout = 10 * time.Second
	// windowAttempts allows for queries that end without their child record.
	windowAttempts = 3
)

// Replay reads history from Spanner, one window at a time. Between windows it
// holds nothing, so a slow reader delays no other.
type Replay struct {
	feed                    *Feed
	keys                    table.Range
	toleratesExternalWrites bool
	// commits is the size of the next window. It adapts to Options.ReplayBytes.
	commits int64
}

// NewReplay returns a replay of the changes to keys.
func (f *Feed) NewReplay(keys table.Range) *Replay {
	return &Replay{feed: f, keys: keys, commits: maxWindowCommits}
}

// Next returns all changes above from and up to through, where from < through ≤ to.
// to must not be above the current revision. History that is gone, or that
// includes an external write, gives table.ErrHistoryGone.
func (r *Replay) Next(ctx context.Context, from, to revision.Revision) (changes []table.Change, through revision.Revision, err error) {
	store := r.feed.store
	if from = max(from, store.LastHeads().Earliest()); from >= to {
		return nil, to, nil
	}
	select {
	case r.feed.replaying <- struct{}{}:
		defer func() { <-r.feed.replaying }()
	case <-ctx.Done():
		return nil, 0, ctx.Err()
	}
	first, last := (from + 1).Timestamp(), to.Timestamp()
	if first <= 1 {
		return nil, 0, table.ErrHistoryGone
	}
	start, err := store.HeadsAt(ctx, first-1)
	if err != nil {
		return nil, 0, err
	}
	for {
		end, err := store.HeadsAt(ctx, last)
		if err != nil {
			return nil, 0, err
		}
		count := end.Lanes.CommitsSince(&start.Lanes)
		if count > r.commits && last > first {
			share := min(float64(r.commits)/float64(count), 0.75)
			last = first + revision.Timestamp(float64(last-first)*share)
			continue
		}
		commits, err := r.readWindow(ctx, start, end)
		if errors.Is(err, errOverflow) {
			r.commits = max(count/4, 1)
			last = first + (last-first)/2
			continue
		}
		if err != nil {
			return nil, 0, err
		}
		through = min(to, last.Last())
		return r.collect(commits, from, through), through, nil
	}
}

func (r *Replay) collect(commits []*table.Commit, from, through revision.Revision) (changes []table.Change) {
	var bytes int64
	for _, commit := range commits {
		bytes += commit.Size()
		for _, change := range commit.Changes {
			if change.Revision > from && change.Revision <= through {
				changes = append(changes, change)
			}
		}
	}
	if bytes < r.feed.options.ReplayBytes/3 {
		r.commits = min(max(r.commits, 2*int64(len(commits)), 1), maxWindowCommits)
	}
	return changes
}

// window gathers the commits between two reads of the heads.
type window struct {
	*Replay
	// limit is zero for a single commit or microsecond, which cannot be divided.
	limit int64

	mu        sync.Mutex
	sequencer *sequencer.Sequencer
	assembler changestream.Assembler
}

func (r *Replay) readWindow(ctx context.Context, start, end *kv.Heads) ([]*table.Commit, error) {
	f := r.feed
	w := &window{Replay: r, sequencer: sequencer.New(start.Lanes)}
	if end.ReadAt > start.ReadAt+1 && end.Lanes.CommitsSince(&start.Lanes) > 1 {
		w.limit = f.options.ReplayBytes
	}
	if err := w.sequencer.AddHeads(end.ReadAt, end.Lanes); err != nil {
		return nil, errors.Join(table.ErrHistoryGone, errHandEdited, err)
	}
	f.metrics.Replays.Inc()
	err := w.readStream(ctx, start.ReadAt+1, end.ReadAt)
	if errors.Is(err, errOverflow) || errors.Is(err, errHandEdited) {
		return nil, err
	}
	if gaps := w.sequencer.Gaps(); len(gaps) > 0 && !f.options.DisableRepair {
		err = f.repair(ctx, gaps, func(commit *table.Commit) error {
			f.metrics.Repairs.Inc()
			w.mu.Lock()
			defer w.mu.Unlock()
			return w.add(commit)
		})
		if errors.Is(err, table.ErrBadManifest) {
			err = errors.Join(table.ErrHistoryGone, err)
		}
	}
	if len(w.sequencer.Gaps()) > 0 {
		return nil, errors.Join(errors.New("a window of history is incomplete"), err)
	}
	return w.sequencer.Release(), nil
}

func (w *window) readStream(ctx context.Context, first, last revision.Timestamp) error {
	ctx, cancel := context.WithTimeout(ctx, windowTimeout)
	defer cancel()
	poller := changestream.NewPoller(w.feed.store.Client(), w.feed.metrics, first, w.receive)
	for attempt := 0; attempt < windowAttempts && len(w.sequencer.Gaps()) > 0; attempt++ {
		if err := poller.ReadUntil(ctx, last); err != nil {
			return err
		}
	}
	return nil
}

func (w *window) receive(at revision.Timestamp, data *table.DataRecord) error {
	part, err := changestream.Decode(at, data, w.keys)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	commit, edit := w.assembler.Add(part)
	if edit != nil {
		w.feed.reportHandEdit(edit.At, edit.Keys)
		if !w.toleratesExternalWrites || edit.TouchesLanes() {
			return fmt.Errorf("%w: %w", table.ErrHistoryGone, errHandEdited)
		}
	}
	return w.add(commit)
}

// add keeps a commit, which may be nil, with only the wanted changes. It needs the lock.
func (w *window) add(commit *table.Commit) error {
	if commit != nil {
		var wanted []table.Change
		for _, change := range commit.Changes {
			if w.keys.Contains(change.Key) {
				wanted = append(wanted, change)
			}
		}
		commit.Changes = wanted
		w.sequencer.AddCommit(commit)
	}
	if w.limit > 0 && w.sequencer.PendingBytes()+w.assembler.Bytes() > w.limit {
		return errOverflow
	}
	return nil
}
