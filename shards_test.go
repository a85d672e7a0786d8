package spannerstore

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuregatetesting "k8s.io/component-base/featuregate/testing"

	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

func TestShardsDivideListsAndWatches(t *testing.T) {
	featuregatetesting.SetFeatureGateDuringTest(t, utilfeature.DefaultFeatureGate, features.ShardedListAndWatch, true)
	const objects, middle = 20, "0x8000000000000000"
	s := podStore(t, openBackend(t, Config{}, tuning.Tuning{}))
	before := pods.List(t, s).ResourceVersion
	// want has the names in the lower half of the hashes, and in the upper.
	want := map[bool][]string{}
	for i := range objects {
		pod := pods.Pod(pods.NumberedName(i), "")
		pod.UID = types.UID(fmt.Sprint(i*7919, "-uid"))
		require.NoError(t, s.Create(t.Context(), pods.Key(pod.Name), pod, nil, 0))
		upper := "0x"+sharding.HashField(string(pod.UID)) >= middle
		want[upper] = append(want[upper], pod.Name)
	}
	require.Len(t, want, 2)
	inShard := func(upper bool, resourceVersion string) storage.ListOptions {
		bounds, opts := map[bool][2]string{false: {"0x0000000000000000", middle}, true: {middle, "0x10000000000000000"}}[upper], pods.Everything(resourceVersion)
		opts.Predicate.ShardSelector = sharding.NewSelector(sharding.ShardRangeRequirement{Key: "object.metadata.uid", Start: bounds[0], End: bounds[1]})
		return opts
	}

	for upper, names := range want {
		var listed []string
		opts := inShard(upper, "")
		opts.Predicate.Limit = 3
		for more := true; more; more = opts.Predicate.Continue != "" {
			page := &example.PodList{}
			require.NoError(t, s.GetList(t.Context(), "/pods/", opts, page))
			require.Equal(t, opts.Predicate.ShardSelector.String(), page.ShardInfo.Selector)
			require.Nil(t, page.RemainingItemCount, "it would count the other shard's too")
			for _, pod := range page.Items {
				listed = append(listed, pod.Name)
			}
			opts.Predicate.Continue = page.Continue
		}
		require.Equal(t, names, listed)
	}

	for i := range objects {
		pods.Remove(t, s, pods.NumberedName(i))
	}
	for upper, names := range want {
		w := pods.Watch(t, s, inShard(upper, before))
		for _, kind := range []watch.EventType{watch.Added, watch.Deleted} {
			for _, name := range names {
				event := pods.NextEvent(t, w)
				require.Equal(t, fmt.Sprint(kind, " ", name), fmt.Sprint(event.Type, " ", event.Object.(*example.Pod).Name))
			}
		}
	}
}
