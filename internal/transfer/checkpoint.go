package transfer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostHeartbeats keeps the record small.
const mostHeartbeats = 32

var errCopyAgain = errors.New("the source's changes cannot be followed, so it is compared in full")

// checkpoint is how far the database mirrors a source. It is kept in the record.
type checkpoint struct {
	// Cluster is etcd's ID. kine has none.
	Cluster uint64 `json:"cluster,string"`
	// Revision is zero until a copy has been verified. Then every change up to it has been applied.
	Revision int64 `json:"revision,string"`
	// Verified is what the copy read back as it was written, which ended at the source's revision VerifiedAt.
	Verified   Contents `json:"verified"`
	VerifiedAt int64    `json:"verifiedAt,string"`
	Kept       Kept     `json:"kept,omitzero"`
	// Witness is the key that changed last, and Witnessed is the fingerprint of its value at
	// Revision, or zero. A source with another history disagrees.
	Witness   []byte      `json:"witness"`
	Witnessed fingerprint `json:"witnessed,string"`
	// Heartbeats are the directories in which apiservers have been seen.
	Heartbeats []string `json:"heartbeats,omitempty"`
}

// checkpointOf takes notes that cannot be read for those of a copy that was never verified.
func checkpointOf(work engine.Record) *checkpoint {
	followed := &checkpoint{}
	if err := json.Unmarshal(work.Follow, followed); err != nil {
		return &checkpoint{}
	}
	return followed
}

// FollowedTo returns the source's revision up to which an import has a verified copy, or zero.
func FollowedTo(work engine.Record) int64 { return checkpointOf(work).Revision }

// note takes in a change, under the source's key. entry is nil for a delete.
func (c *checkpoint) note(key string, entry *table.Row) {
	if entry == nil {
		if key == string(c.Witness) {
			c.Witnessed = 0
		}
		return
	}
	c.Witness, c.Witnessed = []byte(key), fingerprintOf(key, entry.Value)
	c.noteHeartbeat(key, entry)
}

func (c *checkpoint) noteHeartbeat(key string, entry *table.Row) {
	directory := key[:strings.LastIndex(key, "/")+1]
	heartbeat := entry.TTL > 0 && kubekeys.AnnouncesApiserver(key)
	if heartbeat && len(c.Heartbeats) < mostHeartbeats && !slices.Contains(c.Heartbeats, directory) {
		c.Heartbeats = append(c.Heartbeats, directory)
	}
}

// checkHistory returns nil if the changes after the checkpoint can be had from now.
// proven is whether the witness has shown that the source is the one that was followed.
func (c *checkpoint) checkHistory(ctx context.Context, now *etcdsource.Reader) (proven bool, err error) {
	if now.Revision() < c.Revision {
		return false, fmt.Errorf("%w: its revision has gone back from %d to %d", errCopyAgain, c.Revision, now.Revision())
	}
	if c.Revision == 0 || len(c.Witness) == 0 {
		return false, nil
	}
	value, found, err := now.ValueAt(ctx, string(c.Witness), c.Revision)
	if err != nil {
		return false, err
	}
	var then fingerprint
	if found {
		then = fingerprintOf(string(c.Witness), value)
	}
	if then != c.Witnessed {
		return false, fmt.Errorf("%w: %q was different at revision %d", errCopyAgain, c.Witness, c.Revision)
	}
	return found, nil
}
