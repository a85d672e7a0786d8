package transfer

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func newStore(t testing.TB) *kv.Store {
	t.Helper()
	name, err := spannerdb.ParseName(spannertest.NewDatabase(t))
	require.NoError(t, err)
	client, err := spannerdb.Connect(t.Context(), name)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	store := kv.New(client, kv.Options{Database: name.String()})
	t.Cleanup(store.Close)
	return store
}

// newFakeStore is much quicker than the emulator.
func newFakeStore(t testing.TB) *kv.Store {
	return storeOn(t, fakespanner.New(fakespanner.Config{}))
}

// storeOn connects as one more process.
func storeOn(t testing.TB, database *fakespanner.Spanner) *kv.Store {
	store := kv.New(database.Connect("command"), kv.Options{Database: "fake", Transactions: kv.ProductionTransactions})
	t.Cleanup(store.Close)
	return store
}

// fill writes entries as an apiserver would.
func fill(t testing.TB, store *kv.Store, entries []Entry) {
	t.Helper()
	require.NoError(t, maintain.PrepareToWrite(t.Context(), store))
	var writes []kv.Write
	for _, entry := range entries {
		writes = append(writes, kv.Write{Key: entry.Key, Expect: kv.AnyRevision, Value: entry.Value, TTL: entry.TTL})
	}
	_, err := store.WriteAll(t.Context(), writes)
	require.NoError(t, err)
}

func heads(t testing.TB, store *kv.Store) *kv.Heads {
	t.Helper()
	state, err := store.Heads(t.Context())
	require.NoError(t, err)
	return state
}

func write(t testing.TB, store *kv.Store, w kv.Write) kv.Result {
	t.Helper()
	w.Expect = kv.AnyRevision
	result, err := store.Write(t.Context(), w)
	require.NoError(t, err)
	require.True(t, result.Applied)
	return result
}

// stored returns every object in the database.
func stored(t testing.TB, store *kv.Store) []Entry {
	t.Helper()
	return storedUnder(t, store, "/")
}

func storedUnder(t testing.TB, store *kv.Store, prefix string) []Entry {
	t.Helper()
	database, err := store.Latest(t.Context())
	require.NoError(t, err)
	var entries []Entry
	require.NoError(t, database.Each(t.Context(), table.Prefix(prefix), func(row table.Row) error {
		entries = append(entries, Entry{Key: row.Key, Value: row.Value, TTL: row.TTL})
		return nil
	}))
	return entries
}

func sourceOf(t testing.TB, entries []Entry) Source {
	t.Helper()
	return openSnapshot(t, writeSnapshot(t, entries))
}

var (
	registry   = ImportOptions{Prefix: "/registry/", Progress: Silent{}}
	everything = ImportOptions{Prefix: "/", Progress: Silent{}}
)

// hook calls run once, when a phase has begun and has counted after objects.
type hook struct {
	phase string
	after int
	run   func()

	active bool
}

func (h *hook) Begin(phase string, _ int64) {
	h.active = phase == h.phase
	h.Advance(0)
}

func (h *hook) Advance(objects int) {
	if !h.active {
		return
	}
	if h.after -= objects; h.after <= 0 {
		h.active = false
		h.run()
	}
}

func onceWritten(objects int, run func()) ImportOptions {
	return ImportOptions{Prefix: registry.Prefix, Progress: &hook{phase: "writing", after: objects, run: run}}
}

// interrupt leaves an import of source unfinished, after its first flush.
func interrupt(t *testing.T, store *kv.Store, source Source) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Import(ctx, store, source, onceWritten(1, cancel))
	require.ErrorContains(t, err, "run it again to resume")
	require.True(t, heads(t, store).Importing("/registry/pods/"))
}

func TestImportKeepsKeysValuesAndTTLs(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := fillEtcd(t, etcd)
	source := openSnapshot(t, etcd.Save(t))
	store := newStore(t)
	neighbour := Entry{Key: "/registry2/pods/default/web", Value: []byte("another cluster")}
	write(t, store, kv.Write{Key: neighbour.Key, Value: neighbour.Value})

	result, err := Import(t.Context(), store, source, registry)
	require.NoError(t, err)
	require.EqualValues(t, len(want), result.Objects)
	require.Equal(t, result.Objects, result.Written)
	requireEntries(t, append(want, neighbour), stored(t, store))

	state := heads(t, store)
	require.Empty(t, state.Imports)
	require.Empty(t, storedUnder(t, store, table.LedgerKeyPrefix))
	require.Equal(t, state.Revision, result.Revision)
	last, err := store.Get(t.Context(), want[len(want)-1].Key)
	require.NoError(t, err)
	require.False(t, state.Serves(last.Revision, table.Prefix("/registry/pods/")), "no revision from before the end may be served")

	again, err := Import(t.Context(), store, source, registry)
	require.NoError(t, err)
	require.Equal(t, ImportResult{Contents: result.Contents, Revision: result.Revision, SourceRevision: source.Revision()}, again)
	require.Equal(t, state.Revision, heads(t, store).Revision)
}

func TestRefusedImportWritesNothing(t *testing.T) {
	objects := numbered("/registry/", 3, 50)
	for name, test := range map[string]struct {
		existing, source []Entry
		want             string
	}{
		"another key":     {[]Entry{{Key: "/registry/a"}}, objects, `other data under /registry/ ("/registry/a" is in the database`},
		"another value":   {[]Entry{{Key: objects[0].Key}}, objects, "differs"},
		"some of them":    {objects[:2], objects, "is in the source but not"},
		"wrong prefix":    {nil, numbered("/kubernetes.io/", 1, 50), `such as "/kubernetes.io/`},
		"empty source":    {nil, nil, "no Kubernetes keys"},
		"key too long":    {nil, append(objects, Entry{Key: "/registry/" + strings.Repeat("z", table.MaxKeyBytes)}), "limit of 8000 bytes"},
		"value too large": {nil, append(objects, Entry{Key: "/registry/z", Value: make([]byte, table.MaxValueBytes+1)}), `"/registry/z": the stored object is larger`},
	} {
		t.Run(name, func(t *testing.T) {
			store := newStore(t)
			for _, entry := range test.existing {
				write(t, store, kv.Write{Key: entry.Key, Value: entry.Value})
			}
			before := heads(t, store).Revision
			_, err := Import(t.Context(), store, sourceOf(t, test.source), registry)
			require.ErrorContains(t, err, test.want)
			require.Equal(t, before, heads(t, store).Revision)
		})
	}
}

func TestImportAcceptsTheLargestKeysAndValues(t *testing.T) {
	want := numbered("/registry/", 1+flushBytes/table.MaxValueBytes, table.MaxValueBytes)
	want = append(want, Entry{Key: "/registry/" + strings.Repeat("z", table.MaxKeyBytes-len("/registry/")), Value: []byte("long")})
	store := newStore(t)
	_, err := Import(t.Context(), store, sourceOf(t, want), registry)
	require.NoError(t, err)
	requireEntries(t, want, stored(t, store))
}

func TestInterruptedImportResumes(t *testing.T) {
	// More than one page of the database's rows.
	want := numbered("/registry/", 2100, 50)
	source, store := sourceOf(t, want), newStore(t)
	interrupt(t, store, source)
	require.Len(t, stored(t, store), flushWrites)

	_, err := Import(t.Context(), store, source, ImportOptions{Prefix: "/registry/configmaps/", Progress: Silent{}})
	require.ErrorContains(t, err, "finish it with --prefix /registry/")

	// The source has nothing else, so this is the same import.
	result, err := Import(t.Context(), store, source, everything)
	require.NoError(t, err)
	require.EqualValues(t, len(want)-flushWrites, result.Written)
	require.Equal(t, want, stored(t, store))
	require.Nil(t, heads(t, store).Import)
}

func TestRestartReplacesAnUnfinishedImport(t *testing.T) {
	first := numbered("/registry/", flushWrites+1, 50)
	store := newStore(t)
	interrupt(t, store, sourceOf(t, first))

	want := slices.Concat([]Entry{{Key: "/registry/a", Value: []byte("new")}}, first[2:4], []Entry{{Key: first[9].Key, Value: []byte("changed")}})
	second := sourceOf(t, want)
	_, err := Import(t.Context(), store, second, registry)
	require.ErrorContains(t, err, "--restart")

	restart := registry
	restart.Restart = true
	result, err := Import(t.Context(), store, second, restart)
	require.NoError(t, err)
	require.EqualValues(t, 2, result.Written)
	require.Equal(t, want, stored(t, store))
}

func TestAbortRemovesOnlyTheImportAndStopsIt(t *testing.T) {
	store := newStore(t)
	neighbour := Entry{Key: "/other/a", Value: []byte("kept")}
	write(t, store, kv.Write{Key: neighbour.Key, Value: neighbour.Value})
	_, err := Import(t.Context(), store, sourceOf(t, numbered("/registry/", flushWrites+1, 50)), onceWritten(1, func() {
		aborted, err := Abort(t.Context(), store, "/", Silent{})
		require.NoError(t, err)
		require.Equal(t, AbortResult{Prefix: "/registry/"}, aborted)
	}))
	require.ErrorIs(t, err, ErrTakenOver)
	require.Equal(t, []Entry{neighbour}, stored(t, store))

	_, err = Abort(t.Context(), store, "/", Silent{})
	require.ErrorContains(t, err, "nothing to abort")
}

func TestVerificationCatchesWhatChangedUnderTheImport(t *testing.T) {
	entries := numbered("/registry/", 3, 50)
	entries[1].TTL = time.Hour
	for want, meddling := range map[string]kv.Write{
		"differs":                  {Key: entries[0].Key, Value: []byte("changed")},
		"is in the source but not": {Key: entries[1].Key, Delete: true},
	} {
		source, store := sourceOf(t, entries), newStore(t)
		_, err := Import(t.Context(), store, source, onceWritten(len(entries), func() { write(t, store, meddling) }))
		require.ErrorContains(t, err, "verification failed")
		require.ErrorContains(t, err, want)
		require.NotNil(t, heads(t, store).Import)

		// A row that something else wrote is the operator's to delete.
		if !meddling.Delete {
			write(t, store, kv.Write{Key: meddling.Key, Delete: true})
		}
		_, err = Import(t.Context(), store, source, registry)
		require.NoError(t, err)
		requireEntries(t, entries, stored(t, store))
	}
}

func TestVerificationAllowsForExpiry(t *testing.T) {
	entries := numbered("/registry/", 2, 50)
	entries[0].TTL = time.Second
	store := newStore(t)
	_, err := Import(t.Context(), store, sourceOf(t, entries), onceWritten(len(entries), func() {
		row, err := store.Get(t.Context(), entries[0].Key)
		require.NoError(t, err)
		for heads(t, store).ReadAt < row.Deadline() {
			time.Sleep(100 * time.Millisecond)
		}
		write(t, store, kv.Write{Key: row.Key, Delete: true})
	}))
	require.NoError(t, err)
	require.Equal(t, entries[1:], stored(t, store))
}
