package spannerstore

import (
	"cmp"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

// openBackend opens config.Database, or a new database, until the test ends.
func openBackend(t testing.TB, config Config, tuned tuning.Tuning) *Backend {
	t.Helper()
	if config.Database == "" {
		config.Database = spannertest.NewDatabase(t)
	}
	var opened *kv.Store
	tuned.Opened = func(store *kv.Store) { opened = store }
	backend, err := Open(tuned.In(t.Context()), config)
	require.NoError(t, err)
	t.Cleanup(backend.Close)
	storesBeneath.Store(backend, opened)
	t.Cleanup(func() { storesBeneath.Delete(backend) })
	return backend
}

var storesBeneath sync.Map

// kv returns the store beneath the backend's engine, which only tests can reach.
func (b *Backend) kv() *kv.Store {
	store, _ := storesBeneath.Load(b)
	return store.(*kv.Store)
}

func newStore(t testing.TB, backend *Backend, config storagebackend.Config, resourcePrefix string, hooks Hooks) *store {
	t.Helper()
	config.Codec = cmp.Or(config.Codec, pods.Codec)
	created, destroy, err := backend.CreateWithHooks(*config.ForResource(pods.Resource), pods.New, pods.NewList, resourcePrefix, hooks)
	require.NoError(t, err)
	t.Cleanup(destroy)
	return created.(*store)
}

func podStore(t testing.TB, backend *Backend) *store {
	t.Helper()
	return newStore(t, backend, storagebackend.Config{Prefix: "/registry"}, "/pods/", Hooks{})
}

const fakeDatabase = "projects/test-project/instances/fake/databases/fake"

// startCanned returns a store on a stream whose commit updates perCommit pods, with payloads of bytes.
func startCanned(t testing.TB, bytes, perCommit int) (*pods.CannedStream, *store) {
	stream := pods.NewCannedStream(t, "/registry", bytes, perCommit)
	// The stream keeps no versions, so direct reads must never race it.
	tuned := tuning.Tuning{Client: testkit.DelayDirectReads(stream, testkit.Forever)}
	return stream, podStore(t, openBackend(t, Config{Database: fakeDatabase, Poller: PollerFollow}, tuned))
}

// openOn opens a backend on a stand-in for Spanner.
func openOn(t testing.TB, client table.Client) *Backend {
	return openBackend(t, Config{Database: fakeDatabase, Poller: PollerFollow}, tuning.Tuning{Client: client})
}
