package cutover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/table"
)

// oldEtcdWait is how long a replica that starts after the switch looks for the etcd, which may be gone.
const oldEtcdWait = 2 * time.Second

// StartReplica returns nil if the cluster under the source's prefix has moved already. It refuses a database and an
// etcd that do not belong together, as the replica's clients and the cluster's others would then write to different stores.
func StartReplica(ctx context.Context, database *engine.Engine, source etcdsource.Config, name string) (*Replica, error) {
	found, err := database.Inspect(ctx, source.Prefix)
	if err != nil {
		return nil, err
	}
	first, err := found.Present.First(ctx, table.Prefix(source.Prefix))
	if err != nil {
		return nil, err
	}
	served := first != nil && found.Closed() == nil
	widest := widestCluster(found)
	switch moved := found.Moved(); {
	case served && moved.Alarm != 0:
		database.Log().Info("The cluster has moved already; checking that etcd is closed or gone", "prefix", source.Prefix)
		return nil, checkLeftBehind(ctx, database, source, moved)
	case served && len(widest) > len(source.Prefix):
		return nil, fmt.Errorf("the database has a cluster under %s, and this replica is for %s; give it the same --etcd-prefix as the apiservers", widest, source.Prefix)
	case served:
		return nil, fmt.Errorf("the database already serves a cluster under %s, which no cutover has brought there. "+
			"To serve that one, remove --from-etcd. To move etcd's, drop that one, or use another database", source.Prefix)
	}
	etcd, err := etcdsource.Open(ctx, source)
	if err != nil {
		return nil, err
	}
	r := newReplica(database, etcd.Latest(), found, name)
	if err := r.prepare(ctx); err != nil {
		return nil, errors.Join(err, etcd.Close())
	}
	r.start()
	return r, nil
}

// widestCluster returns the prefix of the first record that is in use, or "".
func widestCluster(found *engine.Inspection) string {
	for _, record := range found.Records() {
		if record.IsCluster() {
			return record.Prefix
		}
	}
	return ""
}

// checkLeftBehind refuses an etcd that answers, and is not the one that a cutover left behind, still closed.
func checkLeftBehind(ctx context.Context, database *engine.Engine, source etcdsource.Config, moved engine.Moved) error {
	ctx, cancel := context.WithTimeout(ctx, oldEtcdWait)
	defer cancel()
	etcd, err := etcdsource.Open(ctx, source)
	if err != nil {
		database.Log().Info("Serving from Spanner without that check, as etcd cannot be read", "err", err)
		return nil
	}
	defer etcd.Close()
	if etcd.Cluster() != moved.Cluster {
		return fmt.Errorf("the cluster under %s has moved here from another etcd than this one; check --database, --etcd-prefix and --from-etcd", source.Prefix)
	}
	if alarms, err := etcd.Alarms(ctx); err == nil && !slices.Contains(alarms, moved.Alarm) {
		return fmt.Errorf("the cluster under %s has moved here, but etcd has been opened again since. "+
			"To serve the database's copy, remove --from-etcd. To move the cluster again, first drop that copy", source.Prefix)
	}
	return nil
}

func (r *Replica) prepare(ctx context.Context) error {
	if err := r.etcd.CheckClosable(); err != nil {
		return fmt.Errorf("%w, so its cluster cannot move while it runs; follow it with `spannerstore import`, and stop the apiservers to finish", err)
	}
	if err := cmp.Or(r.etcd.CheckFollowable(ctx), r.etcd.CheckMayLiftAlarms(ctx), r.checkPrefix(ctx)); err != nil {
		return err
	}
	if err := CheckOpen(ctx, r.database, r.etcd, r.prefix); errors.Is(err, ErrClosedByOthers) {
		return fmt.Errorf("%w; if its cluster has moved, check --database, or remove --from-etcd", err)
	} else if err != nil {
		return err
	}
	// An apiserver that has seen etcd's compact_rev_key crashes if it finds none after the switch.
	all := r.database.Cluster("")
	if _, err := all.Write(ctx, table.Write{Key: all.CompactRevKey(), Value: table.VersionedValue(1, []byte("0"))}); err != nil {
		return err
	}
	if err := r.last.Load().Await(ctx); err != nil {
		return err
	}
	return r.announce(ctx)
}

// checkPrefix refuses a prefix that is not the cluster's, for whose cutover the replica would wait in vain.
func (r *Replica) checkPrefix(ctx context.Context) error {
	own, err := r.etcd.FirstKey(ctx, table.Prefix(r.prefix))
	if err != nil || own != "" {
		return err
	}
	other, err := r.etcd.FirstKey(ctx, table.Prefix("/"))
	if err != nil || other == "" || strings.HasPrefix(other, r.prefix) {
		return err
	}
	return fmt.Errorf("etcd has no keys under %s, but has others, such as %.200q; give the replica the same --etcd-prefix as the apiservers", r.prefix, other)
}
