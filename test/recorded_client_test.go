package test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// recordedClient makes storage calls, and notes what it saw. Its keys are
// "namespace/name". An object's label is the first letter of its value.
type recordedClient struct {
	store   storage.Interface
	history *checker.History
}

var (
	errOutOfDate = errors.New("the object is not at the expected revision")
	eventKinds   = map[watch.EventType]table.Kind{watch.Added: table.Created, watch.Modified: table.Updated, watch.Deleted: table.Deleted}
)

// paddingMark in a value comes before the KiB of padding that its pod has.
const paddingMark = "+"

func podOf(object checker.Object) *example.Pod {
	pod := &example.Pod{Spec: example.PodSpec{Subdomain: object.Key, Hostname: object.Value}}
	pod.Name, pod.Labels = object.Key, map[string]string{"initial": object.Value[:min(len(object.Value), 1)]}
	if _, size, large := strings.Cut(object.Value, paddingMark); large {
		kib, _ := strconv.Atoi(size) // The workload wrote it.
		pod.Spec.SchedulerName = strings.Repeat("x", kib<<10)
	}
	if object.Revision != 0 {
		pod.ResourceVersion = pods.VersionOf(object.Revision)
	}
	return pod
}

func objectOf(object runtime.Object) checker.Object {
	pod := object.(*example.Pod)
	return checker.Object{Key: pod.Spec.Subdomain, Value: pod.Spec.Hostname, Revision: pods.RevisionOf(pod)}
}

func selecting(selector checker.Selector) storage.ListOptions {
	opts := pods.Everything("")
	if selector.ValuePrefix != "" {
		opts.Predicate.Label, opts.Predicate.GetAttrs = labels.SelectorFromSet(labels.Set{"initial": selector.ValuePrefix}), pods.Attributes
	}
	return opts
}

func (c recordedClient) get(ctx context.Context, key string) (checker.Object, error) {
	call, out := c.history.Now(), &example.Pod{}
	if err := c.store.Get(ctx, "/pods/"+key, storage.GetOptions{IgnoreNotFound: true}, out); err != nil {
		return checker.Object{}, err
	}
	found := objectOf(out)
	found.Key = key
	c.history.AddOperation(checker.Operation{Call: call, Verb: checker.Get, Object: found})
	return found, nil
}

// put replaces seen, which may be absent, with a value that differs from seen's.
func (c recordedClient) put(ctx context.Context, seen checker.Object, value string, ttl uint64) checker.Operation {
	op := checker.Operation{
		Call: c.history.Now(), Verb: checker.Put, Object: checker.Object{Key: seen.Key, Value: value},
		Expect: seen.Revision, TTL: time.Duration(ttl) * time.Second,
	}
	out := &example.Pod{}
	if seen.Revision == 0 {
		return c.finish(op, out, c.store.Create(ctx, "/pods/"+seen.Key, podOf(op.Object), out, ttl))
	}
	return c.finish(op, out, c.store.GuaranteedUpdate(ctx, "/pods/"+seen.Key, out, false, nil,
		func(current runtime.Object, _ storage.ResponseMeta) (runtime.Object, *uint64, error) {
			if pods.RevisionOf(current) != seen.Revision {
				return nil, nil, errOutOfDate
			}
			return podOf(op.Object), &ttl, nil
		}, podOf(seen)))
}

func (c recordedClient) delete(ctx context.Context, seen checker.Object) checker.Operation {
	op := checker.Operation{Call: c.history.Now(), Verb: checker.Delete, Object: checker.Object{Key: seen.Key}, Expect: seen.Revision}
	out := &example.Pod{}
	return c.finish(op, out, c.store.Delete(ctx, "/pods/"+seen.Key, out, &storage.Preconditions{ResourceVersion: new(pods.VersionOf(seen.Revision))},
		storage.ValidateAllObjectFunc, podOf(seen), storage.DeleteOptions{}))
}

func (c recordedClient) finish(op checker.Operation, out *example.Pod, err error) checker.Operation {
	switch {
	case err == nil:
		op.Outcome, op.Revision = checker.Applied, pods.RevisionOf(out)
	case storage.IsExist(err), storage.IsNotFound(err), storage.IsInvalidObj(err), errors.Is(err, errOutOfDate):
		op.Outcome = checker.Conflict
	default:
		op.Outcome = checker.Unknown
	}
	c.history.AddOperation(op)
	return op
}

// list reads every page, at a revision or with zero the latest. next picks the store of each page.
func (c recordedClient) list(ctx context.Context, selector checker.Selector, at revision.Revision, limit int64,
	next func() storage.Interface) (checker.List, error) {
	list := checker.List{Call: c.history.Now(), Selector: selector, Latest: at == 0, Remaining: map[int]int64{}}
	opts := selecting(selector)
	opts.Predicate.Limit = limit
	if at != 0 {
		opts.ResourceVersion, opts.ResourceVersionMatch = pods.VersionOf(at), metav1.ResourceVersionMatchExact
	}
	for store := c.store; ; store = next() {
		page := &example.PodList{}
		if err := store.GetList(ctx, "/pods/"+selector.KeyPrefix, opts, page); err != nil {
			return list, err
		}
		listed := pods.ParseVersion(page.ResourceVersion)
		if at != 0 && listed != at {
			return list, fmt.Errorf("%w: a page of a list at %d is at %s", errBroken, at, page.ResourceVersion)
		}
		at, list.Revision = listed, listed
		for i := range page.Items {
			list.Items = append(list.Items, objectOf(&page.Items[i]))
		}
		if page.RemainingItemCount != nil {
			list.Remaining[len(list.Items)] = *page.RemainingItemCount
		}
		if page.Continue == "" {
			c.history.AddList(list)
			return list, nil
		}
		opts.ResourceVersion, opts.ResourceVersionMatch, opts.Predicate.Continue = "", "", page.Continue
	}
}

// errBroken marks what no fault excuses.
var errBroken = errors.New("a guarantee is broken")

// watch records events into record until the watch ends, ctx does, or each returns
// false. With no start, it asks for the initial events, and records them as a list.
func (c recordedClient) watch(ctx context.Context, record *checker.Watch, each func() bool) error {
	opts := selecting(record.Selector)
	opts.ProgressNotify, opts.Predicate.AllowWatchBookmarks = true, true
	initial := checker.List{Call: c.history.Now(), Selector: record.Selector, Latest: true}
	if record.Start == 0 {
		opts.SendInitialEvents = new(true)
	} else {
		opts.ResourceVersion = pods.VersionOf(record.Start)
	}
	w, err := c.store.Watch(ctx, "/pods/"+record.KeyPrefix, opts)
	if err != nil {
		return err
	}
	defer w.Stop()
	defer c.history.AddWatch(record)
	for event := range w.ResultChan() {
		switch {
		case event.Type == watch.Error:
			status := event.Object.(*metav1.Status)
			if status.Code == http.StatusGone && record.Start != 0 {
				record.ExpiredAt = c.history.SpannerTime()
			}
			return &apierrors.StatusError{ErrStatus: *status}
		case record.Start != 0:
			record.Events = append(record.Events, checker.Event{Kind: eventKinds[event.Type], Object: objectOf(event.Object), Received: c.history.Now()})
		case event.Type == watch.Added:
			initial.Items = append(initial.Items, objectOf(event.Object))
			continue
		default:
			if ends, err := storage.HasInitialEventsEndBookmarkAnnotation(event.Object); err != nil || !ends {
				return fmt.Errorf("%w: %v came among the initial events", errBroken, event)
			}
			record.Start, initial.Revision = pods.RevisionOf(event.Object), pods.RevisionOf(event.Object)
			c.history.AddList(initial)
		}
		if !each() {
			return nil
		}
	}
	if ctx.Err() == nil && c.store.ReadinessCheck() == nil {
		return fmt.Errorf("%w: a watch ended without an error", errBroken)
	}
	return ctx.Err()
}
