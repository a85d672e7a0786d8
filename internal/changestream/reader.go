// Package changestream reads the change stream's tree of partitions, and joins
// its records into transactions. It orders nothing, and may repeat them.
package changestream

import (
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

// maxIncompleteBytes bounds the parts that wait for a partition which lags.
const maxIncompleteBytes = 128 << 20

var (
	errPartitionsApart = errors.New("the change stream's partitions are too far apart")
	errCaptureType     = errors.New("the change stream does not record old values: run `ALTER CHANGE STREAM " + schema.ChangeStream +
		" SET OPTIONS (value_capture_type = '" + table.CaptureType + "')`")
)

// Receiver takes what a Reader finds. Calls are concurrent.
type Receiver interface {
	// Wants reports whether the values of a commit at a time are still of use.
	Wants(at revision.Timestamp) bool
	// Downloaded tells of the values of a commit, as its parts arrive.
	Downloaded(at revision.Timestamp, bytes int64)
	// Streamed takes a whole transaction.
	Streamed(Transaction)
}

// Reader is a poller, and the assembler of its records.
type Reader struct {
	*Poller
	receiver Receiver
	prune    rate.Sometimes

	mu        sync.Mutex
	assembler assembler
}

// NewReader returns a reader of the transactions at or after start.
func NewReader(client table.Client, m *metrics.Set, log *dblog.Log, start revision.Timestamp, receiver Receiver) *Reader {
	r := &Reader{receiver: receiver, prune: rate.Sometimes{Interval: time.Second}}
	r.Poller = newPoller(client, m, log, start, r.receive)
	return r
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
	if wanted == allValues {
		r.receiver.Downloaded(at, size(decoded.rows))
	}

	r.mu.Lock()
	whole, complete := r.assembler.add(decoded)
	r.prune.Do(func() {
		_, read := r.Progress()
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
