package history

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Change is one key's change.
type Change struct {
	table.Change
	// External marks an external write. It has only a key and a revision.
	External bool
	// Restore is the same for all the changes that one restore made, and zero for any other. Only Changes sets it.
	Restore revision.Revision
}

// Changes is Gather in order, with each change once. The stream has no order
// across partitions, so they wait in a temporary file until all have been read.
func (p *Past) Changes(ctx context.Context, after revision.Revision, wanted func(key string) bool, visit func(Change) error) error {
	sorted, err := spool.New()
	if err != nil {
		return err
	}
	defer sorted.Close()
	restored := restores{}
	err = p.gather(ctx, after, wanted, restored, func(change Change) error {
		entry := change.Encode()
		return sorted.Put(string(entry[:kindAt])+change.Key, entry)
	})
	if err != nil {
		return err
	}
	for key, entry := range sorted.All() {
		change := DecodeChange(key[kindAt:], entry)
		change.Restore = restored[change.Revision.Commit()]
		if err := visit(change); err != nil {
			return err
		}
	}
	return nil
}

// An encoded change is its revision, which sorts, its kind, its old expiry, the length of its old value, and both values.
const (
	kindAt   = 8
	expiryAt = kindAt + 1
	lengthAt = expiryAt + 8
	valuesAt = lengthAt + 4
)

// Encode returns the change without its key, for a temporary file.
func (c Change) Encode() []byte {
	var header [valuesAt]byte
	binary.BigEndian.PutUint64(header[:], uint64(c.Revision))
	header[kindAt] = byte(c.Kind)
	binary.BigEndian.PutUint64(header[expiryAt:], uint64(c.PreviousExpiry))
	binary.BigEndian.PutUint32(header[lengthAt:], uint32(len(c.Previous)))
	return slices.Concat(header[:], c.Previous, c.Value)
}

// DecodeChange is the inverse of Encode.
func DecodeChange(key string, entry []byte) Change {
	change := table.Change{Key: key, Kind: table.Kind(entry[kindAt]), Revision: revision.Revision(binary.BigEndian.Uint64(entry))}
	change.PreviousExpiry = revision.Timestamp(binary.BigEndian.Uint64(entry[expiryAt:]))
	middle := valuesAt + binary.BigEndian.Uint32(entry[lengthAt:])
	if change.Kind == table.Updated || change.Kind == table.Deleted {
		change.Previous = entry[valuesAt:middle:middle]
	}
	if change.Kind == table.Updated || change.Kind == table.Created {
		change.Value = entry[middle:]
	}
	return Change{Change: change, External: change.Kind == 0}
}
