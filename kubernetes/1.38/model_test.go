package kubernetes138

import (
	"context"
	"errors"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/spannertest"
)

const prefix = "/registry"

func TestMain(m *testing.M) { os.Exit(spannertest.Run(m)) }

func openBackend(t *testing.T) *spannerstore.Backend {
	backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: spannertest.NewDatabase(t)})
	require.NoError(t, err)
	t.Cleanup(backend.Close)
	return backend
}

// reworded changes the prose of one error, which the model compares word for word. Its code and token stay.
type reworded struct {
	storage.Interface
	expiredToken string
}

func (r reworded) GetList(ctx context.Context, key string, opts storage.ListOptions, out runtime.Object) error {
	err := r.Interface.GetList(ctx, key, opts, out)
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && status.ErrStatus.Continue != "" {
		status.ErrStatus.Message = r.expiredToken
	}
	return err
}

func modelsWordsForAnExpiredToken(t *testing.T) string {
	compacted := correctness.NewEmptyModel(prefix, pods.New, pods.NewList, storage.APIObjectVersioner{})
	compacted.ResourceVersion, compacted.CompactResourceVersion = 2, 2
	token, err := storage.EncodeContinue("/pods/a", "/pods/", 1)
	require.NoError(t, err)
	opts := pods.Everything("")
	opts.Predicate.Continue = token
	err = correctness.NewStorage(compacted).GetList(t.Context(), "/pods/", opts, pods.NewList())
	require.True(t, apierrors.IsResourceExpired(err), "got %v", err)
	return err.Error()
}

// The model counts revisions one by one, so it gets them renumbered.
func TestUpstreamModel(t *testing.T) {
	for _, layer := range []string{"store", "cacher"} {
		t.Run(layer, func(t *testing.T) {
			backend := openBackend(t)
			renumbered := pods.NewRenumbered(t, pods.NewStore(t, backend, prefix))
			renumbered.Prefix = prefix
			var tested storage.Interface = renumbered
			if layer == "cacher" {
				tested = pods.NewCache(t, renumbered, pods.Codec, pods.CacheOptions{})
			}
			tested = reworded{tested, modelsWordsForAnExpiredToken(t)}
			compact := func(ctx context.Context, t *testing.T, resourceVersion string) {
				floor, err := strconv.ParseInt(resourceVersion, 10, 64)
				require.NoError(t, err)
				require.NoError(t, backend.Compact(ctx, renumbered.Real(floor)))
				_, err = renumbered.GetCurrentResourceVersion(ctx)
				require.NoError(t, err)
				testkit.Eventually(t, "the floor is seen", func() bool { return tested.CompactRevision() >= floor })
			}
			keyOf := func(object runtime.Object) (string, error) { return storage.NamespaceKeyFunc("/pods/", object) }
			correctness.RunTestCorrectness(t.Context(), t, tested, prefix, keyOf, compact)
		})
	}
}
