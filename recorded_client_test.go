package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// recordedClient makes storage calls, and notes what it saw. Its keys are
// "namespace/name". An object's label is the first letter of its value.
type recordedClient struct {
	store   storage.Interface
	history *history.History
}

var (
	errOutOfDate = errors.New("the object is not at the expected revision")
	eventKinds   = map[watch.EventType]table.Kind{watch.Added: table.Created, watch.Modified: table.Updated, watch.Deleted: table.Deleted}
)

func podOf(object history.Object) *example.Pod {
	pod := &example.Pod{Spec: example.PodSpec{Subdomain: object.Key, Hostname: object.Value}}
	pod.Name, pod.Labels = object.Key, map[string]string{"initial": object.Value[:min(len(object.Value), 1)]}
	if object.Revision != 0 {
		pod.ResourceVersion = versionOf(object.Revision)
	}
	return pod
}

func objectOf(object runtime.Object) history.Object {
	pod := object.(*example.Pod)
	return history.Object{Key: pod.Spec.Subdomain, Value: pod.Spec.Hostname, Revision: revisionOf(pod)}
}

func versionOf(rev revision.Revision) string { return strconv.FormatInt(int64(rev), 10) }

func selecting(selector history.Selector) storage.ListOptions {
	opts := everything("")
	if selector.ValuePrefix != "" {
		opts.Predicate.Label, opts.Predicate.GetAttrs = labels.SelectorFromSet(labels.Set{"initial": selector.ValuePrefix}), podAttributes
	}
	return opts
}

func (c recordedClient) get(ctx context.Context, key string) (history.Object, error) {
	call, out := c.history.Now(), &example.Pod{}
	if err := c.store.Get(ctx, "/pods/"+key, storage.GetOptions{IgnoreNotFound: true}, out); err != nil {
		return history.Object{}, err
	}
	found := objectOf(out)
	found.Key = key
	c.history.AddOperation(history.Operation{Call: call, Verb: history.Get, Object: found})
	return found, nil
}

// put replaces seen, which may be absent, with a value that differs from seen's.
func (c recordedClient) put(ctx context.Context, seen history.Object, value string, ttl uint64) history.Operation {
	op := history.Operation{
		Call: c.history.Now(), Verb: history.Put, Object: history.Object{Key: seen.Key, Value: value},
		Expect: seen.Revision, TTL: time.Duration(ttl) * time.Second,
	}
	out := &example.Pod{}
	if seen.Revision == 0 {
		return c.finish(op, out, c.store.Create(ctx, "/pods/"+seen.Key, podOf(op.Object), out, ttl))
	}
	return c.finish(op, out, c.store.GuaranteedUpdate(ctx, "/pods/"+seen.Key, out, false, nil,
		func(current runtime.Object, _ storage.ResponseMeta) (runtime.Object, *uint64, error) {
			if revisionOf(current) != seen.Revision {
				return nil, nil, errOutOfDate
			}
			return podOf(op.Object), &ttl, nil
		}, podOf(seen)))
}

func (c recordedClient) delete(ctx context.Context, seen history.Object) history.Operation {
	op := history.Operation{Call: c.history.Now(), Verb: history.Delete, Object: history.Object{Key: seen.Key}, Expect: seen.Revision}
	out := &example.Pod{}
	return c.finish(op, out, c.store.Delete(ctx, "/pods/"+seen.Key, out, &storage.Preconditions{ResourceVersion: new(versionOf(seen.Revision))},
		storage.ValidateAllObjectFunc, podOf(seen), storage.DeleteOptions{}))
}

func (c recordedClient) finish(op history.Operation, out *example.Pod, err error) history.Operation {
	switch {
	case err == nil:
		op.Outcome, op.Revision = history.Applied, revisionOf(out)
	case storage.IsExist(err), storage.IsNotFound(err), storage.IsInvalidObj(err), errors.Is(err, errOutOfDate):
		op.Outcome = history.Conflict
	default:
		op.Outcome = history.Unknown
	}
	c.history.AddOperation(op)
	return op
}

// list reads every page, at a revision or with zero the latest. next picks the store of each page.
func (c recordedClient) list(ctx context.Context, selector history.Selector, at revision.Revision, limit int64,
	next func() storage.Interface) (history.List, error) {
	list := history.List{Call: c.history.Now(), Selector: selector, Latest: at == 0, Remaining: map[int]int64{}}
	opts := selecting(selector)
	opts.Predicate.Limit = limit
	if at != 0 {
		opts.ResourceVersion, opts.ResourceVersionMatch = versionOf(at), metav1.ResourceVersionMatchExact
	}
	for store := c.store; ; store = next() {
		page := &example.PodList{}
		if err := store.GetList(ctx, "/pods/"+selector.KeyPrefix, opts, page); err != nil {
			return list, err
		}
		listed, err := parseRevision(page.ResourceVersion)
		if err != nil || at != 0 && listed != at {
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
func (c recordedClient) watch(ctx context.Context, record *history.Watch, each func() bool) error {
	opts := selecting(record.Selector)
	opts.ProgressNotify, opts.Predicate.AllowWatchBookmarks = true, true
	initial := history.List{Call: c.history.Now(), Selector: record.Selector, Latest: true}
	if record.Start == 0 {
		opts.SendInitialEvents = new(true)
	} else {
		opts.ResourceVersion = versionOf(record.Start)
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
			record.Expired = status.Code == http.StatusGone && record.Start != 0
			return &apierrors.StatusError{ErrStatus: *status}
		case record.Start != 0:
			record.Events = append(record.Events, history.Event{Kind: eventKinds[event.Type], Object: objectOf(event.Object), Received: c.history.Now()})
		case event.Type == watch.Added:
			initial.Items = append(initial.Items, objectOf(event.Object))
			continue
		default:
			if ends, err := storage.HasInitialEventsEndBookmarkAnnotation(event.Object); err != nil || !ends {
				return fmt.Errorf("%w: %v came among the initial events", errBroken, event)
			}
			record.Start, initial.Revision = revisionOf(event.Object), revisionOf(event.Object)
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
