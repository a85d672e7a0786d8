package table

import (
	"errors"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

var (
	// ErrClosed is returned once the backend has been closed.
	ErrClosed = errors.New("the Spanner backend is closed")
	// ErrKeyTooLong refuses a write at once.
	ErrKeyTooLong = fmt.Errorf("the storage key is longer than the limit of %d bytes", MaxKeyBytes)
	// ErrValueTooLarge refuses a write at once.
	ErrValueTooLarge = fmt.Errorf("the stored object is larger than the limit of %d bytes", MaxValueBytes)
	// ErrOverloaded refuses a write at once. It may be sent again.
	ErrOverloaded = errors.New("too many writes are waiting for Spanner")
	// ErrUnknownOutcome means that a write was applied once or not at all.
	ErrUnknownOutcome = errors.New("the write may or may not have been applied")
)

// The values of Write.Expect that are not a row's revision.
const (
	Absent      revision.Revision = 0
	AnyRevision revision.Revision = -1
)

// MaxTTL keeps a deadline far from overflow.
const MaxTTL = 100 * 365 * 24 * time.Hour

// Write replaces or deletes one key if it has the expected revision. The store
// keeps Value, so the caller must not modify it afterwards.
type Write struct {
	Key    string
	Expect revision.Revision
	Delete bool
	Value  []byte
	// TTL is rounded up to whole seconds. Zero clears an earlier one.
	TTL time.Duration
	// Replaces is the size of the old value, if it is known. It only sizes batches.
	Replaces int
	// Flow names whose write it is: a tenant, or a chore such as expiry. Flows take turns.
	// It is empty for a server that has no tenants, whose writes never count as a flood.
	Flow string
	// When, unless it is nil, is a further condition on the row, which is nil if there is none. The whole transaction waits for it.
	When func(current *Row) bool
	// KeepPrevious asks for Result.Previous.
	KeepPrevious bool
	// Applied, unless it is nil, is called once the write is, even if nobody waits for it any more. It must not block.
	Applied func()
	// Guard is zero for a write that depends on no other row.
	Guard Guard
}

// Guard makes a write depend on other rows. The transaction's opening read fetches
// them, so Spanner aborts the commit if one has changed since, however late it comes.
type Guard struct {
	Keys []string
	// Check gets those of the rows that exist, and the write's own or nil. Its error refuses the write. It must not block.
	Check func(rows []Row, current *Row) error
}

// Seconds returns a TTL of n seconds, without overflow.
func Seconds(n uint64) time.Duration {
	return time.Duration(min(n, uint64(MaxTTL/time.Second))) * time.Second
}

// Result is a write's outcome.
type Result struct {
	// Applied is false for a conflict, and for a delete of a missing key.
	Applied bool
	// Revision is that of an applied write.
	Revision revision.Revision
	// Current is the row that a conflict met, or nil if there was none.
	Current *Row
	// Previous is the row that an applied write replaced, if there was one and the write asked for it.
	Previous *Row
}
