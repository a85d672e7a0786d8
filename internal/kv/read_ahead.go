package kv

import (
	"cmp"
	"context"
	"sync"

	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// partsAhead is how many parts are read side by side. A part is meant to have partBytes, and is cut off at mostPartBytes, which any one row fits in.
	partsAhead    = 8
	partBytes     = 1 << 20
	mostPartBytes = table.MaxValueBytes + 2*table.MaxKeyBytes
	// partsInSplit is how many parts one read of keys finds.
	partsInSplit = 128
)

// ReadAheadBytes is the most memory that a Pager's reads ahead take, whatever the rows are.
const ReadAheadBytes = partsAhead * mostPartBytes

// readAhead reads a long range in parts, side by side and all at the snapshot's timestamp.
//
// A page's end is known only once it has been read, so a read of the keys alone goes ahead, and splits the range.
// That also gives each read a near end. The emulator's time for a read follows its range, whatever its limit.
//
// Invariant: started, waiting and unsplit follow each other with no gap, and together are the rest of the range.
type readAhead struct {
	snapshot *Snapshot
	started  []*part
	waiting  []*part
	unsplit  table.Range
	// allSplit is set once unsplit has no keys left. splitting is the read of its keys, or nil.
	allSplit  bool
	splitting *split
	// planned is the rows of started and waiting.
	planned int64

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

// part is a range with a known number of rows, and the read of its first page.
type part struct {
	keys table.Range
	rows int64
	// last says that no key follows it.
	last bool

	done chan struct{}
	page Page
	err  error
}

// split is a read of keys, and the parts that it has found.
type split struct {
	done  chan struct{}
	parts []*part
	err   error
}

func newReadAhead(ctx context.Context, snapshot *Snapshot, keys table.Range) *readAhead {
	r := &readAhead{snapshot: snapshot, unsplit: keys}
	r.ctx, r.cancel = context.WithCancel(ctx)
	return r
}

func (r *readAhead) stop() {
	r.cancel()
	r.workers.Wait()
}

// next returns the next page, and starts the reads that follow it. rowBytes is the size that rows have had of late.
func (r *readAhead) next(wanted, rowBytes int64) (Page, error) {
	r.startReads(wanted, rowBytes)
	if len(r.started) == 0 && r.splitting != nil {
		<-r.splitting.done
		if err := r.splitting.err; err != nil {
			return Page{}, err
		}
		r.startReads(wanted, rowBytes)
	}
	if len(r.started) == 0 {
		return Page{}, nil
	}
	first := r.started[0]
	<-first.done
	if first.err != nil {
		return Page{}, first.err
	}
	page := first.page.firstRows(wanted)
	count := int64(len(page.Rows))
	r.planned -= count
	rowBytes = cmp.Or(page.meanRowBytes(), rowBytes)
	if page.More {
		r.started[0] = &part{keys: first.keys.After(page.Rows[count-1].Key), rows: first.rows - count, last: first.last}
		r.read(r.started[0], rowBytes)
	} else {
		r.started[0] = nil
		r.started = r.started[1:]
	}
	r.startReads(wanted-count, rowBytes)
	page.More = page.More || !first.last
	return page, nil
}

// startReads waits for nothing.
func (r *readAhead) startReads(wanted, rowBytes int64) {
	r.takeSplit()
	for len(r.started) < partsAhead && len(r.waiting) > 0 {
		r.read(r.waiting[0], rowBytes)
		r.started = append(r.started, r.waiting[0])
		r.waiting[0] = nil
		r.waiting = r.waiting[1:]
	}
	if r.splitting != nil || r.allSplit || r.planned >= wanted || len(r.waiting) > partsInSplit/2 {
		return
	}
	rowsInPart := rowsFor(partBytes, rowBytes)
	keys, rows := r.unsplit, min(wanted-r.planned, partsInSplit*rowsInPart)
	s := &split{done: make(chan struct{})}
	r.splitting = s
	r.workers.Go(func() {
		defer close(s.done)
		s.parts, s.err = r.snapshot.split(r.ctx, keys, rows, rowsInPart)
	})
}

// takeSplit adds the parts of a split that has succeeded. A failure is left until those parts are needed.
func (r *readAhead) takeSplit() {
	if r.splitting == nil {
		return
	}
	select {
	case <-r.splitting.done:
	default:
		return
	}
	if r.splitting.err != nil {
		return
	}
	for _, found := range r.splitting.parts {
		r.waiting = append(r.waiting, found)
		r.planned += found.rows
		r.unsplit.Start, r.allSplit = found.keys.End, found.last
	}
	r.splitting = nil
}

func (r *readAhead) read(p *part, rowBytes int64) {
	p.done = make(chan struct{})
	r.workers.Go(func() {
		defer close(p.done)
		p.page, p.err = r.snapshot.readPage(r.ctx, p.keys, rowsFor(mostPartBytes*7/8, rowBytes), mostPartBytes)
	})
}

// split returns one or more parts, which have the first rows of keys.
func (s *Snapshot) split(ctx context.Context, keys table.Range, rows, rowsInPart int64) (parts []*part, err error) {
	open, seen := &part{keys: keys, last: true}, int64(0)
	// One more key is needed, to end the last part.
	_, err = s.scan(ctx, table.Read{Limit: int(rows) + 1, KeysOnly: true}, keys, func(row table.Row) error {
		if open.rows == rowsInPart || seen == rows {
			open.keys.End, open.last = row.Key, false
			parts = append(parts, open)
			open = &part{keys: table.Range{Start: row.Key, End: keys.End}, last: true}
		}
		open.rows++
		seen++
		return nil
	})
	if seen <= rows {
		parts = append(parts, open)
	}
	return parts, err
}
