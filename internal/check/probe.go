package check

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// Timeout is for the caller to put on all checks together. With the clean-up, it stays under a minute.
	Timeout        = 45 * time.Second
	cleanUpTimeout = 10 * time.Second

	// keyPrefix makes the probe a system row, which every release keeps out of lists,
	// watches and exports, and whose unknown name it passes over.
	keyPrefix = "\x00check/"
	// lifetime lets any server delete the row of a check that was killed outright.
	lifetime = 5 * time.Minute
)

var errProbeChanged = errors.New("something else changed the check's own row")

// prober writes one row of its own, and only through a committer: servers take a
// commit without a lane for an external write, and make every client list again.
type prober struct {
	report *Report
	limits Limits
	store  *kv.Store
	// second is another connection, as the emulator allows each only one transaction.
	second table.Client
	key    string

	// row is the probe as last written. It is zero if there is none.
	row table.Row
	// history is the writes since the measurement of commits began.
	history []write
	stream  *stream
	// usualRead is the median of the strong reads.
	usualRead time.Duration
}

type write struct {
	table.Change
	acknowledged time.Time
}

// Probe runs the checks that read and write, on two connections to a database with a
// usable schema. It deletes what it wrote even if ctx has ended.
func Probe(ctx context.Context, report *Report, first, second table.Client, limits Limits) {
	p := &prober{report: report, limits: limits, second: second, key: keyPrefix + rand.Text()}
	p.store = newCommitter(first, report.Database, func() {})
	defer p.store.Close()
	if !p.run(ctx, ReadLatency, p.readLatency) || !p.run(ctx, CommitLatency, p.begin) {
		return
	}
	defer p.cleanUp(ctx)
	if !p.run(ctx, CommitLatency, p.create) {
		return
	}
	report.Record(Permissions, "may read, query and write", nil)
	if !p.run(ctx, StrongReads, p.strongReads) || !p.run(ctx, Conflicts, p.conflicts) {
		return
	}
	p.stream = follow(ctx, p)
	defer p.stream.stop()
	if !p.run(ctx, CommitLatency, p.commitLatency) {
		return
	}
	p.run(ctx, VersionedReads, p.versionedReads)
	if p.run(ctx, StreamDelay, p.streamDelay) && len(p.stream.arrivals()) > 0 {
		p.run(ctx, OldValues, p.oldValues)
	}
}

// run records a check, and reports whether it came to a verdict, good or bad. After
// any other error the probe's state is unknown, so the checks that write cannot go on.
// A step that only leads up to its check returns no detail, and is recorded only if it fails.
func (p *prober) run(ctx context.Context, name Name, check func(context.Context) (string, error)) bool {
	detail, err := check(ctx)
	if errors.Is(ctx.Err(), context.Canceled) {
		return false
	}
	if detail != "" || err != nil {
		p.report.Record(name, detail, err)
	}
	_, verdict := errors.AsType[*diagnosis.Error](err)
	_, warning := errors.AsType[*costError](err)
	return err == nil || verdict || warning
}

// begin asks Spanner directly for a transaction, since the committer would keep trying after a refusal.
func (p *prober) begin(ctx context.Context) (string, error) {
	for {
		transaction, _, err := p.store.Client().Begin(ctx, []string{p.key})
		if err == nil {
			transaction.Rollback(ctx)
		}
		if !errors.Is(err, table.ErrAborted) || !pause.For(ctx, 50*time.Millisecond) {
			return "", err
		}
	}
}

func (p *prober) create(ctx context.Context) (string, error) {
	if err := p.keepSignOfRestore(ctx); err != nil {
		return "", err
	}
	return "", p.update(ctx)
}

// keepSignOfRestore does what the next server would, if a commit of ours would hide the
// need: a last revision that cannot be read is how it knows that history is broken.
// That is never so while a server runs, so no running cluster is made to list again.
func (p *prober) keepSignOfRestore(ctx context.Context) error {
	heads, err := p.store.Heads(ctx)
	if err != nil || heads.Origin == 0 {
		return err
	}
	if _, err := p.store.HeadsAt(ctx, heads.Lanes.LastChange().Timestamp()); !errors.Is(err, table.ErrHistoryGone) {
		return err
	}
	return maintain.PrepareToWrite(ctx, p.store)
}

func (p *prober) nextWrite() kv.Write {
	return kv.Write{Key: p.key, Expect: p.row.Revision, Value: []byte(rand.Text()), TTL: lifetime}
}

func (p *prober) update(ctx context.Context) error {
	if p.row.Revision == 0 {
		return p.commit(ctx, table.Created, p.nextWrite())
	}
	return p.commit(ctx, table.Updated, p.nextWrite())
}

func (p *prober) delete(ctx context.Context) error {
	return p.commit(ctx, table.Deleted, kv.Write{Key: p.key, Expect: p.row.Revision, Delete: true})
}

func (p *prober) commit(ctx context.Context, kind table.Kind, w kv.Write) error {
	result, err := p.store.Write(ctx, w)
	if err != nil {
		return err
	}
	if !result.Applied {
		return errProbeChanged
	}
	change := table.Change{Key: p.key, Kind: kind, Revision: result.Revision, Value: w.Value, Previous: p.row.Value}
	p.history = append(p.history, write{change, time.Now()})
	p.row = table.Row{Value: w.Value, Revision: result.Revision}
	if w.Delete {
		p.row = table.Row{}
	}
	return nil
}

func (p *prober) lastCommit() revision.Timestamp { return p.row.Revision.Timestamp() }

// cleanUp queues its delete behind any write that an interrupt left in flight.
func (p *prober) cleanUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	_, err := p.store.Write(ctx, kv.Write{Key: p.key, Expect: kv.AnyRevision, Delete: true})
	if err != nil {
		if row, readErr := p.store.Get(ctx, p.key); row == nil && readErr == nil {
			err = nil
		}
	}
	if err != nil {
		err = &diagnosis.Error{
			Cause: fmt.Sprintf("the row %q may remain (%v)", p.key, err),
			Fix:   fmt.Sprintf("leave it: no client sees it, and any apiserver deletes it once it is %.0f minutes old", lifetime.Minutes()),
		}
	}
	p.report.Record(CleanUp, "the check's row is gone", err)
}
