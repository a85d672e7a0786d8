package spannerstore

import (
	"sync"

	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
)

// announceProgressSupport is needed because upstream learns of the feature only
// from an etcd server. Without it WatchList fails, and consistent lists bypass the cache.
var announceProgressSupport = sync.OnceFunc(func() {
	feature.DefaultFeatureSupportChecker = progressSupport{feature.DefaultFeatureSupportChecker}
})

type progressSupport struct{ feature.FeatureSupportChecker }

func (p progressSupport) Supports(wanted storage.Feature) bool {
	return wanted == storage.RequestWatchProgress || p.FeatureSupportChecker.Supports(wanted)
}
