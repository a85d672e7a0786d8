package feed

import (
	"cmp"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const ms = time.Millisecond

// script drives a machine by hand. Its commits change one key each, on lane 0.
type script struct {
	*testing.T
	*machine
	lanes  table.Lanes
	wakeAt revision.Timestamp
}

func newScript(t *testing.T, options Options) *script {
	options.PendingBytes = cmp.Or(options.PendingBytes, 1<<20)
	return &script{T: t, machine: newMachine(options, &kv.Heads{ReadAt: 1e6, Revision: 1})}
}

func (s *script) pass(d time.Duration) { s.now = s.now.Add(d) }

// commit happens in Spanner. The machine has yet to hear of it.
func (s *script) commit(key string) *table.Commit {
	s.pass(ms)
	rev := revision.New(s.now, 0, 0)
	s.lanes[0] = table.Head{Sequence: s.lanes[0].Sequence + 1, Revision: rev}
	return &table.Commit{Sequence: s.lanes[0].Sequence, At: s.now, Changes: []table.Change{{Key: key, Kind: table.Created, Revision: rev}}}
}

func (s *script) answerHeads() {
	s.headsRead(&kv.Heads{ReadAt: s.now, Lanes: s.lanes, Revision: s.lanes.LastChange()})
}

func (s *script) stream(commit *table.Commit) bool {
	return s.streamed(changestream.Transaction{At: commit.At, Commit: commit})
}

func (s *script) expect(want ...action) {
	s.Helper()
	var got []action
	got, s.wakeAt = s.decide()
	require.Equal(s, want, got)
}

func revisionOf(commit *table.Commit) revision.Revision { return commit.Changes[0].Revision }

func published(commits ...*table.Commit) publish {
	return publish{changesOf(commits), revisionOf(commits[len(commits)-1])}
}

func runOf(first, last *table.Commit) table.Run {
	return table.Run{First: first.Sequence, Last: last.Sequence, At: last.At}
}

func TestCommitIsPublishedOnceTheHeadsProveIt(t *testing.T) {
	s := newScript(t, Options{})
	a := s.commit("/a")
	require.True(t, s.stream(a))
	s.expect(readHeads{})
	s.answerHeads()
	s.expect(published(a))
	require.False(t, s.stream(a), "a repeat")
	s.expect()
	require.Equal(t, s.now.Add(followHeadsInterval), s.wakeAt)
}

func TestLaterCommitWaitsForAGapWhichIsFetchedAfterTheGrace(t *testing.T) {
	s := newScript(t, Options{})
	a, b := s.commit("/a"), s.commit("/b")
	s.answerHeads()
	s.stream(b)
	s.expect()
	require.Equal(t, (b.At - 1).Add(streamGrace), s.wakeAt)
	require.NotZero(t, s.waitingSince())

	s.now = s.wakeAt
	s.expect(fetch{table.Run{First: 1, Last: 1, At: b.At - 1}, true})
	s.expect()
	s.fetched(a)
	s.expect(published(a, b))
	require.Zero(t, s.waitingSince())
}

func TestLateStreamGetsNoGraceUntilItIsOnTimeAgain(t *testing.T) {
	s := newScript(t, Options{})
	s.pass(busyFor)
	a := s.commit("/a")
	s.pass(2 * streamGrace)
	s.stream(a)
	s.answerHeads()
	s.expect(published(a))
	require.Equal(t, s.now.Add(quietHeadsInterval), s.wakeAt)

	b := s.commit("/b")
	s.answerHeads()
	s.expect(fetch{runOf(b, b), true})
	s.fetched(b)
	s.answerHeads()
	s.expect(published(b))
	require.Equal(t, s.now.Add(busyHeadsInterval), s.wakeAt)

	s.streamed(changestream.Transaction{At: b.At})
	s.commit("/c")
	s.answerHeads()
	s.expect()
}

func TestConsistentReadFetchesAtOnceAndOnlyWhatItNeeds(t *testing.T) {
	s := newScript(t, Options{})
	a := s.commit("/a")
	s.answerHeads()
	s.commit("/b")
	s.answerHeads()
	s.expect()
	s.awaited(revisionOf(a))
	s.expect(fetch{runOf(a, a), false})
}

func TestOwnCommitIsFetchedOnlyIfItsReplyIsLate(t *testing.T) {
	s := newScript(t, Options{NoStandingQuery: true})
	s.committing(0, 1)
	own := s.commit("/a")
	s.answerHeads()
	s.expect()
	s.pass(streamGrace)
	s.expect(readHeads{}, fetch{runOf(own, own), false})
}

func TestFailedFetchIsTriedAgainAfterAPause(t *testing.T) {
	s := newScript(t, Options{NoStandingQuery: true})
	a := s.commit("/a")
	s.answerHeads()
	s.expect(fetch{gap: runOf(a, a)})
	failure := errors.New("unavailable")
	s.fetchEnded(runOf(a, a), failure)
	s.expect()
	require.Equal(t, failure, s.lastError)
	s.pass(retryPause)
	s.expect(readHeads{}, fetch{gap: runOf(a, a)})
}

func TestFetchesAreLimitedAndTheOldestGoFirst(t *testing.T) {
	s := newScript(t, Options{NoStandingQuery: true})
	var want []action
	for range maxFetches + 1 {
		commit := s.commit("/a")
		s.answerHeads()
		want = append(want, fetch{gap: runOf(commit, commit)})
	}
	s.expect(want[:maxFetches]...)
	s.fetchEnded(want[0].(fetch).gap, nil)
	s.expect(want[maxFetches])
}

func TestResetEndsWatchesBetweenItsNeighbours(t *testing.T) {
	s := newScript(t, Options{})
	a, reset, b := s.commit("/a"), s.commit(table.ResetKey), s.commit("/b")
	reset.Changes[0].Value = []byte("why")
	s.answerHeads()
	for _, commit := range []*table.Commit{b, reset, a} {
		s.stream(commit)
	}
	s.expect(publish{a.Changes, revisionOf(reset) - 1}, endWatches{revisionOf(reset), "why"}, published(b))
}

func TestTooMuchPendingIsCaughtUpInWindows(t *testing.T) {
	s := newScript(t, Options{PendingBytes: 200})
	a, b, c := s.commit("/a"), s.commit("/b"), s.commit("/c")
	s.stream(b)
	s.stream(c)
	s.expect(cancelReads{}, announce{catchingUp, errTooMuchPending}, readHeads{})
	require.Zero(t, s.sequencer.bytes)
	s.answerHeads()
	s.expect(readWindow{1, revisionOf(c)})

	// What arrives meanwhile waits for the windows.
	d := s.commit("/d")
	s.stream(d)
	s.answerHeads()
	s.expect()
	s.windowRead(&window{through: a.At.Last(), changes: a.Changes}, nil)
	s.expect(publish{a.Changes, a.At.Last()}, readWindow{a.At.Last(), revisionOf(c)})
	require.NotZero(t, s.waitingSince())
	s.windowRead(&window{from: a.At.Last(), through: c.At.Last(), changes: changesOf([]*table.Commit{b, c})}, nil)
	s.expect(published(b, c), cancelReads{}, announce{live, nil}, published(d))
}

func TestExpiredVersionsAreSkipped(t *testing.T) {
	s := newScript(t, Options{NoStandingQuery: true})
	a := s.commit("/a")
	s.answerHeads()
	s.expect(fetch{gap: runOf(a, a)})
	s.fetchEnded(runOf(a, a), table.ErrVersionsExpired)
	s.expect(cancelReads{}, announce{lost, table.ErrVersionsExpired}, readHeads{})
	s.answerHeads()
	s.expect(skipChanges{revisionOf(a)}, cancelReads{}, announce{live, nil})
	require.False(t, s.stream(a), "it came too late")
}

func TestExternalWriteEndsWatchesUnlessAResetWill(t *testing.T) {
	mended := Options{OnExternalWrite: func(revision.Timestamp, []string) {}}
	for name, c := range map[string]struct {
		options Options
		key     string
		ends    bool
	}{
		"to an object":                   {mended, "/a", false},
		"to a lane":                      {mended, table.LaneKey(0), true},
		"to an object, and nobody mends": {Options{}, "/a", true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, c.options)
			s.pass(ms)
			write := changestream.Transaction{At: s.now, External: []string{c.key}}
			report := reportExternal{write.At, write.External}
			if s.streamed(write); c.ends {
				s.expect(report, cancelReads{}, announce{lost, errExternalWrite}, readHeads{})
				s.answerHeads()
				s.expect(endWatches{2, errExternalWrite.Error()}, reportExternal{at: s.now}, cancelReads{}, announce{live, nil})
				s.streamed(write)
			}
			s.expect(report)
		})
	}
}
