package transfer

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func newStore(t testing.TB) enginetest.Process {
	t.Helper()
	return enginetest.Connect(t, spannertest.NewDatabase(t))
}

// newFakeStore is much quicker than the emulator.
func newFakeStore(t testing.TB) enginetest.Process {
	return storeOn(t, fakespanner.New(fakespanner.Config{}))
}

// storeOn connects as one more process.
func storeOn(t testing.TB, database *fakespanner.Spanner) enginetest.Process {
	return enginetest.On(t, database.Connect("command"))
}

// fill writes entries past the records.
func fill(t testing.TB, store enginetest.Process, entries []table.Row) {
	t.Helper()
	require.NoError(t, maintain.PrepareToWrite(t.Context(), store.Store))
	var writes []table.Write
	for _, entry := range entries {
		writes = append(writes, table.Write{Key: entry.Key, Expect: table.AnyRevision, Value: entry.Value, TTL: entry.TTL})
	}
	_, err := store.WriteAll(t.Context(), writes)
	require.NoError(t, err)
}

func heads(t testing.TB, store enginetest.Process) *kv.Heads {
	t.Helper()
	state, err := store.Heads(t.Context())
	require.NoError(t, err)
	return state
}

func write(t testing.TB, store enginetest.Process, w table.Write) table.Result {
	t.Helper()
	w.Expect = table.AnyRevision
	result, err := store.Write(t.Context(), w)
	require.NoError(t, err)
	require.True(t, result.Applied)
	return result
}

// stored returns every object in the database.
func stored(t testing.TB, store enginetest.Process) []table.Row {
	t.Helper()
	return storedUnder(t, store, "/")
}

func storedUnder(t testing.TB, store enginetest.Process, prefix string) []table.Row {
	t.Helper()
	database, err := store.Latest(t.Context())
	require.NoError(t, err)
	var entries []table.Row
	for row, err := range database.Rows(t.Context(), table.Prefix(prefix)) {
		require.NoError(t, err)
		entries = append(entries, table.Row{Key: row.Key, Value: row.Value, TTL: row.TTL})
	}
	return entries
}

// requireNoWork wants no trace of an import or a drop.
func requireNoWork(t testing.TB, store enginetest.Process) {
	t.Helper()
	require.False(t, store.Busy("/"))
	require.Empty(t, storedUnder(t, store, table.LedgerKeyPrefix))
}

// readAt returns the error of a client that lists a prefix at a revision.
func readAt(t testing.TB, store enginetest.Process, prefix string, at revision.Revision) error {
	_, err := store.Engine.Cluster(prefix).Snapshot(t.Context(), table.Prefix(prefix), at)
	return err
}

func sourceOf(t testing.TB, entries []table.Row) Source {
	t.Helper()
	return etcdtest.OpenSnapshot(t, etcdtest.WriteSnapshot(t, entries))
}

var (
	registry   = ImportOptions{Prefix: "/registry/", Progress: progress.Silent{}}
	everything = ImportOptions{Prefix: "/", Progress: progress.Silent{}}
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
func interrupt(t *testing.T, store enginetest.Process, source Source) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Import(ctx, store.Engine, source, onceWritten(1, cancel))
	require.ErrorContains(t, err, "run it again to resume")
	require.True(t, store.Busy("/registry/pods/"))
}

func TestImportKeepsKeysValuesAndTTLs(t *testing.T) {
	etcd := etcdtest.Start(t)
	want := etcd.Fill(t)
	source := etcdtest.OpenSnapshot(t, etcd.Save(t))
	store := newStore(t)
	neighbour := table.Row{Key: "/registry2/pods/default/web", Value: []byte("another cluster")}
	write(t, store, table.Write{Key: neighbour.Key, Value: neighbour.Value})

	result, err := Import(t.Context(), store.Engine, source, registry)
	require.NoError(t, err)
	require.EqualValues(t, len(want), result.Objects)
	require.Equal(t, result.Objects, result.Written)
	etcdtest.RequireRows(t, append(want, neighbour), stored(t, store))

	state := heads(t, store)
	requireNoWork(t, store)
	require.Equal(t, state.Revision, result.Revision)
	last, err := store.Get(t.Context(), want[len(want)-1].Key)
	require.NoError(t, err)
	require.ErrorIs(t, readAt(t, store, "/registry/", last.Revision), table.ErrBelowFloor, "no revision from before the end may be served")

	again, err := Import(t.Context(), store.Engine, source, registry)
	require.NoError(t, err)
	require.Equal(t, ImportResult{Contents: result.Contents, Prefix: "/registry/", Skipped: result.Skipped, Revision: result.Revision, SourceRevision: source.Revision()}, again)
	require.Equal(t, state.Revision, heads(t, store).Revision)
}

func TestRefusedImportWritesNothing(t *testing.T) {
	objects := etcdtest.Numbered("/registry/", 3, 50)
	for name, test := range map[string]struct {
		existing, source []table.Row
		want             string
	}{
		"another key":     {[]table.Row{{Key: "/registry/a"}}, objects, `other data under /registry/ ("/registry/a" is in the database`},
		"another value":   {[]table.Row{{Key: objects[0].Key}}, objects, "differs"},
		"some of them":    {objects[:2], objects, "is in the source but not"},
		"wrong prefix":    {nil, etcdtest.Numbered("/kubernetes.io/", 1, 50), `such as "/kubernetes.io/`},
		"empty source":    {nil, nil, "no Kubernetes keys"},
		"key too long":    {nil, append(objects, table.Row{Key: "/registry/" + strings.Repeat("z", table.MaxKeyBytes)}), "limit of 8000 bytes"},
		"value too large": {nil, append(objects, table.Row{Key: "/registry/z", Value: make([]byte, table.MaxValueBytes+1)}), `"/registry/z": the stored object is larger`},
	} {
		t.Run(name, func(t *testing.T) {
			store := newStore(t)
			for _, entry := range test.existing {
				write(t, store, table.Write{Key: entry.Key, Value: entry.Value})
			}
			before := heads(t, store).Revision
			_, err := Import(t.Context(), store.Engine, sourceOf(t, test.source), registry)
			require.ErrorContains(t, err, test.want)
			require.Equal(t, before, heads(t, store).Revision)
		})
	}
}

func TestImportAcceptsTheLargestKeysAndValues(t *testing.T) {
	want := etcdtest.Numbered("/registry/", 1+engine.BatchBytes/table.MaxValueBytes, table.MaxValueBytes)
	want = append(want, table.Row{Key: "/registry/" + strings.Repeat("z", table.MaxKeyBytes-len("/registry/")), Value: []byte("long")})
	store := newStore(t)
	_, err := Import(t.Context(), store.Engine, sourceOf(t, want), registry)
	require.NoError(t, err)
	etcdtest.RequireRows(t, want, stored(t, store))
}

func TestInterruptedImportResumes(t *testing.T) {
	// More than one page of the database's rows.
	want := etcdtest.Numbered("/registry/", 2100, 50)
	source, store := sourceOf(t, want), newStore(t)
	interrupt(t, store, source)
	require.Len(t, stored(t, store), engine.BatchWrites)

	_, err := Import(t.Context(), store.Engine, source, ImportOptions{Prefix: "/registry/configmaps/", Progress: progress.Silent{}})
	require.ErrorContains(t, err, "finish it with --prefix /registry/")

	// The source has nothing else, so this is the same import.
	result, err := Import(t.Context(), store.Engine, source, everything)
	require.NoError(t, err)
	require.EqualValues(t, len(want)-engine.BatchWrites, result.Written)
	require.Equal(t, want, stored(t, store))
	requireNoWork(t, store)
}

func TestRestartReplacesAnUnfinishedImport(t *testing.T) {
	first := etcdtest.Numbered("/registry/", engine.BatchWrites+1, 50)
	store := newStore(t)
	interrupt(t, store, sourceOf(t, first))

	want := slices.Concat([]table.Row{{Key: "/registry/a", Value: []byte("new")}}, first[2:4], []table.Row{{Key: first[9].Key, Value: []byte("changed")}})
	second := sourceOf(t, want)
	_, err := Import(t.Context(), store.Engine, second, registry)
	require.ErrorContains(t, err, "--restart")

	restart := registry
	restart.Restart = true
	result, err := Import(t.Context(), store.Engine, second, restart)
	require.NoError(t, err)
	require.EqualValues(t, 2, result.Written)
	require.Equal(t, want, stored(t, store))
}

func TestAbortRemovesOnlyTheImportAndStopsIt(t *testing.T) {
	store := newStore(t)
	neighbour := table.Row{Key: "/other/a", Value: []byte("kept")}
	write(t, store, table.Write{Key: neighbour.Key, Value: neighbour.Value})
	_, err := Import(t.Context(), store.Engine, sourceOf(t, etcdtest.Numbered("/registry/", engine.BatchWrites+1, 50)), onceWritten(1, func() {
		aborted, err := Abort(t.Context(), store.Engine, "/", progress.Silent{})
		require.NoError(t, err)
		require.Equal(t, AbortResult{Prefix: "/registry/"}, aborted)
	}))
	require.ErrorIs(t, err, engine.ErrTakenOver)
	require.Equal(t, []table.Row{neighbour}, stored(t, store))

	_, err = Abort(t.Context(), store.Engine, "/", progress.Silent{})
	require.ErrorContains(t, err, "nothing to abort")
}

func TestVerificationCatchesWhatChangedUnderTheImport(t *testing.T) {
	entries := etcdtest.Numbered("/registry/", 3, 50)
	entries[1].TTL = time.Hour
	for want, meddling := range map[string]table.Write{
		"differs":                  {Key: entries[0].Key, Value: []byte("changed")},
		"is in the source but not": {Key: entries[1].Key, Delete: true},
	} {
		source, store := sourceOf(t, entries), newStore(t)
		_, err := Import(t.Context(), store.Engine, source, onceWritten(len(entries), func() { write(t, store, meddling) }))
		require.ErrorContains(t, err, "verification failed")
		require.ErrorContains(t, err, want)
		require.True(t, store.Busy("/registry/"))

		// A row that something else wrote is the operator's to delete.
		if !meddling.Delete {
			write(t, store, table.Write{Key: meddling.Key, Delete: true})
		}
		_, err = Import(t.Context(), store.Engine, source, registry)
		require.NoError(t, err)
		etcdtest.RequireRows(t, entries, stored(t, store))
	}
}

func TestVerificationAllowsForExpiry(t *testing.T) {
	entries := etcdtest.Numbered("/registry/", 2, 50)
	entries[0].TTL = time.Second
	store := newStore(t)
	_, err := Import(t.Context(), store.Engine, sourceOf(t, entries), onceWritten(len(entries), func() {
		row, err := store.Get(t.Context(), entries[0].Key)
		require.NoError(t, err)
		for heads(t, store).ReadAt < row.Deadline() {
			time.Sleep(100 * time.Millisecond)
		}
		write(t, store, table.Write{Key: row.Key, Delete: true})
	}))
	require.NoError(t, err)
	require.Equal(t, entries[1:], stored(t, store))
}
