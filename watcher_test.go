package spannerstore

import (
	"context"
	"testing"
	"time"

	suite "k8s.io/apiserver/pkg/storage/testing"
)

func TestUpstreamWatchSuite(t *testing.T) { runSuite(t, watchCases) }

var watchCases = []suiteCase{
	{name: "Watch", on: onBoth, run: plainly(suite.RunTestWatch)},
	{name: "DeleteTriggerWatch", on: onBoth, run: plainly(suite.RunTestDeleteTriggerWatch)},
	{name: "WatchFromNonZero", on: onBoth, run: plainly(suite.RunTestWatchFromNonZero)},
	{name: "DelayedWatchDelivery", on: onBoth, run: plainly(suite.RunTestDelayedWatchDelivery)},
	{name: "WatcherTimeout", on: onBoth, run: plainly(suite.RunTestWatcherTimeout)},
	{name: "WatchDeleteEventObjectHaveLatestRV", on: onBoth, run: plainly(suite.RunTestWatchDeleteEventObjectHaveLatestRV)},
	{name: "WatchInitializationSignal", on: onBoth, run: plainly(suite.RunTestWatchInitializationSignal)},
	{name: "NamespaceScopedWatch", on: onBoth, run: plainly(suite.RunTestNamespaceScopedWatch)},
	{name: "ClusterScopedWatch", on: onBoth, clusterScoped: true, run: plainly(suite.RunTestClusterScopedWatch)},
	{name: "WatchContextCancel", on: onStore, run: plainly(suite.RunTestWatchContextCancel)},
	{name: "OptionalWatchBookmarksWithCorrectResourceVersion", on: onCacher, run: plainly(suite.RunTestOptionalWatchBookmarksWithCorrectResourceVersion)},
	{name: "SendInitialEventsBackwardCompatibility", on: onBoth, run: plainly(suite.RunSendInitialEventsBackwardCompatibility)},
	{name: "WatchSemantics", on: onBoth, awaitCache: true, run: plainly(suite.RunWatchSemantics)},
	{name: "WatchSemanticInitialEventsExtended", on: onBoth, awaitCache: true, run: plainly(suite.RunWatchSemanticInitialEventsExtended)},
	{name: "WatchListMatchSingle", on: onBoth, awaitCache: true, run: plainly(suite.RunWatchListMatchSingle)},
	{name: "WatchError", on: onStore, run: transforming(suite.RunTestWatchError)},
	{name: "WatchErrorIsBlockingFurtherEvents", on: onStore, run: transforming(suite.RunWatchErrorIsBlockingFurtherEvents)},
	{name: "WatchFromZero", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestWatchFromZero(ctx, t, f, f.compact)
	}},
	{name: "WatchFromZero", on: onCacher, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestWatchFromZero(ctx, t, f, func(ctx context.Context, t *testing.T, resourceVersion string) {
			f.compact(ctx, t, resourceVersion)
			// The cache keeps its own history whatever the floor, until it restarts.
			f.cache.start(t)
		})
	}},
	{name: "WatchWithUnsafeDelete", on: onStore, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestWatchWithUnsafeDelete(ctx, t, f, errBitsFlipped)
	}},
	{name: "WatchDispatchBookmarkEvents", on: onBoth, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunTestWatchDispatchBookmarkEvents(ctx, t, f, f.cache != nil)
	}},
	{name: "ProgressNotify", on: onStore, config: Config{ProgressInterval: time.Second}, run: func(ctx context.Context, t *testing.T, f *fixture) {
		suite.RunOptionalTestProgressNotify(ctx, t, f, f.increaseRevision)
	}},
}
