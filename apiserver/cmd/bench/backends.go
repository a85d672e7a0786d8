package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	spannerName  = "spanner"
	endpointName = "endpoint"
	etcdName     = "etcd"
	kineName     = "kine"
)

// backend is a kind of storage. start makes an empty one, with its files in dir.
type backend struct {
	name  string
	start func(ctx context.Context, s settings, dir string) (*store, error)
}

// store is running storage, and what an apiserver needs to find it.
type store struct {
	flags        []string
	database     string
	emulatorHost string
	// proxy is nil unless the case counts calls.
	proxy *faultproxy.Proxy
	stop  func() error
}

var backends = []backend{{spannerName, startSpanner}, {endpointName, startEndpoint}, {etcdName, peer(local.StartEtcd)}, {kineName, peer(local.StartKine)}}

func backendsNamed(names []string) ([]backend, error) {
	var named []backend
	for _, name := range names {
		i := slices.IndexFunc(backends, func(b backend) bool { return b.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no backend is named %q", name)
		}
		named = append(named, backends[i])
	}
	return named, nil
}

func startSpanner(ctx context.Context, s settings, _ string) (*store, error) {
	if s.instance != "" {
		return createDatabase(ctx, s.instance)
	}
	emulator, err := spannertest.Launch(ctx)
	if err != nil {
		return nil, err
	}
	stop := func() error { emulator.Stop(); return nil }
	return &store{flags: local.SpannerFlags(local.Database, "--spanner-create-schema"), database: local.Database, emulatorHost: emulator.Host, stop: stop}, nil
}

// startEndpoint puts one replica between the apiservers and Spanner.
func startEndpoint(ctx context.Context, s settings, dir string) (*store, error) {
	spanner, err := startSpanner(ctx, s, dir)
	if err != nil {
		return nil, err
	}
	endpoint := local.Endpoint{
		Binary: filepath.Join(s.binaries, "spannerstore"), Database: spanner.database,
		EmulatorHost: spanner.emulatorHost, LogPath: filepath.Join(dir, "serve.log"),
	}
	process, err := endpoint.Start(ctx)
	if err != nil {
		return nil, errors.Join(err, spanner.stop())
	}
	stop := func() error { process.Kill(); return spanner.stop() }
	return &store{flags: []string{"--etcd-servers=" + endpoint.URL()}, stop: stop}, nil
}

// startCountedSpanner reads the change stream as production does, through a proxy. That needs the emulator.
func startCountedSpanner(ctx context.Context, _ settings, dir string) (*store, error) {
	emulated, err := startSpanner(ctx, settings{}, dir)
	if err != nil {
		return nil, err
	}
	proxy, err := faultproxy.Start(emulated.emulatorHost)
	if err != nil {
		return nil, errors.Join(err, emulated.stop())
	}
	stop := func() error { proxy.Close(); return emulated.stop() }
	return &store{flags: append(emulated.flags, "--spanner-poller=follow"), emulatorHost: proxy.Host, proxy: proxy, stop: stop}, nil
}

// startCountedFake is for counts that depend on commits. The emulator's stream brings them
// late, which adds direct reads, and it takes one transaction at a time.
func startCountedFake(ctx context.Context) (*store, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	fake, stopFake := fakeserver.New(listener)
	config := fakespanner.Production
	config.Partitions = 1
	fake.Create(fakespanner.New(config), local.Database)
	proxy, err := faultproxy.Start(fake.Host)
	if err != nil {
		stopFake()
		return nil, err
	}
	// As Omni, the server does not adapt to the emulator.
	flags := local.SpannerFlags(local.Database, "--spanner-endpoint="+proxy.Host, "--spanner-omni", "--spanner-plain-text")
	return &store{flags: flags, emulatorHost: proxy.Host, proxy: proxy, stop: func() error { proxy.Close(); stopFake(); return nil }}, nil
}

func createDatabase(ctx context.Context, instance string) (*store, error) {
	name, err := spannerdb.ParseName(strings.TrimSuffix(instance, "/") + "/databases/bench-" + strings.ToLower(rand.Text()[:20]))
	if err != nil {
		return nil, fmt.Errorf("-instance: %w", err)
	}
	if err := spannerdb.CreateDatabase(ctx, name); err != nil {
		return nil, err
	}
	if err := spannerdb.EnsureSchema(ctx, name); err != nil {
		return nil, errors.Join(err, dropDatabase(name))
	}
	stop := func() error { return dropDatabase(name) }
	return &store{flags: local.SpannerFlags(name.String()), database: name.String(), emulatorHost: os.Getenv("SPANNER_EMULATOR_HOST"), stop: stop}, nil
}

// dropDatabase has a context of its own, so that it runs after Ctrl-C too.
func dropDatabase(name spannerdb.Name) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	admin, err := database.NewDatabaseAdminClient(ctx)
	if err == nil {
		defer admin.Close()
		err = admin.DropDatabase(ctx, &databasepb.DropDatabaseRequest{Database: name.String()})
	}
	if err != nil {
		return fmt.Errorf("dropping %s: %w", name, err)
	}
	return nil
}

func peer(start func(ctx context.Context, binaries, dir string) (*local.Peer, error)) func(context.Context, settings, string) (*store, error) {
	return func(ctx context.Context, s settings, dir string) (*store, error) {
		started, err := start(ctx, s.binaries, dir)
		if err != nil {
			return nil, err
		}
		return &store{flags: []string{started.Flag}, stop: func() error { started.Kill(); return nil }}, nil
	}
}
