package feed

import (
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// streamGrace is how long after its timestamp a commit is left to a healthy
	// stream, which brings it at the cost of no read.
	streamGrace = 80 * time.Millisecond

	// While the stream keeps up, the heads are read on a timer only to notice that it has stopped.
	followHeadsInterval = 500 * time.Millisecond
	// Otherwise there is no other way to hear of other servers' commits.
	busyHeadsInterval  = 10 * time.Millisecond
	quietHeadsInterval = 50 * time.Millisecond
	busyFor            = 2 * time.Second

	retryPause = 200 * time.Millisecond
	// maxFetches leaves most of the client's 400 concurrent calls to other work.
	maxFetches = 2 * revision.Lanes
)

// schedule is the part of the machine that says when to read what. A mistake here
// costs time or reads, and never a change.
type schedule struct {
	headsDue revision.Timestamp
	// streamIsLate holds from a commit that the stream did not bring in time, to one that it did.
	streamIsLate bool
	// wanted is the highest revision that a consistent read has waited for.
	wanted revision.Revision
	// inFlight is the sequence number that this process is committing on each lane.
	inFlight [revision.Lanes]int64
	// requested is the sequence number up to which each lane's gaps are being fetched.
	requested     [revision.Lanes]int64
	fetches       int
	readingWindow bool

	lastCommitAt, lastFetchAt revision.Timestamp
	// lastError has kept the feed from publishing, and retryAt is when to read again.
	lastError error
	retryAt   revision.Timestamp
}

// scheduleReads asks for the reads that are due, and returns when the next one is.
func (m *machine) scheduleReads() (wakeAt revision.Timestamp) {
	if m.now >= m.headsDue {
		m.do(readHeads{})
		// An answer sets the time anew.
		m.headsDue = m.now.Add(retryPause)
	}
	wakeAt = m.headsDue
	switch {
	case m.now < m.retryAt:
		wakeAt = min(wakeAt, m.retryAt)
	case m.state == live:
		wakeAt = m.fetchGaps(wakeAt)
	case m.state == catchingUp && !m.readingWindow && m.published < m.origin.Lanes.LastChange():
		m.readingWindow = true
		m.do(readWindow{m.published, m.origin.Lanes.LastChange()})
	}
	return wakeAt
}

// fetchGaps starts with the oldest gaps, as nothing is released before them.
func (m *machine) fetchGaps(wakeAt revision.Timestamp) revision.Timestamp {
	for m.fetches < maxFetches {
		var oldest table.Run
		for lane := range revision.Lanes {
			gap, found := m.sequencer.nextGap(lane, m.requested[lane])
			if !found {
				continue
			}
			if due := m.fetchDue(&gap); due > m.now {
				wakeAt = min(wakeAt, due)
			} else if oldest.At == 0 || gap.At < oldest.At {
				oldest = gap
			}
		}
		if oldest.At == 0 {
			break
		}
		overdue := m.now.Sub(oldest.At) >= streamGrace
		if !m.options.NoStandingQuery && overdue && !m.streamIsLate {
			m.streamIsLate = true
			m.headsDue = min(m.headsDue, m.now.Add(busyHeadsInterval))
		}
		m.requested[oldest.Lane], m.lastFetchAt = oldest.Last, m.now
		m.fetches++
		m.do(fetch{gap: oldest, repair: m.streamIsLate})
	}
	return min(wakeAt, m.headsDue)
}

// fetchDue returns when direct reads should join the race for a gap.
func (m *machine) fetchDue(gap *table.Run) revision.Timestamp {
	if m.options.HeadStart > 0 {
		return gap.At.Add(m.options.HeadStart)
	}
	// The reply to our own commit is on its way, unless that call hangs.
	own := gap.Last == gap.First && m.inFlight[gap.Lane] == gap.First
	if !own && (m.withoutStream() || gap.At <= m.wanted.Timestamp()) {
		return m.now
	}
	return gap.At.Add(streamGrace)
}

func (m *machine) withoutStream() bool { return m.options.NoStandingQuery || m.streamIsLate }

func (m *machine) headsInterval() time.Duration {
	switch {
	case !m.withoutStream():
		return followHeadsInterval
	case m.now.Sub(m.lastFetchAt) < busyFor:
		return busyHeadsInterval
	default:
		return quietHeadsInterval
	}
}
