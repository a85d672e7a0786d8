package feed

import (
	"cmp"
	"errors"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// state says how the changes just above the published revision will be had.
type state string

const (
	// live takes them from the sequencer.
	live state = "live"
	// catchingUp reads them in windows, up to where the sequencer starts.
	catchingUp state = "catching up"
	// lost cannot have them, and waits for a read of the heads to go on from.
	lost state = "lost"
)

var (
	errTooMuchPending = errors.New("too many changes were waiting for earlier ones")
	errRecreated      = errors.New("the database has been replaced by another")
	errExternalWrite  = errors.New("the table was written without spannerstore")
)

// machine decides what the feed does. It does no I/O and reads no clock: its loop
// sets now, calls one event's method, and then carries out what decide returns.
//
//	live ── too much is pending ──▶ catching up ── the last window ──▶ live
//	either ── versions expired, or a lane is damaged ──▶ lost ── heads ──▶ live
type machine struct {
	options Options
	// now is on Spanner's clock. It only paces reads, and never decides what is published.
	now     revision.Timestamp
	actions []action

	state state
	// published is the revision that the sink has reached.
	// Invariant: it never falls, and each change up to it was published, skipped or ended watches.
	published revision.Revision
	// heads is the newest read.
	heads *kv.Heads
	// sequencer starts from the read of the heads in origin.
	// Invariant: while live, published is at least the last change that it has released.
	sequencer *sequencer
	origin    *kv.Heads
	// restartAfter, unless it is zero, stops the sequencer until a read of the heads
	// at or after it, from which a new one starts. It is zero while live.
	restartAfter revision.Timestamp
	// trustedSince is a time up to which no watcher can have missed an external write.
	trustedSince revision.Timestamp
	// behindSince is when the feed stopped being live, and cause is why.
	behindSince revision.Timestamp
	cause       error

	schedule
}

func newMachine(options Options, heads *kv.Heads) *machine {
	m := &machine{
		options: options, now: heads.ReadAt, state: live, published: heads.Revision,
		heads: heads, sequencer: newSequencer(heads.Lanes), origin: heads, trustedSince: heads.ReadAt,
	}
	m.headsDue = m.now.Add(m.headsInterval())
	return m
}

// committing says that this process has a commit in flight.
func (m *machine) committing(lane int, sequence int64) { m.inFlight[lane] = sequence }

// committed has a nil commit if it failed, or its outcome is unknown.
func (m *machine) committed(lane int, commit *table.Commit) {
	if m.inFlight[lane] = 0; commit == nil {
		m.headsDue = m.now
	} else {
		m.add(commit)
	}
}

// streamed takes a transaction from the change stream, and reports whether it was a new commit.
func (m *machine) streamed(transaction changestream.Transaction) bool {
	if transaction.External != nil {
		m.externalWrite(transaction)
		return false
	}
	added := transaction.Commit != nil && m.add(transaction.Commit)
	// A late copy of a commit that we hold harmed nobody.
	if late := m.now.Sub(transaction.At) > streamGrace; added || !late {
		m.streamIsLate = late
	}
	return added
}

func (m *machine) externalWrite(write changestream.Transaction) {
	m.do(reportExternal{write.At, write.External})
	// Where such writes are mended, a reset follows as an ordinary commit.
	if write.At > m.trustedSince && (m.options.OnExternalWrite == nil || write.TouchesLanes()) {
		m.becomeLost(errExternalWrite, write.At)
	}
}

// fetched takes a commit from direct reads, and reports whether it was new.
func (m *machine) fetched(commit *table.Commit) bool { return m.add(commit) }

// fetchEnded comes once for each fetch.
func (m *machine) fetchEnded(gap table.Run, err error) {
	if m.fetches--; err != nil && m.state == live && gap.At > m.origin.ReadAt {
		m.requested[gap.Lane] = 0
		m.readFailed(err)
	}
}

// windowRead comes once for each readWindow.
func (m *machine) windowRead(read *window, err error) {
	switch m.readingWindow = false; {
	case m.state != catchingUp:
	case err != nil:
		m.readFailed(err)
	case read.from <= m.published:
		// The end of a microsecond may lie above the current revision.
		m.publish(read.after(m.published), min(read.through, m.origin.Lanes.LastChange()))
	}
}

func (m *machine) readFailed(err error) {
	if errors.Is(err, table.ErrHistoryGone) || errors.Is(err, table.ErrBadLane) {
		m.becomeLost(err, m.heads.ReadAt)
	} else {
		m.lastError, m.retryAt = err, m.now.Add(retryPause)
	}
}

// awaited says that a consistent read waits for a revision that a read of the heads gave.
func (m *machine) awaited(rev revision.Revision) { m.wanted = max(m.wanted, rev) }

func (m *machine) headsRead(heads *kv.Heads) {
	if m.heads.Origin != 0 && heads.Origin != m.heads.Origin {
		m.becomeLost(errRecreated, heads.ReadAt)
	}
	m.heads = heads
	if m.restartAfter == 0 {
		if err := m.sequencer.addHeads(heads.ReadAt, heads.Lanes); err != nil {
			m.becomeLost(err, heads.ReadAt)
		}
	}
	if m.restartAfter != 0 && heads.ReadAt >= m.restartAfter {
		m.restart(heads)
	}
	if m.headsDue = heads.ReadAt.Add(m.headsInterval()); m.restartAfter != 0 {
		m.headsDue = m.now
	}
}

func (m *machine) add(commit *table.Commit) bool {
	// Its time tells an old commit even after sequence numbers have been tampered with.
	if commit.At <= m.origin.ReadAt || !m.sequencer.addCommit(commit) {
		return false
	}
	if !m.sequencer.covers(commit) {
		m.headsDue = m.now
	}
	m.lastCommitAt = max(m.lastCommitAt, commit.At)
	return true
}

// decide returns the actions that are due, and when to call it again if nothing happens.
func (m *machine) decide() (actions []action, wakeAt revision.Timestamp) {
	if m.state == catchingUp && m.restartAfter == 0 && m.published >= m.origin.Lanes.LastChange() {
		m.become(live, nil)
	}
	if m.state == live {
		m.release()
	}
	if m.sequencer.bytes > m.options.PendingBytes {
		m.dropPending()
	}
	wakeAt = m.scheduleReads()
	actions, m.actions = m.actions, nil
	return actions, wakeAt
}

func (m *machine) release() {
	commits := m.sequencer.release()
	if len(commits) == 0 {
		return
	}
	changes := commits[0].Changes
	if len(commits) > 1 {
		changes = changesOf(commits)
	}
	m.publish(changes, m.sequencer.released.LastChange())
}

// publish passes on the changes to objects, and acts on those to system rows.
func (m *machine) publish(changes []table.Change, through revision.Revision) {
	objects := make([]table.Change, 0, len(changes))
	for _, change := range changes {
		switch {
		case change.Key == table.ResetKey:
			m.do(publish{objects, m.advance(change.Revision - 1)})
			m.do(endWatches{m.advance(change.Revision), string(change.Value)})
			objects = objects[len(objects):]
		case !table.System.Contains(change.Key):
			objects = append(objects, change)
		}
	}
	m.do(publish{objects, m.advance(through)})
	m.lastError = nil
}

func (m *machine) advance(to revision.Revision) revision.Revision {
	m.published = max(m.published, to)
	return m.published
}

// dropPending keeps memory bounded. What it drops will come in windows.
func (m *machine) dropPending() {
	if m.state == live {
		m.become(catchingUp, errTooMuchPending)
	}
	m.sequencer = newSequencer(m.sequencer.released)
	m.restartAfter, m.headsDue = max(m.restartAfter, m.lastCommitAt), m.now
}

// becomeLost goes on from the first read of the heads at or after a time.
func (m *machine) becomeLost(cause error, after revision.Timestamp) {
	// Expired versions are the milder cause, as later revisions can still be replayed.
	if m.state != lost || errors.Is(m.cause, table.ErrVersionsExpired) {
		m.become(lost, cause)
	}
	m.restartAfter, m.headsDue = max(m.restartAfter, after), m.now
}

func (m *machine) become(next state, cause error) {
	if m.state == live {
		m.behindSince = cmp.Or(m.waitingSince(), m.now)
	}
	m.state, m.cause, m.requested = next, cause, [revision.Lanes]int64{}
	m.do(cancelReads{})
	m.do(announce{next, cause})
}

// restart starts a new sequencer from heads. A feed that was lost gives up on all before them.
func (m *machine) restart(heads *kv.Heads) {
	m.sequencer, m.origin, m.restartAfter = m.sequencer.restartedAt(heads), heads, 0
	if m.state != lost {
		return
	}
	if errors.Is(m.cause, table.ErrVersionsExpired) {
		if heads.Reset > m.published {
			m.do(endWatches{m.advance(heads.Reset), heads.ResetReason})
		}
		m.do(skipChanges{m.advance(heads.Revision)})
	} else {
		// The write may have moved no revision forward, yet those who are up to date missed it.
		m.do(endWatches{m.advance(max(heads.Revision, m.published+1)), m.cause.Error()})
		m.do(reportExternal{at: heads.ReadAt})
		m.trustedSince = heads.ReadAt
	}
	m.become(live, nil)
}

// waitingSince returns since when watchers lack a commit that is known to exist, or zero.
func (m *machine) waitingSince() revision.Timestamp {
	if m.state == live {
		return m.sequencer.waitingSince()
	}
	return m.behindSince
}

func (m *machine) do(next action) { m.actions = append(m.actions, next) }

func changesOf(commits []*table.Commit) (changes []table.Change) {
	for _, commit := range commits {
		changes = append(changes, commit.Changes...)
	}
	return changes
}
