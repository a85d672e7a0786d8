package spannerstore

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/component-base/tracing"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// store is one resource's storage.Interface. Updates and deletes, lists, watches and statistics have
// files of their own. No callback ever runs inside a Spanner transaction.
type store struct {
	backend  *Backend
	cluster  *engine.Cluster
	codec    *codec
	resource schema.GroupResource
	// directory is the prefix of the resource's storage keys. It ends in a slash.
	directory string
	// newFunc is nil for a store that is never watched with bookmarks.
	newFunc func() runtime.Object
	hooks   Hooks
	// alive ends when the store is destroyed or the backend closed.
	alive context.Context
	sizes atomic.Pointer[sizeEstimator]
}

var _ storage.Interface = (*store)(nil)

func (s *store) Versioner() storage.Versioner { return versioner }

func (s *store) ReadinessCheck() error { return s.backend.servable() }

func (s *store) CompactRevision() int64 { return int64(s.backend.engine.LastRevisions().Floor) }

func (s *store) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	current, err := s.currentRevision(ctx)
	if err == nil {
		s.backend.broadcaster.HurryCaches(s.directory, current)
	}
	return uint64(current), err
}

func (s *store) RequestWatchProgress(context.Context) error {
	s.backend.broadcaster.eachCache(s.directory, func(sub *subscription) { sub.RequestProgress(0) })
	return nil
}

func (s *store) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "Get", key)
	defer end()
	if err := s.requireRevision(ctx, opts.ResourceVersion); err != nil {
		return err
	}
	row, err := s.read(ctx, key)
	if err == nil && row == nil && !opts.IgnoreNotFound {
		row, err = s.confirmAbsence(ctx, key)
	}
	switch {
	case err != nil:
		return err
	case row == nil:
		return runtime.SetZeroValue(out)
	}
	_, err = s.open(ctx, row, out)
	if isCorrupt(err) {
		return storage.NewCorruptObjError(key, err)
	}
	return err
}

// requireRevision refuses a minimum that the database has not reached.
func (s *store) requireRevision(ctx context.Context, resourceVersion string) error {
	minimum, err := parseRevision(resourceVersion)
	if err != nil {
		return invalidGetVersion(err)
	}
	if minimum.CheckNotAfter(s.backend.engine.LastRevisions().Revision) == nil {
		return nil
	}
	current, err := s.currentRevision(ctx)
	if err != nil {
		return err
	}
	return translate(ctx, minimum.CheckNotAfter(current))
}

func (s *store) Create(ctx context.Context, key string, object, out runtime.Object, ttl uint64) error {
	key, err := s.codec.storageKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := s.trace(ctx, "Create", key)
	defer end()
	if version, err := versioner.ObjectResourceVersion(object); err == nil && version != 0 {
		return storage.ErrResourceVersionSetOnCreate
	}
	plain, err := s.codec.encode(object)
	if err != nil {
		return err
	}
	result, err := s.put(ctx, "create", key, version{revision: table.Absent}, plain, ttl)
	switch {
	case err != nil:
		return err
	case !result.Applied:
		return storage.NewKeyExistsError(key, 0)
	case out == nil:
		return nil
	}
	return s.codec.decodeInto(plain, result.Revision, out)
}

func (s *store) currentRevision(ctx context.Context) (revision.Revision, error) {
	started := time.Now()
	heads, err := s.backend.engine.ReadRevisions(ctx)
	s.observe(ctx, "getCurrentResourceVersion", started, err)
	if err != nil {
		return 0, s.translate(ctx, err)
	}
	return heads.Revision, nil
}

func (s *store) read(ctx context.Context, key string) (*table.Row, error) {
	started := time.Now()
	row, err := s.cluster.Get(ctx, key)
	s.observe(ctx, "get", started, err)
	return row, s.translate(ctx, err)
}

func (s *store) put(ctx context.Context, verb, key string, old version, plain []byte, ttl uint64) (table.Result, error) {
	stored, err := s.codec.seal(ctx, key, plain)
	if err != nil {
		return table.Result{}, err
	}
	if limit := s.backend.config.MaxObjectBytes; limit != 0 && table.EtcdRequestBytes(key, stored) > limit {
		return table.Result{}, tooLarge(fmt.Errorf("the stored object, with its key, is larger than the limit of %d bytes", limit))
	}
	return s.write(ctx, verb, table.Write{Key: key, Expect: old.revision, Value: stored, TTL: table.Seconds(ttl), Replaces: len(old.plain)})
}

func (s *store) write(ctx context.Context, verb string, write table.Write) (table.Result, error) {
	started := time.Now()
	tracing.SpanFromContext(ctx).AddEvent("About to commit")
	result, err := s.cluster.Write(ctx, write)
	tracing.SpanFromContext(ctx).AddEvent("Commit finished")
	if result.Applied && !write.Delete && write.Expect != table.Absent && s.backend.broadcaster.HasCache(s.directory, nil) {
		s.backend.engine.DelayAnswer(ctx, write.Key, result.Revision, true)
	}
	counted := err
	if err == nil && !result.Applied {
		counted = conflictMetric()
	}
	s.observe(ctx, verb, started, counted)
	return result, s.translate(ctx, err)
}

// version is an object with the bytes and revision that it came from.
type version struct {
	object   runtime.Object
	revision revision.Revision
	plain    []byte
	// stale bytes are rewritten even by an update that changes nothing.
	stale bool
}

// open decrypts and decodes a row into object.
func (s *store) open(ctx context.Context, row *table.Row, object runtime.Object) (version, error) {
	plain, stale, err := s.codec.unseal(ctx, row.Key, row.Value)
	if err != nil {
		return version{}, storage.NewInternalError(err)
	}
	return version{object: object, revision: row.Revision, plain: plain, stale: stale}, s.codec.decodeInto(plain, row.Revision, object)
}

// slowCall is when a call's trace is logged.
const slowCall = 500 * time.Millisecond

// trace starts the span of a storage call.
func (s *store) trace(ctx context.Context, operation, key string, more ...attribute.KeyValue) (traced context.Context, end func()) {
	ctx, span := tracing.Start(ctx, operation+" spanner", append([]attribute.KeyValue{
		attribute.String("audit-id", audit.GetAuditIDTruncated(ctx)),
		attribute.String("key", key),
		attribute.String("group", s.resource.Group),
		attribute.String("resource", s.resource.Resource),
	}, more...)...)
	return ctx, func() { span.End(slowCall) }
}

// observe counts a call in upstream's etcd_request_* metrics, so that existing dashboards work.
// It adds the call's time to the API request's audit annotation apiserver.latency.k8s.io/etcd.
func (s *store) observe(ctx context.Context, verb string, started time.Time, err error) {
	request.TrackStorageLatency(ctx, time.Since(started))
	etcdmetrics.RecordEtcdRequest(verb, s.resource, err, started)
}
