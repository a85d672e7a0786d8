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
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestNoGoroutineOutlivesClose(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode PollerMode, _ tuning) {
		database := spannertest.NewDatabase(t)
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		backend, err := Open(t.Context(), Config{Database: database, Poller: mode, CreateSchema: true})
		require.NoError(t, err)
		defer backend.Close()
		s := podStore(t, backend)
		opts := everything("")
		opts.ProgressNotify = true
		read, unread := watchPods(t, s, opts), watchPods(t, s, everything("1"))
		for i := range 3 * resultBuffer {
			created := create(t, s, numberedName(i), "")
			for event := nextEvent(t, read); revisionOf(event.Object) < revisionOf(created); {
				event = nextEvent(t, read)
			}
		}
		eventually(t, "a watcher is blocked", func() bool { return len(unread.ResultChan()) == resultBuffer })

		backend.Close()
		require.ErrorContains(t, s.Create(t.Context(), podKey("late"), pod("late", ""), nil, 0), "closed")
		_, err = s.Watch(t.Context(), "/pods/", everything("1"))
		require.ErrorContains(t, err, "closed")
		require.ErrorContains(t, s.ReadinessCheck(), "closed")
	})
}

func TestDestroyEndsOnlyThatStoresWatches(t *testing.T) {
	backend := openBackend(t, Config{}, tuning{})
	config := storagebackend.Config{Prefix: "/registry", Codec: podCodec}
	destroyed, destroy, err := backend.Create(*config.ForResource(pods), newPod, newPodList, "/pods/")
	require.NoError(t, err)
	kept := podStore(t, backend)
	ending, lasting := watchPods(t, destroyed, everything("1")), watchPods(t, kept, everything("1"))

	destroy()
	requireEnd(t, ending, http.StatusServiceUnavailable)
	requireEvent(t, lasting, watch.Added, create(t, kept, "a", ""))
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
	s := podStore(t, openBackend(t, Config{Database: database}, tuning{}))
	w := watchPods(t, s, everything("1"))
	// Under another name, the backend would take the database for a restored one, and end the watch.
	pasted := podStore(t, openBackend(t, Config{Database: " //spanner.googleapis.com/" + database + "/\n"}, tuning{}))
	requireEvent(t, w, watch.Added, create(t, pasted, "a", ""))
}

func TestRestoredDatabaseMakesEveryClientListAgain(t *testing.T) {
	original := openBackend(t, Config{}, tuning{})
	s := podStore(t, original)
	saved := create(t, s, "saved", "")
	restoredName := copyDatabase(t, original)
	// Clients hold a revision from after the backup, which the restored data never reached.
	lost := create(t, s, "lost", "")

	restored := podStore(t, openBackend(t, Config{Database: restoredName}, tuning{}))
	for _, held := range []*example.Pod{saved, lost} {
		requireEnd(t, watchPods(t, restored, everything(held.ResourceVersion)), http.StatusGone)
		exact := everything(held.ResourceVersion)
		exact.ResourceVersionMatch = metav1.ResourceVersionMatchExact
		err := restored.GetList(t.Context(), "/pods/", exact, &example.PodList{})
		require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
	}
	list := listPods(t, restored)
	require.Equal(t, []example.Pod{*saved}, list.Items)

	// Only the first server to start does so.
	w := watchPods(t, restored, everything(list.ResourceVersion))
	second := podStore(t, openBackend(t, Config{Database: restoredName}, tuning{}))
	requireEvent(t, w, watch.Added, create(t, second, "new", ""))
}

// copyDatabase does what a native restore does, which the emulator lacks: the same
// rows in a new database, without the change stream's records.
func copyDatabase(t *testing.T, from *Backend) string {
	var mutations []*spanner.Mutation
	rows := from.spanner.Spanner.Single().Query(t.Context(), spanner.NewStatement("SELECT * FROM "+schema.Table))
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
