package verify

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const (
	// grace is how much longer the cluster may run on Spanner. A longer one would put etcd's revision further into the future.
	grace = time.Hour
	// leastBump is what etcd's manual advises for a cluster that has run on in etcd.
	leastBump = 1_000_000_000
)

// EtcdRestore is how to restore a backup into etcd.
type EtcdRestore struct {
	Command string `json:"command"`
	// Bump lifts the revision above any that Spanner gives out until ValidUntil.
	Bump       int64     `json:"bumpRevision,string"`
	ValidUntil time.Time `json:"validUntil"`
}

var unpackers = map[etcdfile.Packing]string{etcdfile.Gzip: "gzip -dc", etcdfile.Zip: "funzip"}

// IntoEtcd works out the command. A snapshot of etcd gets as high a revision as an export, since its cluster may have moved to Spanner since.
func IntoEtcd(backup *transfer.Backup, path string, now time.Time) EtcdRestore {
	r := EtcdRestore{ValidUntil: now.Add(grace).UTC().Truncate(time.Second)}
	r.Bump = max(r.ValidUntil.UnixNano()-backup.Revision(), leastBump)
	if path == "-" {
		path = "FILE"
	}
	file := stored.ShellWord(path)
	if packing := backup.Packing(); len(packing) > 0 {
		var steps []string
		for _, layer := range packing {
			steps = append(steps, unpackers[layer])
		}
		steps[0] += " < " + file
		if packing[0] == etcdfile.Zip {
			steps[0] = "unzip -p " + file + " -x '__MACOSX/*'"
		}
		// The file has the cluster's Secrets.
		file = stored.ShellWord("./" + filepath.Base(path) + ".unpacked")
		r.Command = fmt.Sprintf("(umask 077 && %s > %s) && ", strings.Join(steps, " | "), file)
	}
	r.Command += fmt.Sprintf("etcdutl snapshot restore %s --data-dir etcd-restored --mark-compacted --bump-revision %d", file, r.Bump)
	if !backup.Checksummed() {
		r.Command += " --skip-hash-check"
	}
	return r
}
