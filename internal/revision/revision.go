// Package revision turns commit timestamps into resource versions and back.
//
// A revision is microseconds × 1000 + lane × 50 + slot. Two commits on one lane
// write the same row, so Spanner gives them different timestamps. Two commits on
// different lanes may tie, and then differ in the lane digits.
package revision

import (
	"fmt"
	"math"
	"time"
)

const (
	// Lanes is the number of lane rows. It is part of the stored format.
	Lanes = 20
	// Slots is the most changes that one commit contains. It is part of the stored format.
	Slots = 50

	perMicrosecond = Lanes * Slots
)

// Timestamp is a time on Spanner's clock, in microseconds since the Unix epoch.
// It has its own type so that nobody compares it with this machine's clock.
type Timestamp int64

// FromTime converts a time that Spanner reported.
func FromTime(t time.Time) Timestamp { return Timestamp(t.UnixMicro()) }

// Time returns t in UTC.
func (t Timestamp) Time() time.Time { return time.UnixMicro(int64(t)).UTC() }

// Add returns t + d.
func (t Timestamp) Add(d time.Duration) Timestamp { return t + Timestamp(d.Microseconds()) }

// Sub returns t − earlier.
func (t Timestamp) Sub(earlier Timestamp) time.Duration {
	return time.Duration(t-earlier) * time.Microsecond
}

// Last returns the highest revision that a commit at t can have.
func (t Timestamp) Last() Revision { return New(t, Lanes-1, Slots-1) }

// Revision identifies one change. Zero means that there is none.
type Revision int64

// New returns the revision of a slot of the commit made on lane at t.
func New(t Timestamp, lane, slot int) Revision {
	return Revision(int64(t)*perMicrosecond + int64(Position(lane, slot)))
}

// Position returns the last three digits of a revision. Rows store it beside
// their commit timestamp, which is unknown until the commit is over.
func Position(lane, slot int) int { return lane*Slots + slot }

// OfRow returns the revision of a stored row. It is positive whatever someone
// has written into the row with SQL, so that the row can still be replaced.
func OfRow(t Timestamp, position int64) Revision {
	const latest = math.MaxInt64/perMicrosecond - 1
	return Revision(min(max(int64(t), 1), latest)*perMicrosecond + min(max(position, 0), perMicrosecond-1))
}

// Timestamp returns the commit timestamp within r.
func (r Revision) Timestamp() Timestamp { return Timestamp(r / perMicrosecond) }

// Lane returns the lane within r.
func (r Revision) Lane() int { return int(r%perMicrosecond) / Slots }

// Slot returns the slot within r.
func (r Revision) Slot() int { return int(r % Slots) }

// Commit returns the first revision of the commit that r is in.
func (r Revision) Commit() Revision { return r - Revision(r.Slot()) }

// CheckNotAfter returns a *FutureError if r is above the current revision.
func (r Revision) CheckNotAfter(current Revision) error {
	if r > current {
		return &FutureError{Requested: r, Current: current}
	}
	return nil
}

// FutureError refuses a revision that the database has not reached.
type FutureError struct{ Requested, Current Revision }

func (e *FutureError) Error() string {
	return fmt.Sprintf("revision %d is above the current revision %d", e.Requested, e.Current)
}
