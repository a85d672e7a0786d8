package main

import (
	"context"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/spannerstore/spannerstore/spannertest"
)

const patience = 2 * time.Minute

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

// start runs a server until stop, and returns a client once it is ready.
func start(t *testing.T, database string) (client *rest.RESTClient, stop func()) {
	t.Helper()
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, free.Close())
	_, port, err := net.SplitHostPort(free.Addr().String())
	require.NoError(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	var server sync.WaitGroup
	server.Go(func() {
		assert.NoError(t, run(ctx, []string{"--secure-port=" + port, "--storage-backend=spanner", "--spanner-database=" + database, "--spanner-create-schema"}))
	})
	stop = func() {
		cancel()
		server.Wait()
	}
	t.Cleanup(stop)

	client, err = rest.RESTClientFor(&rest.Config{
		Host:            "https://" + free.Addr().String(),
		APIPath:         "/apis",
		TLSClientConfig: rest.TLSClientConfig{Insecure: true},
		ContentConfig:   rest.ContentConfig{GroupVersion: &groupVersion, NegotiatedSerializer: codecs.WithoutConversion()},
		QPS:             -1,
	})
	require.NoError(t, err)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.NoError(t, client.Get().AbsPath("/readyz/spanner-readiness").Do(ctx).Error())
		assert.NoError(t, client.Get().AbsPath("/readyz").Do(ctx).Error())
	}, patience, 100*time.Millisecond)
	return client, stop
}

func TestNoteOutlivesItsServer(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	database := spannertest.DatabaseName(t)

	first, stopFirst := start(t, database)
	var created Note
	note := &Note{ObjectMeta: metav1.ObjectMeta{Name: "hello"}, Text: "kept in Spanner"}
	require.NoError(t, first.Post().Resource("notes").Body(note).Do(ctx).Into(&created))
	require.NotEmpty(t, created.ManagedFields)
	stopFirst()

	second, _ := start(t, database)
	var list NoteList
	require.NoError(t, second.Get().Resource("notes").Do(ctx).Into(&list))
	require.Len(t, list.Items, 1)
	require.Equal(t, created.ObjectMeta, list.Items[0].ObjectMeta)
	require.Equal(t, note.Text, list.Items[0].Text)

	changes, err := second.Get().Resource("notes").Param("watch", "true").Param("resourceVersion", list.ResourceVersion).Watch(ctx)
	require.NoError(t, err)
	defer changes.Stop()
	require.NoError(t, second.Delete().Resource("notes").Name("hello").Do(ctx).Error())
	require.Equal(t, watch.Deleted, (<-changes.ResultChan()).Type)
}
