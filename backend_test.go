package spannerstore

import (
	"net/http"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestNoGoroutineOutlivesClose(t *testing.T) {
	for _, mode := range []PollerMode{PollerWindow, PollerFollow} {
		t.Run(string(mode), func(t *testing.T) {
			database := spannertest.NewDatabase(t)
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			backend, err := Open(t.Context(), Config{Database: database, Poller: mode, CreateSchema: true})
			require.NoError(t, err)
			defer backend.Close()
			s := podStore(t, backend)
			opts := pods.Everything("")
			opts.ProgressNotify = true
			read, unread := pods.Watch(t, s, opts), pods.Watch(t, s, pods.Everything("1"))
			for i := range 3 * resultBuffer {
				created := pods.Create(t, s, pods.NumberedName(i), "")
				for event := pods.NextEvent(t, read); pods.RevisionOf(event.Object) < pods.RevisionOf(created); {
					event = pods.NextEvent(t, read)
				}
			}
			testkit.Eventually(t, "a watcher is blocked", func() bool { return len(unread.ResultChan()) == resultBuffer })

			backend.Close()
			require.ErrorContains(t, s.Create(t.Context(), pods.Key("late"), pods.Pod("late", ""), nil, 0), "closed")
			_, err = s.Watch(t.Context(), "/pods/", pods.Everything("1"))
			require.ErrorContains(t, err, "closed")
			require.ErrorContains(t, s.ReadinessCheck(), "closed")
		})
	}
}

func TestDestroyEndsOnlyThatStoresWatches(t *testing.T) {
	backend := openBackend(t, Config{}, tuning.Tuning{})
	config := storagebackend.Config{Prefix: "/registry", Codec: pods.Codec}
	destroyed, destroy, err := backend.Create(*config.ForResource(pods.Resource), pods.New, pods.NewList, "/pods/")
	require.NoError(t, err)
	kept := podStore(t, backend)
	ending, lasting := pods.Watch(t, destroyed, pods.Everything("1")), pods.Watch(t, kept, pods.Everything("1"))

	destroy()
	pods.RequireEnd(t, ending, http.StatusServiceUnavailable)
	pods.RequireEvent(t, lasting, watch.Added, pods.Create(t, kept, "a", ""))
}

func TestOpenNamesWhatIsWrongAndLeavesNothing(t *testing.T) {
	existing, missing := spannertest.NewDatabase(t), spannertest.DatabaseName(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for message, config := range map[string]Config{
		"projects/PROJECT/instances/INSTANCE/databases/DATABASE": {Database: "my-database"},
		missing + " does not exist":                              {Database: missing},
		`unknown poller mode "tail"`:                             {Database: existing, Poller: "tail"},
		"must not be negative":                                   {Database: existing, CompactionInterval: -time.Second},
	} {
		_, err := Open(t.Context(), config)
		require.ErrorContains(t, err, message)
	}
}

func TestPastedNameIsTheSameDatabase(t *testing.T) {
	database := spannertest.NewDatabase(t)
	s := podStore(t, openBackend(t, Config{Database: database}, tuning.Tuning{}))
	w := pods.Watch(t, s, pods.Everything("1"))
	// Under another name, the backend would take the database for a restored one, and end the watch.
	pasted := podStore(t, openBackend(t, Config{Database: " //spanner.googleapis.com/" + database + "/\n"}, tuning.Tuning{}))
	pods.RequireEvent(t, w, watch.Added, pods.Create(t, pasted, "a", ""))
}

func TestRestoredDatabaseMakesEveryClientListAgain(t *testing.T) {
	original := openBackend(t, Config{}, tuning.Tuning{})
	s := podStore(t, original)
	saved := pods.Create(t, s, "saved", "")
	restoredName := copyDatabase(t, original)
	// Clients have a revision from after the backup, which the restored data never reached.
	lost := pods.Create(t, s, "lost", "")

	restored := podStore(t, openBackend(t, Config{Database: restoredName}, tuning.Tuning{}))
	for _, known := range []*example.Pod{saved, lost} {
		pods.RequireEnd(t, pods.Watch(t, restored, pods.Everything(known.ResourceVersion)), http.StatusGone)
		exact := pods.Everything(known.ResourceVersion)
		exact.ResourceVersionMatch = metav1.ResourceVersionMatchExact
		err := restored.GetList(t.Context(), "/pods/", exact, &example.PodList{})
		require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
	}
	list := pods.List(t, restored)
	require.Equal(t, []example.Pod{*saved}, list.Items)

	// Only the first server to start does so.
	w := pods.Watch(t, restored, pods.Everything(list.ResourceVersion))
	second := podStore(t, openBackend(t, Config{Database: restoredName}, tuning.Tuning{}))
	pods.RequireEvent(t, w, watch.Added, pods.Create(t, second, "new", ""))
}

// copyDatabase does what a native restore does, which the emulator lacks: the same
// rows in a new database, without the change stream's records.
func copyDatabase(t *testing.T, from *Backend) string {
	var mutations []*spanner.Mutation
	rows := from.kv().Client().(*spannerdb.Client).Spanner.Single().Query(t.Context(), spanner.NewStatement("SELECT * FROM "+schema.Table))
	require.NoError(t, rows.Do(func(row *spanner.Row) error {
		values := make([]any, row.Size())
		for i := range values {
			values[i] = spanner.GenericColumnValue{Type: row.ColumnType(i), Value: row.ColumnValue(i)}
		}
		mutations = append(mutations, spanner.Insert(schema.Table, row.ColumnNames(), values))
		return nil
	}))
	name := spannertest.NewDatabase(t)
	client, err := spanner.NewClient(t.Context(), name)
	require.NoError(t, err)
	defer client.Close()
	_, err = client.Apply(t.Context(), mutations)
	require.NoError(t, err)
	return name
}
