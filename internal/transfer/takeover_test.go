package transfer

import (
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/progress"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// Another command runs from start to end while the first is stopped at each of its steps.
func TestSupersededImportWritesNothingAndSaysWhy(t *testing.T) {
	entries := cluster("/registry/", 2*engine.BatchWrites)
	source, other := sourceOf(t, entries), sourceOf(t, entries[5:])
	for why, takeOver := range map[string]func(enginetest.Process) []table.Row{
		"has ended the work": func(store enginetest.Process) []table.Row {
			_, err := Abort(t.Context(), store.Engine, "/", progress.Silent{})
			require.NoError(t, err)
			return []table.Row{}
		},
		"has opened it to apiservers": func(store enginetest.Process) []table.Row {
			_, err := Import(t.Context(), store.Engine, source, registry)
			require.NoError(t, err)
			// The cluster deletes an object that the first import has yet to write.
			deleted := len(entries) - 2
			_, err = store.Engine.Cluster("/registry/").Write(t.Context(), table.Write{Key: entries[deleted].Key, Expect: table.AnyRevision, Delete: true})
			require.NoError(t, err)
			return slices.Delete(slices.Clone(entries), deleted, deleted+1)
		},
		"writes nothing more": func(store enginetest.Process) []table.Row {
			_, err := Import(t.Context(), store.Engine, other, ImportOptions{Prefix: "/registry/", Restart: true, Progress: progress.Silent{}})
			require.NoError(t, err)
			return entries[5:]
		},
	} {
		for _, step := range []hook{{phase: "writing"}, {phase: "writing", after: 1}, {phase: "verifying"}, {phase: "verifying", after: len(entries)}} {
			database := fakespanner.New(fakespanner.Config{})
			successor := storeOn(t, database)
			var want []table.Row
			var written []table.Change
			step.run = func() { want, written = takeOver(successor), database.Log() }
			_, err := Import(t.Context(), storeOn(t, database).Engine, source, ImportOptions{Prefix: "/registry/", Progress: &step})
			require.ErrorIs(t, err, engine.ErrTakenOver)
			require.ErrorContains(t, err, why)
			require.NotContains(t, err.Error(), "run it again")
			require.Len(t, database.Log(), len(written))
			require.Equal(t, want, append([]table.Row{}, stored(t, successor)...))
			requireNoWork(t, successor)
		}
	}
}

func TestSupersededDropSparesTheNextCluster(t *testing.T) {
	store, next := newFakeStore(t), cluster("/registry/", engine.BatchWrites+5)
	fill(t, store, next)
	err := Drop(t.Context(), store.Engine, planDrop(t, store), 0, &hook{phase: "deleting", after: 1, run: func() {
		require.NoError(t, Drop(t.Context(), store.Engine, planDrop(t, store), 0, progress.Silent{}))
		confirmed := registry
		confirmed.Confirm = func(string) error { return nil }
		_, err := Import(t.Context(), store.Engine, sourceOf(t, next), confirmed)
		require.NoError(t, err)
	}})
	require.ErrorIs(t, err, engine.ErrTakenOver)
	require.Equal(t, next, stored(t, store))
}

func TestFollowedImportIsNotFinishedFromAnotherSource(t *testing.T) {
	t.Parallel()
	// Both have etcd's default cluster ID, and the same keys, as two clusters do.
	fillWith := func(etcd *etcdtest.Server, value string, writes int) (last int64) {
		for i := range writes {
			last = etcd.Set(t, etcdtest.Numbered("/registry/", 8, 1)[i%8].Key, value)
		}
		return last
	}
	for name, writes := range map[string]int{"behind": 10, "level": 20, "ahead": 30, "compacted": 40} {
		t.Run(name, func(t *testing.T) {
			right, wrong, store := etcdtest.Start(t), etcdtest.Start(t), newFakeStore(t)
			require.Equal(t, etcdtest.OpenSource(t, right.URL).Cluster(), etcdtest.OpenSource(t, wrong.URL).Cluster())
			if last := fillWith(wrong, "wrong", writes); name == "compacted" {
				compact(t, wrong, last)
			}
			last := fillWith(right, "right", 20)
			f := follow(t, store, right.URL, registry)
			f.await(t, last)

			_, err := Import(t.Context(), store.Engine, etcdtest.OpenSource(t, wrong.URL), registry)
			require.ErrorIs(t, err, errAnotherSource)
			require.ErrorContains(t, err, "--restart")
			require.ErrorIs(t, follow(t, store, wrong.URL, registry).wait(), errAnotherSource)
			f.await(t, right.Set(t, "/registry/still", "followed"))
			require.Equal(t, heldBy(t, right.Client), stored(t, store))

			finish(t, store, wrong.URL, ImportOptions{Prefix: "/registry/", Restart: true, Progress: progress.Silent{}})
			require.Equal(t, heldBy(t, wrong.Client), stored(t, store))
		})
	}
}

func TestExportLeavesOutUnfinishedWork(t *testing.T) {
	store, whole := newFakeStore(t), sorted(cluster("/a/", 2), cluster("/z/", 3))
	fill(t, store, sorted(whole, cluster("/dropping/", 1)))
	store.Claim("/dropping/", engine.Dropping)
	interrupt(t, store, sourceOf(t, cluster("/registry/", engine.BatchWrites)))

	path := etcdtest.WriteFile(t, nil)
	result, err := Export(t.Context(), store.Engine, path, ExportOptions{Prefix: "/", Progress: progress.Silent{}})
	require.NoError(t, err)
	require.Equal(t, []string{"/dropping/", "/registry/"}, result.LeftOut)
	require.Equal(t, whole, etcdtest.Collect(t, etcdtest.OpenSnapshot(t, path), "/"))

	_, err = ExportTo(t.Context(), store.Engine, io.Discard, ExportOptions{Prefix: "/dropping/configmaps/", Progress: progress.Silent{}})
	require.ErrorContains(t, err, "`spannerstore drop --prefix /dropping/`")
}
