package spannerstore

import (
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/spannertest"
)

// podOfSize is stored as exactly size bytes.
func podOfSize(t *testing.T, s *store, size int) *example.Pod {
	sample, err := s.codec.encode(pod("large", strings.Repeat("x", size-1000)))
	require.NoError(t, err)
	return pod("large", strings.Repeat("x", size-1000+size-len(sample)))
}

func keyOfLength(s *store, length int) string {
	return podKey(strings.Repeat("k", length-len(s.codec.pathPrefix+podKey(""))))
}

func TestLargestKeyAndValueReachAnotherBackend(t *testing.T) {
	database := spannertest.NewDatabase(t)
	writer, reader := podStore(t, openBackend(t, Config{Database: database}, tuning{})), podStore(t, openBackend(t, Config{Database: database}, tuning{}))
	w := watchPods(t, reader, everything(listPods(t, reader).ResourceVersion))

	key, created := keyOfLength(writer, MaxKeyBytes), &example.Pod{}
	// With a TTL, the key has to fit the expiry index too.
	require.NoError(t, writer.Create(t.Context(), key, podOfSize(t, writer, MaxValueBytes), created, 3600))
	row, err := reader.backend.kv.Get(t.Context(), writer.codec.pathPrefix+key)
	require.NoError(t, err)
	require.Equal(t, []int{MaxKeyBytes, MaxValueBytes}, []int{len(row.Key), len(row.Value)})
	requireEvent(t, w, watch.Added, created)

	last := create(t, writer, "z", "")
	opts, page := everything(""), &example.PodList{}
	opts.Predicate.Limit = 1
	require.NoError(t, reader.GetList(t.Context(), "/pods/", opts, page))
	opts.Predicate.Continue, page = page.Continue, &example.PodList{}
	require.NoError(t, reader.GetList(t.Context(), "/pods/", opts, page), "the token starts after the longest key")
	require.Equal(t, []example.Pod{*last}, page.Items)
}

func TestOversizedWritesAreRefusedAndHarmNoOther(t *testing.T) {
	s := podStore(t, openBackend(t, Config{}, tuning{}))
	kept := create(t, s, "kept", "")
	longKey, large := keyOfLength(s, MaxKeyBytes+1), podOfSize(t, s, MaxValueBytes+1)

	var neighbours sync.WaitGroup
	for i := range 20 {
		neighbours.Go(func() {
			assert.NoError(t, s.Create(t.Context(), podKey(numberedName(i)), pod(numberedName(i), ""), nil, 0))
		})
	}
	err := s.Create(t.Context(), longKey, pod("long", ""), nil, 0)
	assert.True(t, apierrors.IsBadRequest(err), "got %v", err)
	assert.ErrorContains(t, err, "8000 bytes")
	err = s.Create(t.Context(), podKey("large"), large, nil, 0)
	assert.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
	err = s.GuaranteedUpdate(t.Context(), podKey("kept"), &example.Pod{}, false, nil, replaceWith(large, 0), nil)
	assert.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
	err = s.Get(t.Context(), keyOfLength(s, 10*MaxKeyBytes), storage.GetOptions{}, &example.Pod{})
	assert.True(t, storage.IsNotFound(err), "got %v", err)
	neighbours.Wait()

	items := listPods(t, s).Items
	require.Len(t, items, 21)
	require.Equal(t, *kept, items[0])
}
