package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/internal/etcdfile"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const fromFlag = "from"

// openFile opens an export or a snapshot of etcd, or with - reads one from standard input.
func openFile(cmd *cobra.Command, path string, reporter progress.Reporter) (*etcdfile.Reader, error) {
	switch {
	case path == "":
		return nil, errors.New("the file's name is empty")
	case path == "-" && isTerminal(cmd.InOrStdin()):
		return nil, errors.New("standard input is a terminal; pipe a snapshot into the command, or name a file")
	case path == "-":
		return etcdfile.Read(cmd.Context(), "standard input", cmd.InOrStdin(), reporter)
	case strings.Contains(path, "://"):
		return nil, fmt.Errorf("%s is a URL; pipe the file in, as in `gcloud storage cat URL | spannerstore ...` with - for its name, or read a running etcd with --from-etcd", path)
	case isFile(filepath.Join(path, transfer.TenantListName)):
		return nil, fmt.Errorf("%s has a file for each tenant; name one of them, or import them all with --each-tenant", path)
	default:
		return etcdfile.Open(cmd.Context(), path, reporter)
	}
}

// withBackup runs use on a file. It shows its progress only on a terminal.
func withBackup(cmd *cobra.Command, path string, use func(*transfer.Backup, progressDisplay) error) error {
	display := newProgress(cmd.ErrOrStderr())
	if _, draws := display.(*barProgress); !draws {
		display = &lineProgress{w: io.Discard}
	}
	defer display.End()
	file, err := openFile(cmd, path, display)
	if err != nil {
		return err
	}
	defer file.Close()
	display.End()
	backup, err := transfer.NewBackup(file)
	if err != nil {
		return err
	}
	return use(backup, display)
}

func (s *selector) addFrom(cmd *cobra.Command) {
	cmd.Flags().StringVar(&s.file, fromFlag, "", "read the objects from this `file`: an export or a snapshot of etcd, packed or not")
	cmd.MarkFlagsMutuallyExclusive(fromFlag, "at")
}

// selectInFile is selectIn for a command that needs no database. It shows the keys as the file has them.
func (s *selector) selectInFile(cmd *cobra.Command, backup *transfer.Backup, args []string) (*objects.Selection, error) {
	query := objects.Query{Args: args, Namespace: s.namespace, AllNamespaces: s.allNamespaces, File: backup, FileTime: backup.Time()}
	key := query.Key()
	if key == "" || namesCluster(cmd) {
		var err error
		if query.Prefix, err = clusterInFile(cmd, backup, *s.prefix); err != nil {
			return nil, err
		}
	} else if query.Prefix = kubekeys.UsualPrefix(key); s.keyring != nil {
		// Only the right prefix gives the key's resource, and with that its encryption keys.
		query.Prefix = cmp.Or(table.Narrowest(backup.Prefixes(), key), query.Prefix)
	}
	keyspace := table.KeyspaceOf(query.Prefix)
	if key != "" && !strings.HasPrefix(key, keyspace.Stored("/")) {
		query.Args[0] = keyspace.Stored(key)
	}
	query.Keyring = s.keyring.In(keyspace)
	return objects.Select(cmd.Context(), nil, query)
}

// clusterInFile returns the prefix that --prefix and --tenant mean in a file. Without them, a file's only cluster needs no name.
func clusterInFile(cmd *cobra.Command, backup *transfer.Backup, prefix keyPrefix) (string, error) {
	tenant, named := namedTenant(cmd), cmd.Flags().Changed("prefix")
	if tenant == "" && backup.Has(prefix.String()) {
		return prefix.String(), nil
	}
	all := backup.Clusters()
	fitting := slices.DeleteFunc(slices.Clone(all), func(c transfer.BackupCluster) bool {
		return tenant != "" && c.Tenant() != tenant || named && table.KeyspaceOf(c.Prefix).Named(c.Prefix) != prefix.String()
	})
	switch only := onlyCluster(fitting); {
	case only != nil && (tenant != "" || !named):
		return only.Prefix, nil
	case len(all) == 0:
		return "", errors.New("the file has no Kubernetes keys")
	case len(fitting) == 0 || named:
		return "", fmt.Errorf("the file has no such cluster, but has %s", describeClusters(all))
	default:
		return "", fmt.Errorf("the file has several clusters: %s; name one with --tenant or --prefix", describeClusters(fitting))
	}
}

// onlyCluster returns nil unless there is one, or just one that is certain.
func onlyCluster(clusters []transfer.BackupCluster) *transfer.BackupCluster {
	if len(clusters) > 1 {
		clusters = slices.DeleteFunc(slices.Clone(clusters), func(c transfer.BackupCluster) bool { return !c.Certain })
	}
	if len(clusters) != 1 {
		return nil
	}
	return &clusters[0]
}

func describeClusters(clusters []transfer.BackupCluster) string {
	var names []string
	for _, c := range clusters {
		name := printable(c.Prefix)
		if c.Stored != "" && c.Stored != c.Prefix {
			name += " (exported from " + printable(c.Stored) + ")"
		}
		names = append(names, name)
	}
	return strings.Join(firstFew(names, "`spannerstore verify`"), ", ")
}
