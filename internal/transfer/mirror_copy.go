package transfer

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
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
	// rest is the source's keys after them.
	rest table.Range
	// stored is their range in the database, just after they were written.
	stored engine.Snapshot
}

func (p *part) entries(yield func(table.Row, error) bool) {
	for _, row := range p.rows {
		if !yield(row, nil) {
			return
		}
	}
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
	// Only a watch that has caught up is safe from compaction, and it is better lost now than after the copy has begun.
	if err := changes.Wait(ctx); err != nil {
		return err
	}
	m.Progress.Begin("writing", objects)
	if err := m.d.batch.Expect(ctx, objects); err != nil {
		return err
	}
	c := &partCopier{mirror: m, changes: changes, pages: source.Pages(m.keys.from), unwritten: m.d.keys(), next: *m.d.follow, found: newVerification()}
	c.next.Witness = nil
	if err := c.copyParts(ctx); err != nil {
		return err
	}
	var upTo int64
	for upTo < c.pages.Revision {
		if err := changes.Wait(ctx); err != nil {
			return err
		}
		if upTo, err = m.applyWaiting(ctx, changes, &c.next); err != nil {
			return err
		}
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

// copyParts works in rounds. Each reads a part, writes the one before, and verifies the one before that, all at once.
func (c *partCopier) copyParts(ctx context.Context) error {
	var unwritten, unverified *part
	for unread := true; unread || unwritten != nil || unverified != nil; unread = !c.pages.Rest.Empty() {
		var read *part
		steps, ctx := errgroup.WithContext(ctx)
		if unwritten != nil {
			events, _, err := c.changes.Take()
			if err != nil {
				return err
			}
			steps.Go(func() error { return c.write(ctx, unwritten, events) })
		}
		if unread {
			steps.Go(func() (err error) {
				read, err = c.read(ctx)
				return err
			})
		}
		if unverified != nil {
			steps.Go(func() error {
				return c.d.verify(ctx, unverified.stored, unverified.entries, c.found, progress.Silent{})
			})
		}
		if err := steps.Wait(); err != nil {
			return err
		}
		unwritten, unverified = read, unwritten
	}
	return nil
}

// read returns about as much as one batch takes.
func (c *partCopier) read(ctx context.Context) (*part, error) {
	p := &part{}
	for bytes := 0; !c.pages.Rest.Empty() && len(p.rows) < c.d.batch.Capacity() && bytes < engine.BatchBytes; {
		page, err := c.pages.Next(ctx)
		if err != nil {
			return nil, err
		}
		for _, entry := range page {
			if entry, err = c.keys.admit(entry); err != nil {
				return nil, err
			}
			p.rows = append(p.rows, entry)
			bytes += len(entry.Value)
		}
	}
	p.rest = c.pages.Rest
	return p, nil
}

// write stores a part, and then those of the events whose keys are in it or before it.
func (c *partCopier) write(ctx context.Context, p *part, events []*mvccpb.Event) (err error) {
	keys := c.unwritten
	if !p.rest.Empty() {
		keys.End = c.keys.rename(p.rest.Start)
		c.unwritten.Start = keys.End
	}
	if len(p.rows) > 0 {
		for _, row := range p.rows {
			c.next.noteHeartbeat(c.keys.original(row.Key), &row)
		}
		last := p.rows[len(p.rows)-1]
		c.next.note(c.keys.original(last.Key), &last)
	}
	if err := c.d.synchronize(ctx, keys, p.entries, c.Progress); err != nil {
		return err
	}
	if p.stored, err = c.d.Snapshot(ctx, keys, 0); err != nil {
		return err
	}
	return c.apply(ctx, events, table.Range{End: p.rest.Start}, &c.next)
}
