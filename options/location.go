package options

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore"
)

// location is one place where resources are kept: a Spanner database or an
// etcd cluster.
type location struct {
	// name is the database's, or the etcd servers' URLs.
	name string
	// backend is nil for etcd.
	backend *spannerstore.Backend
	// etcd is how upstream's own storage factory gets here. For a database it
	// leads to the backend's in-process endpoint.
	etcd storagebackend.Config
}

// direct points a resource's storage configuration at l.
func (l *location) direct(config *storagebackend.Config) {
	config.CompactionInterval = l.etcd.CompactionInterval
	config.Transport.ServerList = l.etcd.Transport.ServerList
	config.Transport.TrustedCAFile = l.etcd.Transport.TrustedCAFile
	config.Transport.CertFile = l.etcd.Transport.CertFile
	config.Transport.KeyFile = l.etcd.Transport.KeyFile
}

// openDatabase connects to a database and serves its etcd endpoint until Close.
func (s *Storage) openDatabase(ctx context.Context, config spannerstore.Config, etcd storagebackend.Config) (*location, error) {
	backend, err := spannerstore.Open(ctx, config)
	if err != nil {
		return nil, err
	}
	s.onClose(backend.Close)

	// The endpoint has no authentication. Only this user can enter the directory.
	dir, err := os.MkdirTemp("", "spannerstore-")
	if err != nil {
		return nil, socketError(err)
	}
	s.onClose(func() { _ = os.RemoveAll(dir) })
	socket := filepath.Join(dir, "etcd.sock")
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return nil, socketError(err)
	}
	s.onClose(backend.ServeEtcd(listener))

	// The backend compacts, and etcd's credentials are for real etcds alone.
	etcd.CompactionInterval = 0
	etcd.Transport = storagebackend.TransportConfig{
		ServerList:     []string{"unix://" + socket},
		TracerProvider: etcd.Transport.TracerProvider,
	}
	return &location{name: config.Database, backend: backend, etcd: etcd}, nil
}

func socketError(err error) error {
	return fmt.Errorf("cannot create the server's private socket: set TMPDIR to a writable directory with a short path: %w", err)
}
