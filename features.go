package spannerstore

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
)

// announceProgressSupport is needed because upstream learns of the feature only
// from an etcd server. Without it WatchList fails, and consistent lists bypass the cache.
//
// It answers as one more etcd would, and does not force the result, which holds for
// the whole process: a real etcd that is too old must still turn the feature off.
func announceProgressSupport() {
	checker := feature.DefaultFeatureSupportChecker
	checker.CheckClient(context.Background(), etcdOfVersion("3.5.13"), storage.RequestWatchProgress)
	// Upstream checks in the background. The wait runs out only if such an etcd has spoken.
	_ = wait.PollUntilContextTimeout(context.Background(), time.Millisecond, time.Second, true, func(context.Context) (bool, error) {
		return checker.Supports(storage.RequestWatchProgress), nil
	})
}

// etcdOfVersion is as much of an etcd client as upstream's check of features uses.
type etcdOfVersion string

func (v etcdOfVersion) Endpoints() []string { return []string{"spannerstore/" + string(v)} }

func (v etcdOfVersion) Status(context.Context, string) (*clientv3.StatusResponse, error) {
	return &clientv3.StatusResponse{Version: string(v)}, nil
}
