package test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

// prefix is the path prefix of a server's pods.
const prefix = "/registry"

// server is a backend, and its store of pods.
type server struct {
	storage.Interface
	backend  *spannerstore.Backend
	kv       *kv.Store
	database string
}

func tryOpen(t testing.TB, config spannerstore.Config, tuned tuning.Tuning) (s server, err error) {
	tuned.Opened = func(store *kv.Store) { s.kv = store }
	if s.backend, err = spannerstore.Open(tuned.In(t.Context()), config); err != nil {
		return server{}, err
	}
	t.Cleanup(s.backend.Close)
	// In a new database the first write would make the cluster's record too, which these tests are not about.
	if s.kv.LastHeads().Revision == 1 {
		if _, err := s.kv.Write(t.Context(), table.Write{Key: table.PulseKey, Expect: table.AnyRevision}); err != nil {
			s.backend.Close()
			return server{}, err
		}
	}
	s.Interface, s.database = pods.NewStore(t, s.backend, prefix), config.Database
	return s, nil
}

// open opens config.Database, or a new database, until the test ends.
func open(t testing.TB, config spannerstore.Config, tuned tuning.Tuning) server {
	t.Helper()
	if config.Database == "" {
		config.Database = spannertest.NewDatabase(t)
	}
	s, err := tryOpen(t, config, tuned)
	require.NoError(t, err)
	return s
}

// delayingDirectReads returns tuned with a connection of its own, on which direct reads wait for a commit's age.
func delayingDirectReads(t testing.TB, config spannerstore.Config, tuned tuning.Tuning, age time.Duration) (tuning.Tuning, error) {
	name, err := spannerdb.ParseName(config.Database)
	require.NoError(t, err)
	name.Connection = spannerdb.Connection(config.Connection)
	client, err := spannerdb.Connect(t.Context(), name, config.ClientOptions...)
	if err != nil {
		return tuned, err
	}
	t.Cleanup(client.Close)
	tuned.Client = testkit.DelayDirectReads(client, age)
	return tuned, nil
}

// openBehindProxy is open through a proxy of its own. It needs the emulator.
func openBehindProxy(t testing.TB, config spannerstore.Config, tuned tuning.Tuning) (server, *faultproxy.Proxy) {
	t.Helper()
	proxy := testkit.StartProxy(t)
	config.ClientOptions = proxy.ClientOptions()
	return open(t, config, tuned), proxy
}
