package transfer

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file copies a source that is written and compacted meanwhile. No revision of it would last long
// enough, so each part is read at the present, and the changes are applied between the parts.
//
// Invariant: a change is dropped only if its key's part is read after the change has been taken, and so
// has it. Any other is applied after the key's part has been written, perhaps over a newer value, which
// a later change then brings back. So the copy is exact once the changes have reached the last part's revision.

// part is some of the source's objects, under their stored keys.
type part struct {
	rows []table.Row
	// rest is the source's keys after them, and revision the source's when they had been read.
	rest     table.Range
	revision int64
}

func (p part) entries(yield func(table.Row, error) bool) {
	for _, row := range p.rows {
		if !yield(row, nil) {
			return
		}
	}
}

// readPart reads about as much as one batch takes.
func (m *mirror) readPart(ctx context.Context, pages *etcdsource.Pager) (p part, _ error) {
	for bytes := 0; !pages.Rest.Empty() && len(p.rows) < m.d.batch.Capacity() && bytes < engine.BatchBytes; {
		page, err := pages.Next(ctx)
		if err != nil {
			return part{}, err
		}
		for _, entry := range page {
			if entry, err = m.keys.admit(entry); err != nil {
				return part{}, err
			}
			p.rows = append(p.rows, entry)
			bytes += len(entry.Value)
		}
	}
	p.rest, p.revision = pages.Rest, pages.Revision
	return p, nil
}

// copyAll makes the copy equal to the source, and saves a checkpoint. changes must have begun before the call.
func (m *mirror) copyAll(ctx context.Context, changes *etcdsource.Changes) error {
	source := m.etcd.Latest()
	objects, err := source.Count(ctx, table.Prefix(m.keys.from))
	if err != nil {
		return err
	}
	if objects == 0 {
		return refusalError{fmt.Errorf("the source no longer has any keys under %s, so the copy was left as it is; check --from-etcd", m.keys.from)}
	}
	m.Progress.Begin("writing", objects)
	if err := m.d.batch.Expect(ctx, objects); err != nil {
		return err
	}
	c := &partCopier{mirror: m, changes: changes, pages: source.Pages(m.keys.from), unwritten: m.d.keys(), next: *m.d.follow, found: newVerification()}
	c.next.Witness = nil
	current, err := m.readPart(ctx, c.pages)
	for err == nil && !current.rest.Empty() {
		current, err = c.writeAndReadNext(ctx, current)
	}
	if err == nil {
		err = c.write(ctx, current)
	}
	var upTo int64
	for err == nil && upTo < current.revision {
		if err = changes.Wait(ctx); err == nil {
			upTo, err = m.applyWaiting(ctx, changes, &c.next)
		}
	}
	if err != nil {
		return err
	}
	c.next.Verified, c.next.VerifiedAt, c.next.Kept = c.found.contents(), upTo, c.found.kept
	return m.advance(ctx, c.next, upTo)
}

// partCopier is the state of copyAll.
type partCopier struct {
	*mirror
	changes *etcdsource.Changes
	pages   *etcdsource.Pager
	// unwritten is the stored keys after the last part that was written.
	unwritten table.Range
	next      checkpoint
	found     *verification
}

func (c *partCopier) writeAndReadNext(ctx context.Context, current part) (next part, _ error) {
	events, _, err := c.changes.Take()
	if err != nil {
		return part{}, err
	}
	steps, ctx := errgroup.WithContext(ctx)
	steps.Go(func() (err error) {
		next, err = c.readPart(ctx, c.pages)
		return err
	})
	steps.Go(func() error {
		if err := c.write(ctx, current); err != nil {
			return err
		}
		return c.apply(ctx, events, table.Range{End: current.rest.Start}, &c.next)
	})
	err = steps.Wait()
	return next, err
}

// write stores a part, and reads it back.
func (c *partCopier) write(ctx context.Context, p part) error {
	keys := c.unwritten
	if !p.rest.Empty() {
		keys.End = c.keys.rename(p.rest.Start)
		c.unwritten.Start = keys.End
	}
	for _, row := range p.rows {
		c.next.note(c.keys.original(row.Key), &row)
	}
	if err := c.d.synchronize(ctx, keys, p.entries, c.Progress); err != nil {
		return err
	}
	return c.d.verify(ctx, keys, p.entries, c.found, progress.Silent{})
}
