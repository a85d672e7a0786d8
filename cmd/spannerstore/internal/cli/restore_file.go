package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// takePastFrom makes a file the past of the cluster that base has. It refuses another cluster's
// file unless the user insists, as that would hand one cluster's Secrets, disks and addresses to another.
func (c *restoreCommand) takePastFrom(ctx context.Context, backup *transfer.Backup, base *objects.Selection, request *restore.Request) error {
	if exists, err := clusters.Exists(ctx, base.Cluster); err != nil || !exists {
		return cmp.Or(err, fmt.Errorf("the database has no cluster under %s; `spannerstore import` loads a whole one", base.Prefix))
	}
	all := backup.Clusters()
	inFile := onlyCluster(slices.DeleteFunc(slices.Clone(all), func(candidate transfer.BackupCluster) bool { return !isNamed(candidate, base.Prefix) }))
	named := inFile != nil
	if inFile = cmp.Or(inFile, onlyCluster(all)); inFile == nil {
		return fmt.Errorf("the file does not have the cluster %s, but has: %s", base.Prefix, describeClusters(all))
	}
	base.File = backup.Renamed(inFile.Prefix, base.Prefix)
	then, thenErr := identityIn(ctx, base, base.File)
	now, nowErr := identityIn(ctx, base, base.Cluster.Present)
	if err := cmp.Or(thenErr, nowErr); err != nil {
		return err
	}
	known := then != "" && now != ""
	// A clone has the UIDs of its original, so an export must have the cluster's own name too.
	same := known && then == now && (named || inFile.Stored == "")
	// Values that are bound to their keys cannot be read under another prefix either.
	renamed := table.KeyspaceOf(inFile.Prefix).Named(inFile.Prefix) != table.KeyspaceOf(base.Prefix).Named(base.Prefix)
	other := !same && (known || !named)
	switch {
	case other && !c.force:
		return fmt.Errorf("the file has %s, which is another cluster than this one, %s; check --from, --database, --tenant and --prefix, "+
			"or to copy objects from it, name them and add --force", describeClusters([]transfer.BackupCluster{*inFile}), base.Prefix)
	case c.prune && !same:
		return errors.New("--prune would delete all that the file lacks, and nothing shows that the file has the whole of this cluster; leave out --prune")
	}
	request.File, request.OtherCluster = base.File, other || renamed && inFile.Stored != base.Prefix
	if at := backup.At(); !other && at >= base.Cluster.Earliest() && at <= base.Cluster.ReadAt.Last() && base.Cluster.Earliest() != 0 {
		request.At = at
	}
	return nil
}

// isNamed reports whether a file's cluster has the name of a stored prefix. A snapshot of etcd has only the name that the apiservers use.
func isNamed(inFile transfer.BackupCluster, prefix string) bool {
	if inFile.Stored != "" {
		return inFile.Stored == prefix
	}
	return inFile.Prefix == prefix || inFile.Prefix == table.KeyspaceOf(prefix).Named(prefix)
}

// identityIn returns what tells a cluster from others: the UID of kube-system, or if that is encrypted its bytes, which nothing
// but a rotation of the keys rewrites. It is empty if there is no such namespace.
func identityIn(ctx context.Context, base *objects.Selection, rows history.Table) (string, error) {
	key := base.Prefix + stored.Namespaces.Key("", metav1.NamespaceSystem)
	for row, err := range rows.Rows(ctx, table.Single(key)) {
		return cmp.Or(rules.KeptPart(base.Open(ctx, key, row.Value).Meta().UID), string(row.Value)), err
	}
	return "", nil
}
