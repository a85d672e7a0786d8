package etcdapi

import (
	"bytes"
	"context"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
)

// finalizerPause is long enough for direct reads to bring an event to another replica, if the stream has not.
const finalizerPause = 500 * time.Millisecond

// holdFinalizer delays the answer to one kind of write, so that its event arrives first.
//
// The finalizer of a CustomResourceDefinition fails if the resource's watch cache is
// new. It records that in the definition and tries again in 5 ms. If its informer has
// not yet seen the record, it drops the work until a resync, minutes later. On etcd
// the event usually wins that race, but here the watch may be on another replica.
func holdFinalizer(ctx context.Context, written kv.Write) {
	if strings.Contains(written.Key, "/apiextensions.k8s.io/customresourcedefinitions/") && bytes.Contains(written.Value, []byte("InstanceDeletionFailed")) {
		select {
		case <-ctx.Done():
		case <-time.After(finalizerPause):
		}
	}
}
