// Package changestream reads the change stream's tree of partitions, and joins
// its records into transactions. It orders nothing, and may repeat them.
package changestream

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/spannerstore/spannerstore/internal/dblog"
	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// These bound the parts that wait for a partition which lags. Past the first, a
// reader fails. Past the second, ReadAll delays the other partitions.
const (
	maxIncompleteBytes     = 128 << 20
	readAllIncompleteBytes = 4 << 20
)

var (
	errPartitionsApart = errors.New("the change stream's partitions are too far apart")
	errCaptureType     = errors.New("the change stream does not record old values: run `ALTER CHANGE STREAM " + schema.ChangeStream +
		" SET OPTIONS (value_capture_type = '" + table.CaptureType + "')`")
)

// Receiver takes what a Reader finds. Calls are concurrent.
type Receiver struct {
	// Streamed takes a whole transaction.
	Streamed func(Transaction)
	// Wants, unless it is nil, reports whether the values of a commit at a time are still of use.
	Wants func(at revision.Timestamp) bool
	// Downloaded, unless it is nil, tells of the values of a commit as its parts arrive.
	Downloaded func(at revision.Timestamp, bytes int64)
}

// Reader remembers how far it has read each partition. Only one of its reading
// methods may run at a time.
type Reader struct {
	client   table.Client
	metrics  *metrics.Set
	log      *dblog.Log
	receiver Receiver
	prune    rate.Sometimes

	mu         sync.Mutex
	partitions map[string]*partition
	assembler  assembler
	// updated is signalled after each change to partitions.
	updated sync.Cond
}

// NewReader returns a reader of the transactions at or after start.
func NewReader(client table.Client, m *metrics.Set, log *dblog.Log, start revision.Timestamp, receiver Receiver) *Reader {
	if receiver.Wants == nil {
		receiver.Wants = func(revision.Timestamp) bool { return true }
	}
	r := &Reader{
		client: client, metrics: m, log: log, receiver: receiver,
		prune: rate.Sometimes{Interval: time.Second}, partitions: map[string]*partition{root: {from: start}},
	}
	r.updated.L = &r.mu
	return r
}

// Follow reads changes as they come, until an error. now estimates Spanner's clock.
func (r *Reader) Follow(ctx context.Context, now func() revision.Timestamp) error {
	return (&poll{Reader: r, now: now}).run(ctx)
}

// ReadUntil reads every partition up to a time in the past. A query can end without
// naming its partition's children, which only the next call then finds.
func (r *Reader) ReadUntil(ctx context.Context, end revision.Timestamp) error {
	return (&poll{Reader: r, end: end}).run(ctx)
}

// ReadAll is ReadUntil for a reader's last call, however long. It asks each partition
// again until that brings nothing, keeps them together, and outlasts failures.
func (r *Reader) ReadAll(ctx context.Context, end revision.Timestamp) error {
	return (&poll{Reader: r, end: end, readAll: true}).run(ctx)
}

// Progress returns the number of live partitions, and a time before which all are read.
func (r *Reader) Progress() (live int, read revision.Timestamp) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.progress()
}

func (r *Reader) progress() (live int, read revision.Timestamp) {
	for _, partition := range r.partitions {
		if partition.finished {
			continue
		}
		if live == 0 || partition.from < read {
			read = partition.from
		}
		live++
	}
	return live, read
}

func (r *Reader) update(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
	r.updated.Broadcast()
}

func (r *Reader) receive(at revision.Timestamp, data *table.DataRecord) error {
	wanted := systemValues
	switch {
	case data.CaptureType != table.CaptureType:
		// A missing old value would pass for an unchanged one, and a selector would miss the object leaving.
		wanted = noValues
		r.metrics.StreamErrors.Inc()
		r.log.Failure(errCaptureType, "Ignoring the change stream's values, and reading commits directly")
	case r.receiver.Wants(at):
		wanted = allValues
	}
	decoded, err := decode(at, data, wanted)
	if err != nil {
		return err
	}
	if wanted == allValues && r.receiver.Downloaded != nil {
		r.receiver.Downloaded(at, size(decoded.rows))
	}

	r.mu.Lock()
	whole, complete := r.assembler.add(decoded)
	r.prune.Do(func() {
		_, read := r.progress()
		r.assembler.prune(read, r.receiver.Wants)
	})
	waiting := r.assembler.bytes
	r.mu.Unlock()
	if complete {
		r.receiver.Streamed(whole)
	}
	if waiting > maxIncompleteBytes {
		return errPartitionsApart
	}
	return nil
}
