package options

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

// Storage is a server's open databases. If the server runs on etcd it is
// empty, and its methods leave their arguments as they are.
type Storage struct {
	etcd *genericoptions.EtcdOptions
	// locations starts with the main database. It is empty on etcd.
	locations []*location
	// sizes has one entry for each location, or none if polling is off.
	sizes []metrics.Monitor
	// hooks and deleteWorkers apply to the resources that are in Spanner. hooks may be nil.
	hooks         func(schema.GroupResource) spannerstore.Hooks
	deleteWorkers int

	mu      sync.Mutex
	routes  map[schema.GroupResource]*route
	closers []func()
}

// Open validates the flags and connects to every database that they name. ctx
// bounds start-up only. Close the result after the server has stopped.
func (o *Options) Open(ctx context.Context) (*Storage, error) {
	if err := o.Validate(); err != nil {
		return nil, err
	}
	if !o.Enabled() {
		return &Storage{etcd: o.etcd}, nil
	}
	s := &Storage{routes: map[schema.GroupResource]*route{}, hooks: o.Hooks, deleteWorkers: o.deleteWorkers()}
	if err := s.open(ctx, o); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Storage) open(ctx context.Context, o *Options) error {
	main, err := s.locationOf(ctx, o, override{database: o.Config.Database})
	if err != nil {
		return fmt.Errorf("--spanner-database: %w", err)
	}
	overrides, err := o.overrides()
	if err != nil {
		return err
	}
	for _, next := range overrides {
		to, err := s.locationOf(ctx, o, next)
		if err != nil {
			return fmt.Errorf("%s: %w", next, err)
		}
		s.routes[next.resource] = &route{override: next, to: to}
	}

	// Upstream has one set of TLS flags for all its locations, so it is told of
	// the main one only, and the wrappers route to the others.
	etcd := *o.etcd
	etcd.StorageConfig = main.etcd
	etcd.EtcdServersOverrides = nil
	s.etcd = &etcd

	s.pollSizes(context.WithoutCancel(ctx))
	return nil
}

// locationOf opens the place that target names, unless it is already open.
func (s *Storage) locationOf(ctx context.Context, o *Options, target override) (*location, error) {
	name := strings.Join(target.etcdServers, ";")
	if target.database != "" {
		database, err := spannerdb.ParseName(target.database)
		if err != nil {
			return nil, err
		}
		name = database.String()
	}
	if i := slices.IndexFunc(s.locations, func(l *location) bool { return l.name == name }); i >= 0 {
		return s.locations[i], nil
	}

	etcd := o.etcd.StorageConfig
	etcd.Type = storagebackend.StorageTypeETCD3
	etcd.Transport.ServerList = target.etcdServers
	opened := &location{name: name, etcd: etcd}
	if target.database != "" {
		config := o.Config
		config.Database = name
		config.CompactionInterval = etcd.CompactionInterval
		var err error
		if opened, err = s.openDatabase(ctx, config, etcd); err != nil {
			return nil, err
		}
	}
	s.locations = append(s.locations, opened)
	return opened, nil
}

func (s *Storage) onSpanner() bool { return len(s.locations) > 0 }

func (s *Storage) main() *location { return s.locations[0] }

// EtcdOptions returns the options for the server to validate and apply in place
// of those given to New. They lead the parts of upstream that can only speak
// etcd's protocol to the main database.
func (s *Storage) EtcdOptions() *genericoptions.EtcdOptions { return s.etcd }

// ApplyTo moves the server's resources to Spanner, and adds the health checks
// and the storage size metric. Call it after applying EtcdOptions to c. In a
// chain of delegating servers, call it for the outermost, and use
// WrapRESTOptionsGetter for the others.
func (s *Storage) ApplyTo(c *server.Config) error {
	if !s.onSpanner() {
		return nil
	}
	if c.RESTOptionsGetter == nil {
		return errors.New("apply Storage.EtcdOptions to the server's configuration before calling Storage.ApplyTo")
	}
	c.RESTOptionsGetter = s.WrapRESTOptionsGetter(c.RESTOptionsGetter)
	// This replaces the process's monitors, which upstream sets each time that etcd options are applied.
	metrics.SetStorageMonitorGetter(func() ([]metrics.Monitor, error) { return s.sizes, nil })
	return s.addHealthChecks(c)
}

// Close disconnects from the databases. It may be called more than once.
func (s *Storage) Close() {
	s.mu.Lock()
	closers := s.closers
	s.closers = nil
	s.mu.Unlock()
	for _, closer := range slices.Backward(closers) {
		closer()
	}
}

func (s *Storage) onClose(closer func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closers = append(s.closers, closer)
}
