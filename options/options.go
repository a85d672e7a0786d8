package options

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/runtime/schema"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/size"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

// StorageBackend is the value of --storage-backend that selects Spanner.
const StorageBackend = "spanner"

const (
	deleteWorkersFlag = "delete-collection-workers"
	// defaultDeleteWorkers fills a commit. Upstream's one worker would wait for a
	// whole commit for each object, and time out after a few thousand.
	defaultDeleteWorkers = revision.Slots
)

// Options are the Spanner flags of one server.
type Options struct {
	// Config describes the main database, and all but the name of the others.
	// Its CompactionInterval is not read: --etcd-compaction-interval sets that.
	Config spannerstore.Config

	// DatabaseOverrides sends resources to other databases. Each entry reads
	// group/resource#projects/P/instances/I/databases/D.
	DatabaseOverrides []string

	// Hooks, if set, is asked for the hooks of each store in Spanner as it is
	// created. They run below the watch cache, which keeps what they return.
	Hooks func(resource schema.GroupResource) spannerstore.Hooks

	etcd *genericoptions.EtcdOptions
	// flags is nil unless AddFlags was called.
	flags *pflag.FlagSet
}

// New returns options that extend etcd, which has --storage-backend and the
// flags that apply to any backend. They read etcd and never change it.
func New(etcd *genericoptions.EtcdOptions) *Options {
	return &Options{etcd: etcd}
}

// AddFlags adds the --spanner-* flags. Give it the set that has upstream's etcd
// flags, whose help then says what differs on Spanner.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	o.flags = fs
	if workers := fs.Lookup(deleteWorkersFlag); workers != nil {
		workers.Usage += fmt.Sprintf(" On Spanner the default is %d.", defaultDeleteWorkers)
	}
	if backend := fs.Lookup("storage-backend"); backend != nil {
		backend.Usage = "Where the server keeps its state: 'etcd3' (default) or 'spanner'."
	}
	fs.StringVar(&o.Config.Database, "spanner-database", o.Config.Database,
		"The Spanner database, as projects/P/instances/I/databases/D. Required with --storage-backend=spanner. "+
			"The server uses Application Default Credentials, or the emulator if SPANNER_EMULATOR_HOST is set.")
	(*spannerdb.Connection)(&o.Config.Connection).AddFlags(fs)
	fs.BoolVar(&o.Config.CreateSchema, "spanner-create-schema", o.Config.CreateSchema,
		"Create the tables and the change stream if they are missing and, on the emulator, the instance and the database too.")
	fs.StringSliceVar(&o.DatabaseOverrides, "spanner-database-overrides", o.DatabaseOverrides,
		"Resources to keep in other Spanner databases, comma separated, each as group/resource#database, "+
			"for example /events#projects/P/instances/I/databases/events.")
	fs.StringVar((*string)(&o.Config.Poller), "spanner-poller", string(o.Config.Poller),
		"How to read the change stream: 'follow' keeps queries open, 'window' keeps none and reads commits directly, "+
			"and 'auto' (default) picks 'window' on the emulator and 'follow' elsewhere.")
	fs.Var((*size.Flag)(&o.Config.HistoryBytes), "spanner-watch-history-size",
		fmt.Sprintf("The most memory for recent changes, per database, such as 256Mi. A watch that starts before them is served from Spanner. (default %s)",
			new(size.Flag(spannerstore.DefaultHistoryBytes))))
	fs.Var((*size.Flag)(&o.Config.MaxObjectBytes), "spanner-max-object-size",
		"The largest object, at most 2Mi. With 1536Ki the server refuses what an etcd with default flags would, so that the cluster can return to one. (default 2Mi)")
	fs.DurationVar(&o.Config.ProgressInterval, "spanner-progress-interval", o.Config.ProgressInterval,
		fmt.Sprintf("How often an idle watch that asked for progress gets a bookmark. (default %s)", spannerstore.DefaultProgressInterval))
}

// Enabled reports whether --storage-backend selects Spanner.
func (o *Options) Enabled() bool {
	return strings.EqualFold(strings.TrimSpace(o.etcd.StorageConfig.Type), StorageBackend)
}

// deleteWorkers returns how many objects of a collection in Spanner are deleted at once.
func (o *Options) deleteWorkers() int {
	const upstreamDefault = 1
	if o.etcd.DeleteCollectionWorkers != upstreamDefault || o.flags != nil && o.flags.Changed(deleteWorkersFlag) {
		return o.etcd.DeleteCollectionWorkers
	}
	return defaultDeleteWorkers
}

// Validate names every storage flag that is malformed or that the chosen
// backend cannot honour. It does no I/O. Open calls it.
func (o *Options) Validate() error {
	if !o.Enabled() {
		return o.validateForEtcd()
	}
	var errs []error
	if strings.TrimSpace(o.Config.Database) == "" {
		errs = append(errs, errors.New("--storage-backend=spanner needs --spanner-database=projects/P/instances/I/databases/D"))
	}
	if len(o.etcd.StorageConfig.Transport.ServerList) > 0 {
		errs = append(errs, errors.New("--etcd-servers cannot be used with --storage-backend=spanner: remove it, or keep chosen resources on etcd with --etcd-servers-overrides"))
	}
	if len(o.etcd.EtcdServersOverrides) == 0 {
		for _, name := range o.etcdOnlyFlags() {
			errs = append(errs, fmt.Errorf("%s has no effect on Spanner: remove it, or name an etcd in --etcd-servers-overrides", name))
		}
	}
	switch o.Config.Poller {
	case "", spannerstore.PollerAuto, spannerstore.PollerFollow, spannerstore.PollerWindow:
	default:
		errs = append(errs, fmt.Errorf("--spanner-poller is %q: use auto, follow or window", o.Config.Poller))
	}
	if o.Config.MaxObjectBytes > spannerstore.MaxValueBytes {
		errs = append(errs, errors.New("--spanner-max-object-size can be at most 2Mi"))
	}
	if o.Config.ProgressInterval < 0 {
		errs = append(errs, errors.New("--spanner-progress-interval must not be negative"))
	}
	if o.etcd.StorageConfig.CompactionInterval < 0 {
		errs = append(errs, errors.New("--etcd-compaction-interval must not be negative: 0 turns compaction off"))
	}
	_, err := o.overrides()
	return errors.Join(append(errs, err, spannerdb.Connection(o.Config.Connection).Validate())...)
}

func (o *Options) validateForEtcd() error {
	if backend := o.etcd.StorageConfig.Type; backend != storagebackend.StorageTypeUnset && backend != storagebackend.StorageTypeETCD3 {
		return fmt.Errorf("--storage-backend is %q: use etcd3 or spanner", backend)
	}
	var errs []error
	for _, name := range o.spannerOnlyFlags() {
		errs = append(errs, fmt.Errorf("%s needs --storage-backend=spanner", name))
	}
	return errors.Join(errs...)
}

// etcdOnlyFlags lists the flags in use that only a real etcd can honour.
func (o *Options) etcdOnlyFlags() []string {
	config := o.etcd.StorageConfig
	return inUse(
		flagUse{"--etcd-cafile", config.Transport.TrustedCAFile != ""},
		flagUse{"--etcd-certfile", config.Transport.CertFile != ""},
		flagUse{"--etcd-keyfile", config.Transport.KeyFile != ""},
		flagUse{"--lease-reuse-duration-seconds", config.LeaseManagerConfig.ReuseDurationSeconds != etcd3.NewDefaultLeaseManagerConfig().ReuseDurationSeconds},
	)
}

func (o *Options) spannerOnlyFlags() []string {
	return inUse(
		flagUse{"--spanner-database", o.Config.Database != ""},
		flagUse{"--spanner-endpoint", o.Config.Connection.Endpoint != ""},
		flagUse{"--spanner-omni", o.Config.Connection.Omni},
		flagUse{"--spanner-plain-text", o.Config.Connection.PlainText},
		flagUse{"--spanner-ca-file", o.Config.Connection.CAFile != ""},
		flagUse{"--spanner-cert-file", o.Config.Connection.CertFile != ""},
		flagUse{"--spanner-key-file", o.Config.Connection.KeyFile != ""},
		flagUse{"--spanner-create-schema", o.Config.CreateSchema},
		flagUse{"--spanner-database-overrides", len(o.DatabaseOverrides) > 0},
		flagUse{"--spanner-poller", o.Config.Poller != ""},
		flagUse{"--spanner-watch-history-size", o.Config.HistoryBytes != 0},
		flagUse{"--spanner-max-object-size", o.Config.MaxObjectBytes != 0},
		flagUse{"--spanner-progress-interval", o.Config.ProgressInterval != 0},
	)
}

type flagUse struct {
	name string
	set  bool
}

func inUse(flags ...flagUse) []string {
	var names []string
	for _, flag := range flags {
		if flag.set {
			names = append(names, flag.name)
		}
	}
	return names
}
