package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// mostHeartbeats keeps the marker small, as every server reads it.
const mostHeartbeats = 32

// heartbeatDirectories hold a key with a TTL for each running apiserver, which removes it as it stops.
var heartbeatDirectories = []string{"/masterleases/", "/peerserverleases/"}

var errCopyAgain = errors.New("the source's changes cannot be followed, so it is compared in full")

// checkpoint is how far the database mirrors a source. It is kept in the marker.
type checkpoint struct {
	// Cluster is etcd's ID. kine has none.
	Cluster uint64 `json:"cluster,string"`
	// Revision is zero until a copy has been verified. Then every change up to it has been applied.
	Revision int64 `json:"revision,string"`
	// Verified was the copy at the source's revision VerifiedAt.
	Verified   Contents `json:"verified"`
	VerifiedAt int64    `json:"verifiedAt,string"`
	Kept       Kept     `json:"kept,omitzero"`
	// Witness is the key that changed last, and Witnessed what it held at
	// Revision, or zero. A source with another history disagrees.
	Witness   []byte      `json:"witness"`
	Witnessed fingerprint `json:"witnessed,string"`
	// Heartbeats are the directories in which apiservers have been seen.
	Heartbeats []string `json:"heartbeats,omitempty"`
}

// note takes in a change, under the source's key. entry is nil for a delete.
func (c *checkpoint) note(key string, entry *Entry) {
	if entry == nil {
		if key == string(c.Witness) {
			c.Witnessed = 0
		}
		return
	}
	c.Witness, c.Witnessed = []byte(key), fingerprintOf(key, entry.Value)
	directory := key[:strings.LastIndex(key, "/")+1]
	heartbeat := entry.TTL > 0 && slices.ContainsFunc(heartbeatDirectories, func(name string) bool {
		// The Events of a namespace with such a name have a TTL too.
		return strings.HasSuffix(directory, name) && !strings.HasSuffix(directory, "/events"+name)
	})
	if heartbeat && len(c.Heartbeats) < mostHeartbeats && !slices.Contains(c.Heartbeats, directory) {
		c.Heartbeats = append(c.Heartbeats, directory)
	}
}

// checkHistory returns nil if the changes after the checkpoint can be had from now.
func (c *checkpoint) checkHistory(ctx context.Context, now *EtcdReader) error {
	if now.revision < c.Revision {
		return fmt.Errorf("%w: its revision has gone back from %d to %d", errCopyAgain, c.Revision, now.revision)
	}
	if len(c.Witness) == 0 {
		return nil
	}
	response, err := now.at(c.Revision).get(ctx, string(c.Witness))
	if err != nil {
		return err
	}
	var held fingerprint
	if len(response.Kvs) > 0 {
		held = fingerprintOf(string(c.Witness), response.Kvs[0].Value)
	}
	if held != c.Witnessed {
		return fmt.Errorf("%w: %q was different at revision %d", errCopyAgain, c.Witness, c.Revision)
	}
	return nil
}
