package test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	storagetesting "k8s.io/apiserver/pkg/storage/testing"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// Upstream's three storage benchmarks run on this store and on upstream's etcd3
// store. That etcd is in this process, and like the emulator it never waits for a disk.

func BenchmarkUpstreamWrites(b *testing.B) {
	onBothStores(b, func(b *testing.B, s filledStore) {
		storagetesting.RunBenchmarkWriteThroughput(b.Context(), b, s.Interface, s.data, false, nil)
	})
}

func BenchmarkUpstreamLists(b *testing.B) {
	onBothStores(b, func(b *testing.B, s filledStore) {
		storagetesting.RunBenchmarkStoreList(b.Context(), b, s, s.data, false)
	})
}

func BenchmarkUpstreamStats(b *testing.B) {
	onBothStores(b, func(b *testing.B, s filledStore) {
		// Under a benchmark of its own, the store is filled only once.
		b.Run("count", func(b *testing.B) { storagetesting.RunBenchmarkStoreStats(b.Context(), b, s.Interface) })
	})
}

func onBothStores(b *testing.B, run func(*testing.B, filledStore)) {
	const podsInNamespace, podsOnNode = 50, 25
	for _, size := range []int{500, 5_000} {
		data := storagetesting.PrepareBenchmarkData(size/podsInNamespace, podsInNamespace, size/podsOnNode)
		b.Run(fmt.Sprintf("pods=%d/spanner", size), func(b *testing.B) {
			testkit.UseOwnEmulator(b)
			run(b, fillStore(b, open(b, spannerstore.Config{}, tuning.Tuning{}), data))
		})
		b.Run(fmt.Sprintf("pods=%d/etcd3", size), func(b *testing.B) {
			run(b, fillStore(b, pods.Etcd3Store(b, etcdtest.Start(b), *storagebackend.NewDefaultConfig("/registry", pods.Codec)), data))
		})
	}
}

// filledStore has upstream's pods. The list benchmark takes the nth write to
// have revision n+1, as in a new etcd, so lists translate that number.
type filledStore struct {
	storage.Interface
	data      storagetesting.BenchmarkData
	revisions []revision.Revision
}

func fillStore(b *testing.B, s storage.Interface, data storagetesting.BenchmarkData) filledStore {
	revisions := make([]revision.Revision, len(data.Pods))
	var writers errgroup.Group
	writers.SetLimit(2 * revision.Slots)
	for i, pod := range data.Pods {
		writers.Go(func() error {
			created := &example.Pod{}
			err := s.Create(b.Context(), data.PodKeys[i], pod, created, 0)
			revisions[i] = pods.RevisionOf(created)
			return err
		})
	}
	require.NoError(b, writers.Wait())
	slices.Sort(revisions)
	return filledStore{Interface: s, data: data, revisions: revisions}
}

func (s filledStore) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	if number, err := strconv.Atoi(opts.ResourceVersion); err == nil {
		opts.ResourceVersion = fmt.Sprint(s.revisions[number-2])
	}
	return s.Interface.GetList(ctx, key, opts, list)
}
