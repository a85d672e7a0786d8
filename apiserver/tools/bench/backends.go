package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	spannerName  = "spanner"
	endpointName = "endpoint"
	etcdName     = "etcd"
	kineName     = "kine"
	// membersName is an etcd of three members.
	membersName = "etcd-3"
	// floorName is a store that makes only the bare calls to the emulator.
	floorName = "floor"
)

// backend is a kind of storage. start makes an empty one, with its files in dir.
type backend struct {
	name  string
	start func(ctx context.Context, s settings, dir string) (*store, error)
}

// store is running storage, and what an apiserver needs to find it.
type store struct {
	// flags has those of each apiserver, which are dealt out in turn.
	flags        [][]string
	database     string
	emulatorHost string
	// commandFlags connect the spannerstore command to the database, and serveFlags are further ones for a replica.
	commandFlags, serveFlags []string
	// url is where it serves etcd's protocol, if it does, and behind is the Spanner of an endpoint.
	url    string
	behind *store
	// process is the name of the one that has the data.
	process string
	// proxy is nil unless the case counts calls.
	proxy *faultproxy.Proxy
	stop  func() error
}

var (
	usualBackends = []backend{
		{spannerName, startSpanner}, {endpointName, startEndpoint}, {etcdName, peer(etcdName, local.StartEtcd)}, {kineName, peer(kineName, local.StartKine)},
		{floorName, startFloor},
	}
	backends = append(usualBackends, backend{membersName, startMembers})
)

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
	if s.fake != nil {
		return startFake(ctx, *s.fake)
	}
	if s.instance != "" {
		return createDatabase(ctx, s.instance)
	}
	emulator, err := spannertest.Launch(ctx)
	if err != nil {
		return nil, err
	}
	flags := local.SpannerFlags(local.Database, "--spanner-create-schema")
	started := &store{flags: [][]string{flags}, database: local.Database, emulatorHost: emulator.Host, process: "emulator_main"}
	started.stop = func() error { emulator.Stop(); return nil }
	if s.countCalls {
		if started.proxy, err = faultproxy.Start(emulator.Host); err != nil {
			return nil, errors.Join(err, started.stop())
		}
		started.emulatorHost = started.proxy.Host
		started.stop = func() error { started.proxy.Close(); emulator.Stop(); return nil }
	}
	return started, nil
}

// startEndpoint puts replicas between the apiservers and Spanner.
func startEndpoint(ctx context.Context, s settings, dir string) (*store, error) {
	spanner, err := startSpanner(ctx, s, dir)
	if err != nil {
		return nil, err
	}
	var replicas []*local.Process
	started := &store{behind: spanner, process: spanner.process, proxy: spanner.proxy, stop: func() error {
		for _, replica := range replicas {
			replica.Kill()
		}
		return spanner.stop()
	}}
	var urls []string
	for i := range s.replicas {
		endpoint := local.Endpoint{
			Binary: filepath.Join(s.binaries, "spannerstore"), Database: spanner.database, Flags: slices.Concat(spanner.commandFlags, spanner.serveFlags),
			EmulatorHost: spanner.emulatorHost, LogPath: filepath.Join(dir, fmt.Sprintf("serve-%d.log", i)),
		}
		replica, err := endpoint.Start(ctx)
		if err != nil {
			return nil, errors.Join(err, started.stop())
		}
		replicas, urls = append(replicas, replica), append(urls, endpoint.URL())
	}
	started.url = urls[0]
	if s.listReplicas {
		urls = []string{strings.Join(urls, ",")}
	}
	for _, url := range urls {
		started.flags = append(started.flags, []string{"--etcd-servers=" + url})
	}
	return started, nil
}

func startFake(ctx context.Context, config fakespanner.Config) (*store, error) {
	host, stop, err := local.StartFake(ctx, config)
	if err != nil {
		return nil, err
	}
	return fakeAt(host, func() error { stop(); return nil }), nil
}

func fakeAt(host string, stop func() error) *store {
	flags := local.FakeFlags(host)
	return &store{
		flags: [][]string{local.SpannerFlags(local.Database, flags...)}, commandFlags: flags, serveFlags: []string{"--spanner-create-schema=false"},
		database: local.Database, emulatorHost: host, process: thisProcess, stop: stop,
	}
}

// startCountedFake is for counts that depend on commits. The emulator's stream brings them
// late, which adds direct reads, and it takes one transaction at a time.
func startCountedFake(ctx context.Context) (*store, error) {
	config := fakespanner.Production
	config.Partitions = 1
	fake, err := startFake(ctx, config)
	if err != nil {
		return nil, err
	}
	proxy, err := faultproxy.Start(fake.emulatorHost)
	if err != nil {
		return nil, errors.Join(err, fake.stop())
	}
	counted := fakeAt(proxy.Host, func() error { proxy.Close(); return fake.stop() })
	counted.proxy = proxy
	return counted, nil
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
	return &store{flags: [][]string{local.SpannerFlags(name.String())}, database: name.String(), emulatorHost: os.Getenv("SPANNER_EMULATOR_HOST"), stop: stop}, nil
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

func peer(name string, start func(ctx context.Context, binaries, dir string) (*local.Peer, error)) func(context.Context, settings, string) (*store, error) {
	return func(ctx context.Context, s settings, dir string) (*store, error) {
		started, err := start(ctx, s.binaries, dir)
		if err != nil {
			return nil, err
		}
		return &store{flags: [][]string{{started.Flag}}, url: started.URL, process: name, stop: func() error { started.Kill(); return nil }}, nil
	}
}

// startMembers gives each apiserver all the members, as kubeadm does with an external etcd.
func startMembers(ctx context.Context, s settings, dir string) (*store, error) {
	urls, stop, err := local.StartEtcdMembers(ctx, s.binaries, dir, time.Millisecond)
	if err != nil {
		stop()
		return nil, err
	}
	flags := []string{"--etcd-servers=" + strings.Join(urls, ",")}
	return &store{flags: [][]string{flags}, url: urls[0], process: etcdName, stop: func() error { stop(); return nil }}, nil
}

// startFloor stands where the endpoint does, with as many replicas. It runs on the emulator in every case.
func startFloor(ctx context.Context, s settings, dir string) (*store, error) {
	emulator, err := spannertest.Launch(ctx)
	if err != nil {
		return nil, err
	}
	bare, urls, err := local.StartBareStore(ctx, s.binaries, dir, emulator.Host, s.replicas)
	if err != nil {
		emulator.Stop()
		return nil, err
	}
	started := &store{url: urls[0], process: "bare-store", stop: func() error { bare.Kill(); emulator.Stop(); return nil }}
	for _, url := range urls {
		started.flags = append(started.flags, []string{"--etcd-servers=" + url})
	}
	return started, nil
}
