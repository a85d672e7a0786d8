package past

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// pageBytes bounds what one page downloads, wanted or not.
	pageBytes = 16 << 20
	// pageAttempts is how often a page with a gap is read.
	pageAttempts = 3
)

// Change is one key's change.
type Change struct {
	table.Change
	// External marks a write made with SQL. It has only a key and a revision.
	External bool
}

// Changes visits, in order, the changes above a revision whose keys are wanted.
// It holds one page at a time, and fails if the stream leaves out a commit.
// Calls of wanted are concurrent.
func (h *History) Changes(ctx context.Context, after revision.Revision, wanted func(key string) bool, visit func(Change) error) error {
	return h.changes(ctx, after, wanted, visit, h.stream)
}

func (h *History) changes(ctx context.Context, after revision.Revision, wanted func(string) bool, visit func(Change) error, sources ...source) error {
	if err := h.check(ctx, after, sources...); err != nil {
		return err
	}
	start, now := after.Timestamp(), h.Heads.ReadAt
	reached, err := h.sequencesAt(ctx, start-1)
	if err != nil {
		return err
	}
	for span := now - start; start <= now; {
		p := newPage(start, min(start+span, now), h.pageBytes, wanted)
		next, err := h.readWhole(ctx, p, reached)
		switch {
		case errors.Is(err, errPageFull):
			span = (p.latest - p.start) / 2
			continue
		case errors.Is(err, table.ErrPartitionGone) && isGone(h.stream(ctx, start)):
			return h.outOfReach(ctx, after, sources...)
		case err != nil:
			return err
		}
		for _, change := range p.inOrder() {
			if change.Revision <= after {
				continue
			}
			if err := visit(change); err != nil {
				return err
			}
		}
		if start, reached = p.end+1, next; p.downloaded < h.pageBytes/2 {
			span = min(2*span+1, now-start)
		}
	}
	return nil
}

// sequencesAt returns unknown sequences for a time whose versions are gone.
func (h *History) sequencesAt(ctx context.Context, at revision.Timestamp) (sequences, error) {
	heads, err := h.store.HeadsAt(ctx, at)
	if isGone(err) {
		return sequences{}, nil
	}
	if err != nil {
		return nil, err
	}
	found := sequences{}
	for lane, head := range heads.Lanes {
		found[lane] = head.Sequence
	}
	return found, nil
}

// readWhole fills p, and returns the sequences at its end, given those before its start.
func (h *History) readWhole(ctx context.Context, p *page, before sequences) (sequences, error) {
	for range pageAttempts {
		if err := h.read(ctx, p); err != nil {
			return nil, err
		}
		atEnd, err := h.sequencesAt(ctx, p.end)
		if err != nil {
			return nil, err
		}
		if reached, whole := p.leadsFrom(before, atEnd); whole {
			return reached, nil
		}
	}
	return nil, fmt.Errorf("the change stream left out commits made by %s; try again, or choose a later time", p.end.Time().Format(time.RFC3339))
}

func (h *History) read(ctx context.Context, p *page) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	p.stop, p.downloaded = stop, 0
	reader := changestream.NewReader(h.store.Client(), h.store.Metrics(), h.store.Log(), p.start, p)
	// A query can end without naming its partition's children. So each is asked
	// again from its last record, until that brings nothing.
	for {
		live, read := reader.Progress()
		downloaded := p.downloaded
		if err := reader.ReadUntil(ctx, p.end); err != nil || ctx.Err() != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		if liveNow, readNow := reader.Progress(); liveNow == live && readNow == read && p.downloaded == downloaded {
			return nil
		}
	}
}
