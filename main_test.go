package spannerstore

import (
	"cmp"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/table"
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
	backend, err := Open(tuned.In(t.Context()), config)
	require.NoError(t, err)
	t.Cleanup(backend.Close)
	return backend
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
	tuned := tuning.Tuning{Client: stream}
	tuned.Feed.HeadStart = time.Hour
	return stream, podStore(t, openBackend(t, Config{Database: fakeDatabase, Poller: PollerFollow}, tuned))
}

// openOn opens a backend on a stand-in for Spanner.
func openOn(t testing.TB, client table.Client, config Config) *Backend {
	config.Database, config.Poller = fakeDatabase, PollerFollow
	return openBackend(t, config, tuning.Tuning{Client: client})
}
