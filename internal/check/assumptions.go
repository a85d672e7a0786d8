package check

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// idleTime is long enough to tell a read at the present from one at the row's last commit.
	idleTime = time.Second
	// lockPatience is half the time after which Spanner frees a silent transaction's locks.
	lockPatience = 5 * time.Second
)

func broken(format string, args ...any) error {
	return &diagnosis.Error{
		Cause: fmt.Sprintf(format, args...),
		Fix:   "do not run a cluster here: connect without any proxy that changes requests, and if this recurs, report it with this output",
	}
}

// strongReads reads between two commits, so that this machine's clock only has to measure an interval.
func (p *prober) strongReads(ctx context.Context) (string, error) {
	before := p.last.Revision.Timestamp()
	if !pause.For(ctx, idleTime) {
		return "", ctx.Err()
	}
	started := time.Now()
	at, err := p.row.Read(ctx)
	if err == nil {
		err = p.update(ctx)
	}
	if err != nil {
		return "", err
	}
	after := p.last.Revision.Timestamp()
	switch behind := after.Sub(at) - time.Since(started); {
	case at < before || at >= after:
		return "", broken("a strong read's timestamp does not lie between the commits before and after it")
	case behind > idleTime/2:
		return "", broken("a strong read's timestamp is %s behind the present", behind.Round(time.Millisecond))
	}
	return "a strong read's timestamp is about now", nil
}

// conflicts lets one write overtake another that has read the row, and has yet to commit.
// The loser is a whole commit on a lane too, so that it does no harm if Spanner accepts it.
func (p *prober) conflicts(ctx context.Context) (string, error) {
	reached, resume := make(chan struct{}), make(chan struct{})
	release := sync.OnceFunc(func() { close(resume) })
	var (
		loser    table.Result
		loserErr error
	)
	expected, value, done := p.last.Revision, newValue(), make(chan struct{})
	go func() {
		defer close(done)
		loser, loserErr = p.second.Write(ctx, expected, value, sync.OnceFunc(func() {
			close(reached)
			<-resume
		}))
	}()
	defer release()
	select {
	case <-reached:
	case <-done:
		return "", errors.Join(loserErr, ctx.Err())
	}

	impatience := time.AfterFunc(lockPatience, release)
	err := p.update(ctx)
	blocked := !impatience.Stop()
	release()
	<-done
	if loser.Applied && loser.Revision > p.last.Revision {
		p.noteWrite(loser.Revision, value)
	}
	switch {
	case blocked && (err == nil || errors.Is(err, errRowChanged)):
		return "", broken("a transaction's read held up another's commit for %s, so read locks are not optimistic", lockPatience)
	case err != nil || loserErr != nil:
		return "", errors.Join(err, loserErr)
	case loser.Applied:
		return "", broken("a transaction committed although the row that it had read had changed")
	}
	return "a stale read aborts its transaction, and holds up no other", nil
}

// versionedReads rebuilds the last update and the delete, as a server does when the stream is late.
func (p *prober) versionedReads(ctx context.Context) (string, error) {
	for _, written := range p.writes[len(p.writes)-2:] {
		rebuilt, err := p.row.ReadDirectly(ctx, written.Revision)
		if err != nil && !errors.Is(err, table.ErrBadLane) {
			return "", err
		}
		if !sameChange(rebuilt, written.Change) {
			return "", broken("reads at a commit's timestamp and a microsecond earlier do not show what it changed")
		}
	}
	return "two versioned reads rebuild a commit", nil
}

func sameChange(a, b table.Change) bool {
	return a.Kind == b.Kind && a.Revision == b.Revision && bytes.Equal(a.Value, b.Value) && bytes.Equal(a.Previous, b.Previous)
}
