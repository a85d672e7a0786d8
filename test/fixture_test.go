package test

import (
	"crypto/aes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/value"
	encryptaes "k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/spannertest"
)

var writeFixture = flag.Bool("write-fixture", false, "add the fixture of the current schema version to testdata/")

// fixture is a whole database as one schema version wrote it. A fixture that has
// been released never changes: it stands for the databases that users have.
type fixture struct {
	DDL []string `json:"ddl"`
	// Rows have the columns that are not NULL, as Spanner sends them.
	Rows []map[string]string `json:"rows"`
	// Objects are what a list returns, once the short-lived one has expired.
	Objects []corev1.ConfigMap `json:"objects,omitempty"`
}

func fixturePath(version int) string {
	return filepath.Join("..", "testdata", fmt.Sprintf("schema-v%d.json", version))
}

func readFixture(t *testing.T, path string) *fixture {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err, "for a new schema version, run the test once with -write-fixture")
	f := &fixture{}
	require.NoError(t, json.Unmarshal(text, f))
	return f
}

func (f *fixture) write(t *testing.T, path string) {
	text, err := json.MarshalIndent(f, "", "  ")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, append(text, '\n'), 0o644))
}

func TestEverySchemaVersionStillOpens(t *testing.T) {
	if *writeFixture {
		recordFixture(t)
	}
	for version := 1; version <= schema.Version; version++ {
		t.Run(fmt.Sprint("v", version), func(t *testing.T) {
			old := readFixture(t, fixturePath(version))
			store, _ := openFixtureStore(t, old.restore(t))

			var list corev1.ConfigMapList
			all := storage.ListOptions{Recursive: true, Predicate: storage.Everything}
			ctx := t.Context()
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				list = corev1.ConfigMapList{}
				require.NoError(t, store.GetList(ctx, "/configmaps/", all, &list))
				assert.Equal(t, old.Objects, list.Items)
			}, time.Minute, 100*time.Millisecond)

			// The rows are in a new database, as after a native restore.
			first := old.Objects[0]
			exact := all
			exact.ResourceVersion, exact.ResourceVersionMatch = first.ResourceVersion, metav1.ResourceVersionMatchExact
			err := store.GetList(ctx, "/configmaps/", exact, &corev1.ConfigMapList{})
			require.True(t, apierrors.IsResourceExpired(err), "got %v", err)

			all.ResourceVersion = list.ResourceVersion
			changes, err := store.Watch(ctx, "/configmaps/", all)
			require.NoError(t, err)
			defer changes.Stop()
			require.NoError(t, store.Delete(ctx, "/configmaps/default/"+first.Name, &corev1.ConfigMap{},
				&storage.Preconditions{ResourceVersion: &first.ResourceVersion}, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{}))
			event := <-changes.ResultChan()
			require.Equal(t, watch.Deleted, event.Type)
			require.Equal(t, first.Data, event.Object.(*corev1.ConfigMap).Data)
		})
	}
}

// openFixtureStore upgrades the schema, and returns a store of ConfigMaps in
// protobuf under AES-GCM, which ties each value to its key.
func openFixtureStore(t *testing.T, name string) (storage.Interface, *spannerstore.Backend) {
	t.Helper()
	backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: name, CreateSchema: true})
	require.NoError(t, err)
	t.Cleanup(backend.Close)
	block, err := aes.NewCipher([]byte("the fixture key."))
	require.NoError(t, err)
	gcm, err := encryptaes.NewGCMTransformer(block)
	require.NoError(t, err)
	serializer := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	config := storagebackend.Config{
		Prefix:      "/registry",
		Codec:       scheme.Codecs.CodecForVersions(serializer, serializer, corev1.SchemeGroupVersion, corev1.SchemeGroupVersion),
		Transformer: value.NewPrefixTransformers(nil, value.PrefixTransformer{Prefix: []byte("k8s:enc:aesgcm:v1:fixture:"), Transformer: gcm}),
	}
	store, destroy, err := backend.Create(*config.ForResource(corev1.Resource("configmaps")),
		func() runtime.Object { return &corev1.ConfigMap{} }, func() runtime.Object { return &corev1.ConfigMapList{} }, "/configmaps")
	require.NoError(t, err)
	t.Cleanup(destroy)
	return store, backend
}

// restore loads the fixture into a new database, with none of this library's code for rows.
func (f *fixture) restore(t *testing.T) string {
	t.Helper()
	name, err := spannerdb.ParseName(spannertest.DatabaseName(t))
	require.NoError(t, err)
	require.NoError(t, spannerdb.CreateDatabase(t.Context(), name))
	admin, err := database.NewDatabaseAdminClient(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	operation, err := admin.UpdateDatabaseDdl(t.Context(), &databasepb.UpdateDatabaseDdlRequest{Database: name.String(), Statements: f.DDL})
	require.NoError(t, err)
	require.NoError(t, operation.Wait(t.Context()))

	var inserts []*spanner.Mutation
	for _, row := range f.Rows {
		cells := map[string]any{}
		for column, cell := range row {
			cells[column] = cell
		}
		inserts = append(inserts, spanner.InsertMap("spannerstore_objects", cells))
	}
	client, err := spannerdb.Dial(t.Context(), name)
	require.NoError(t, err)
	defer client.Close()
	_, err = client.Spanner.Apply(t.Context(), inserts)
	require.NoError(t, err)
	return name.String()
}

func recordFixture(t *testing.T) {
	require.NoFileExists(t, fixturePath(schema.Version))
	name, err := spannerdb.ParseName(spannertest.NewDatabase(t))
	require.NoError(t, err)
	store, backend := openFixtureStore(t, name.String())
	create := func(name string, ttl time.Duration) (created corev1.ConfigMap) {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}, Data: map[string]string{"about": name}}
		require.NoError(t, store.Create(t.Context(), "/configmaps/default/"+name, object, &created, uint64(ttl.Seconds())))
		return created
	}
	recorded := fixture{DDL: schema.Statements(), Objects: []corev1.ConfigMap{
		create("lasting", 0),
		create("long-lived", 90*365*24*time.Hour),
	}}
	current, err := store.GetCurrentResourceVersion(t.Context())
	require.NoError(t, err)
	require.NoError(t, backend.Compact(t.Context(), int64(current)))
	create("short-lived", 2*time.Second)
	stats, err := store.Stats(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 3, stats.ObjectCount)
	backend.Close()
	recorded.Rows = dumpRows(t, name.String(), spanner.StrongRead())
	recorded.write(t, fixturePath(schema.Version))
}

func dumpRows(t *testing.T, database string, at spanner.TimestampBound) (rows []map[string]string) {
	name, err := spannerdb.ParseName(database)
	require.NoError(t, err)
	client, err := spannerdb.Dial(t.Context(), name)
	require.NoError(t, err)
	defer client.Close()
	query := spanner.NewStatement("SELECT * FROM spannerstore_objects ORDER BY key")
	require.NoError(t, client.Spanner.Single().WithTimestampBound(at).Query(t.Context(), query).Do(func(row *spanner.Row) error {
		cells := map[string]string{}
		for i, column := range row.ColumnNames() {
			if cell, ok := row.ColumnValue(i).AsInterface().(string); ok {
				cells[column] = cell
			}
		}
		rows = append(rows, cells)
		return nil
	}))
	return rows
}
