package spannerstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/component-base/featuregate"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestUpstreamStoreSuite(t *testing.T) { runSuite(t, storeCases) }

var withoutSizes = map[featuregate.Feature]bool{features.SizeBasedListCostEstimate: false}

var storeCases = []suiteCase{
	{name: "CreateWithTTL", on: onBoth, run: plainly(suite.RunTestCreateWithTTL)},
	{name: "CreateWithKeyExist", on: onBoth, run: plainly(suite.RunTestCreateWithKeyExist)},
	{name: "UnconditionalDelete", on: onBoth, run: plainly(suite.RunTestUnconditionalDelete)},
	{name: "ConditionalDelete", on: onBoth, run: plainly(suite.RunTestConditionalDelete)},
	{name: "DeleteWithSuggestion", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestion)},
	{name: "DeleteWithSuggestionAndConflict", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestionAndConflict)},
	{name: "DeleteWithConflict", on: onBoth, run: plainly(suite.RunTestDeleteWithConflict)},
	{name: "DeleteWithSuggestionOfDeletedObject", on: onBoth, run: plainly(suite.RunTestDeleteWithSuggestionOfDeletedObject)},
	{name: "ValidateDeletionWithSuggestion", on: onBoth, run: plainly(suite.RunTestValidateDeletionWithSuggestion)},
	{name: "ValidateDeletionWithOnlySuggestionValid", on: onBoth, run: plainly(suite.RunTestValidateDeletionWithOnlySuggestionValid)},
	{name: "PreconditionalDeleteWithSuggestion", on: onBoth, run: plainly(suite.RunTestPreconditionalDeleteWithSuggestion)},
	{name: "PreconditionalDeleteWithOnlySuggestionPass", on: onBoth, run: plainly(suite.RunTestPreconditionalDeleteWithOnlySuggestionPass)},
	{name: "GetListRecursivePrefix", on: onBoth, run: plainly(suite.RunTestGetListRecursivePrefix)},
	{name: "GuaranteedUpdateWithTTL", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithTTL)},
	{name: "GuaranteedUpdateWithConflict", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithConflict)},
	{name: "GuaranteedUpdateWithSuggestionAndConflict", on: onBoth, run: plainly(suite.RunTestGuaranteedUpdateWithSuggestionAndConflict)},
	{name: "ListPaging", on: onBoth, run: plainly(suite.RunTestListPaging)},
	{name: "NamespaceScopedList", on: onBoth, run: plainly(suite.RunTestNamespaceScopedList)},
	{name: "KeySchema", on: onBoth, clusterScoped: true, run: plainly(suite.RunTestKeySchema)},
	{name: "ListResourceVersionMatch", on: onStore, run: transforming(suite.RunTestListResourceVersionMatch)},
	{name: "GuaranteedUpdateChecksStoredData", on: onStore, json: true, run: transforming(suite.RunTestGuaranteedUpdateChecksStoredData)},
	// Upstream runs this one on a store without its handling of corrupt objects.
	{name: "TransformationFailure", on: onStore, gates: withoutCorruptionReports, run: transforming(suite.RunTestTransformationFailure)},
	{name: "Create", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestCreate(ctx, t, f, f.checkStored)
	}},
	{name: "GuaranteedUpdate", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGuaranteedUpdate(ctx, t, f, f.checkStored)
	}},
	{name: "DeleteWithConflictAndMissingExpectedTransformOrDecodeError", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(ctx, t, f, f.failTransformer())
	}},
	{name: "DeleteExpectedTransformOrDecodeError/transformer", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, f, f.failTransformer())
	}},
	{name: "DeleteExpectedTransformOrDecodeError/codec", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, f, f.codec.broken.Store)
	}},
	{name: "DeleteWithSuggestionAndMissingExpectedTransformOrDecodeError", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(ctx, t, f)
	}},
	{name: "List", on: onStore, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestList(ctx, t, f, f.compact, false, nil)
	}},
	{name: "List", on: onCacher, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestList(ctx, t, f, f.compact, true, f.cache.Recorder)
	}},
	{name: "ConsistentList", on: onBoth, consecutive: true, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestConsistentList(ctx, t, f, f.increaseRevision, f.cache != nil, true, f.cache != nil)
	}},
	{name: "GetListNonRecursive", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListNonRecursive(ctx, t, f.increaseRevision, f)
	}},
	{name: "GetListWithErrorAggregation", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListWithErrorAggregation(ctx, t, f, errBitsFlipped)
	}},
	{name: "GetListWithoutErrorAggregation", on: onStore, gates: withoutCorruptionReports, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestGetListWithoutErrorAggregation(ctx, t, f, errBitsFlipped)
	}},
	{name: "ListContinuation", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListContinuation(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListPaginationRareObject", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListPaginationRareObject(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListContinuationWithFilter", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListContinuationWithFilter(ctx, t, f, f.checkDecrypted)
	}},
	{name: "ListInconsistentContinuation", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestListInconsistentContinuation(ctx, t, f, f.compact)
	}},
	{name: "CompactRevision", on: onBoth, consecutive: pods.Minor >= 38, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestCompactRevision(ctx, t, f, f.increaseRevision, f.compact)
	}},
	{name: "Stats/count", on: onBoth, gates: withoutSizes, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, false)
	}},
	{name: "Stats/size", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		require.NoError(t, f.EnableResourceSizeEstimation(f.listKeys))
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, true)
	}},
	{name: "Stats/size", on: onCacher, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestStats(ctx, t, f, f.codec, f.prefixer, true)
	}},
}

// podOfSize is stored as exactly size bytes.
func podOfSize(t *testing.T, s *store, size int) *example.Pod {
	sample, err := s.codec.encode(pods.Pod("large", strings.Repeat("x", size-1000)))
	require.NoError(t, err)
	return pods.Pod("large", strings.Repeat("x", size-1000+size-len(sample)))
}

func keyOfLength(s *store, length int) string {
	return pods.Key(strings.Repeat("k", length-len(s.codec.pathPrefix+pods.Key(""))))
}

func TestLargestKeyAndValueReachAnotherBackend(t *testing.T) {
	database := spannertest.NewDatabase(t)
	writer, reader := podStore(t, openBackend(t, Config{Database: database}, tuning.Tuning{})), podStore(t, openBackend(t, Config{Database: database}, tuning.Tuning{}))
	w := pods.Watch(t, reader, pods.Everything(pods.List(t, reader).ResourceVersion))

	key, created := keyOfLength(writer, MaxKeyBytes), &example.Pod{}
	// With a TTL, the key has to fit the expiry index too.
	require.NoError(t, writer.Create(t.Context(), key, podOfSize(t, writer, MaxValueBytes), created, 3600))
	row, err := reader.backend.kv().Get(t.Context(), writer.codec.pathPrefix+key)
	require.NoError(t, err)
	require.Equal(t, []int{MaxKeyBytes, MaxValueBytes}, []int{len(row.Key), len(row.Value)})
	pods.RequireEvent(t, w, watch.Added, created)

	last := pods.Create(t, writer, "z", "")
	opts, page := pods.Everything(""), &example.PodList{}
	opts.Predicate.Limit = 1
	require.NoError(t, reader.GetList(t.Context(), "/pods/", opts, page))
	opts.Predicate.Continue, page = page.Continue, &example.PodList{}
	require.NoError(t, reader.GetList(t.Context(), "/pods/", opts, page), "the token starts after the longest key")
	require.Equal(t, []example.Pod{*last}, page.Items)
}

func TestOversizedWritesAreRefusedAndHarmNoOther(t *testing.T) {
	s := podStore(t, openBackend(t, Config{}, tuning.Tuning{}))
	kept := pods.Create(t, s, "kept", "")
	longKey, large := keyOfLength(s, MaxKeyBytes+1), podOfSize(t, s, MaxValueBytes+1)

	var neighbours sync.WaitGroup
	for i := range 20 {
		neighbours.Go(func() {
			assert.NoError(t, s.Create(t.Context(), pods.Key(pods.NumberedName(i)), pods.Pod(pods.NumberedName(i), ""), nil, 0))
		})
	}
	err := s.Create(t.Context(), longKey, pods.Pod("long", ""), nil, 0)
	assert.True(t, apierrors.IsBadRequest(err), "got %v", err)
	assert.ErrorContains(t, err, "8000 bytes")
	err = s.Create(t.Context(), pods.Key("large"), large, nil, 0)
	assert.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
	err = s.GuaranteedUpdate(t.Context(), pods.Key("kept"), &example.Pod{}, false, nil, pods.ReplaceWith(large, 0), nil)
	assert.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
	err = s.Get(t.Context(), keyOfLength(s, 10*MaxKeyBytes), storage.GetOptions{}, &example.Pod{})
	assert.True(t, storage.IsNotFound(err), "got %v", err)
	neighbours.Wait()

	items := pods.List(t, s).Items
	require.Len(t, items, 21)
	require.Equal(t, *kept, items[0])
}

// fuzzEpoch is about the first revision in a bubble, whose clock starts in 2000.
const fuzzEpoch = 946684800_000000_000

// isForeign reports whether rev is from before the database's first commit, and so from another store.
func isForeign(rev, origin revision.Revision) bool { return rev > 1 && rev < origin }

// withThreePods runs check on a backend that started after three pods were
// created, beside objects of other resources. No call may take a virtual minute.
func withThreePods(t *testing.T, check func(context.Context, *testing.T, *store, []example.Pod, revision.Revision)) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		fake := fakespanner.New(fakespanner.Config{Seed: 1})
		start := func(name string) *store {
			return newStore(t, openOn(t, fake.Connect(name)), storagebackend.Config{}, "/pods/", Hooks{})
		}
		first := start("first")
		var created []example.Pod
		for _, name := range []string{"a", "b", "c"} {
			created = append(created, *pods.Create(t, first, name, ""))
		}
		for _, resource := range []string{"/podr/", "/pods0/"} {
			other := newStore(t, first.backend, storagebackend.Config{}, resource, Hooks{})
			require.NoError(t, other.Create(t.Context(), resource+"other", pods.Pod("other", ""), nil, 0))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		check(ctx, t, start("later"), created, fake.LastWritten(table.OriginKey))
		require.NoError(t, ctx.Err(), "a call blocked")
	})
}

func upTo(created []example.Pod, rev revision.Revision) []example.Pod {
	return slices.DeleteFunc(slices.Clone(created), func(pod example.Pod) bool { return pods.RevisionOf(&pod) > rev })
}

func FuzzResourceVersion(f *testing.F) {
	for _, seed := range []string{"", "0", "00", "1", "999", "1000", "-1", "1e3", " 5", "\xff", "18446744073709551615", "99999999999999999999"} {
		f.Add(seed)
	}
	for _, seed := range []int64{fuzzEpoch, fuzzEpoch + 2500, fuzzEpoch + 4999, math.MaxInt64} {
		f.Add(fmt.Sprint(seed))
	}
	f.Fuzz(func(t *testing.T, resourceVersion string) {
		withThreePods(t, func(ctx context.Context, t *testing.T, s *store, created []example.Pod, origin revision.Revision) {
			exact, list := pods.Everything(resourceVersion), &example.PodList{}
			exact.ResourceVersionMatch = metav1.ResourceVersionMatchExact
			getErr := s.Get(ctx, pods.Key("a"), storage.GetOptions{ResourceVersion: resourceVersion}, &example.Pod{})
			listErr := s.GetList(ctx, "/pods/", exact, list)
			w, watchErr := s.Watch(ctx, "/pods/", pods.Everything(resourceVersion))

			number, malformed := strconv.ParseUint(cmp.Or(resourceVersion, "0"), 10, 64)
			if malformed != nil {
				isMalformedGet := map[int]func(error) bool{37: apierrors.IsBadRequest, 38: storage.IsInvalidError}[pods.Minor]
				require.True(t, isMalformedGet(getErr), "got %v", getErr)
				require.True(t, apierrors.IsBadRequest(listErr), "got %v", listErr)
				require.True(t, storage.IsInvalidError(watchErr), "got %v", watchErr)
				return
			}
			asked := revision.Revision(min(number, math.MaxInt64))
			if isForeign(asked, origin) {
				require.NoError(t, errors.Join(getErr, watchErr))
				require.True(t, apierrors.IsResourceExpired(listErr), "got %v", listErr)
				pods.RequireEnd(t, w, http.StatusGone)
				return
			}
			if asked > pods.RevisionOf(pods.List(t, s)) {
				require.True(t, storage.IsTooLargeResourceVersion(getErr), "got %v", getErr)
				require.True(t, storage.IsTooLargeResourceVersion(listErr), "got %v", listErr)
			} else {
				require.NoError(t, errors.Join(getErr, listErr))
				// Zero stands for the current revision.
				require.Equal(t, upTo(created, cmp.Or(asked, math.MaxInt64)), list.Items)
			}

			require.NoError(t, watchErr)
			defer w.Stop()
			for _, later := range created[len(upTo(created, asked)):] {
				pods.RequireEvent(t, w, watch.Added, &later)
			}
			time.Sleep(time.Second)
			require.Empty(t, w.ResultChan())
		})
	})
}

// A real etcd is the oracle: what the lower limit lets through, it must take in an update.
func TestLowerLimitKeepsAClusterAbleToReturnToEtcd(t *testing.T) {
	s := podStore(t, openBackend(t, Config{MaxObjectBytes: EtcdMaxObjectBytes}, tuning.Tuning{}))
	onEtcd := pods.Etcd3Store(t, etcdtest.Start(t), storagebackend.Config{Prefix: "/registry", Codec: pods.Codec})
	update := func(on storage.Interface, size int) error {
		return on.GuaranteedUpdate(t.Context(), pods.Key("large"), &example.Pod{}, true, nil, pods.ReplaceWith(podOfSize(t, s, size), 0), nil)
	}
	size := EtcdMaxObjectBytes
	require.Error(t, update(onEtcd, size))
	for err := update(s, size); err != nil; err = update(s, size) {
		require.True(t, apierrors.IsRequestEntityTooLargeError(err), "got %v", err)
		size -= 10
	}
	require.Greater(t, size, EtcdMaxObjectBytes-300)
	require.NoError(t, update(onEtcd, size))

	_, err := Open(t.Context(), Config{Database: fakeDatabase, MaxObjectBytes: MaxValueBytes + 1})
	require.ErrorContains(t, err, "can only be lowered")
}
