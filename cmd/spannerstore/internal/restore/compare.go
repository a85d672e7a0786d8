package restore

import (
	"context"
	"errors"
	"iter"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/past"
)

// comparison sets the past of a request's keys beside their present.
type comparison struct {
	Request
	then, now *past.State
}

// pairVisitor gets a nil row where the key is absent.
type pairVisitor func(key string, then, now *past.Row) error

func newComparison(ctx context.Context, history *past.History, request Request) (*comparison, error) {
	then, err := history.StateAt(ctx, request.At, func(key string) bool {
		return request.covers(key) || strings.HasPrefix(key, request.Prefix) && holdsObjects(request.locate(key).Resource)
	})
	return &comparison{request, then, history.Current(func(string) bool { return true })}, err
}

func (c *comparison) close() { c.then.Close() }

// holdsObjects reports whether other objects are of no use without one of resource.
func holdsObjects(resource stored.Resource) bool {
	return resource == stored.Namespaces || resource == stored.CustomResourceDefinitions
}

// each visits the request's keys, and then the deleted namespaces and definitions that its deleted objects need.
func (c *comparison) each(ctx context.Context, visit pairVisitor) error {
	needed := sets.New[string]()
	err := c.eachCovered(ctx, func(key string, then, now *past.Row) error {
		if location := c.locate(key); now == nil {
			needed.Insert(c.Prefix+stored.Namespaces.Path+"/"+location.Namespace, c.Prefix+stored.CustomResourceDefinitions.Path+"/"+location.Resource.Name)
		}
		return visit(key, then, now)
	})
	if err != nil {
		return err
	}
	for _, key := range sets.List(needed) {
		then, thenErr := c.then.Get(ctx, key)
		now, nowErr := c.now.Get(ctx, key)
		if err = errors.Join(thenErr, nowErr); err == nil && then != nil && now == nil && !c.covers(key) {
			err = visit(key, then, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) eachCovered(ctx context.Context, visit pairVisitor) error {
	var thenErr, nowErr error
	nextThen, stopThen := iter.Pull(c.rows(ctx, c.then, &thenErr))
	defer stopThen()
	nextNow, stopNow := iter.Pull(c.rows(ctx, c.now, &nowErr))
	defer stopNow()
	then, _ := nextThen()
	now, _ := nextNow()
	// After an error the rest of one side would pass for absent.
	for thenErr == nil && nowErr == nil && (then != nil || now != nil) {
		var err error
		switch {
		case now == nil || then != nil && then.Key < now.Key:
			err = visit(then.Key, then, nil)
			then, _ = nextThen()
		case then == nil || now.Key < then.Key:
			err = visit(now.Key, nil, now)
			now, _ = nextNow()
		default:
			err = visit(then.Key, then, now)
			then, _ = nextThen()
			now, _ = nextNow()
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(thenErr, nowErr)
}

var errAbandoned = errors.New("the comparison has ended")

func (c *comparison) rows(ctx context.Context, state *past.State, failure *error) iter.Seq[*past.Row] {
	return func(yield func(*past.Row) bool) {
		*failure = state.Each(ctx, c.Keys, func(row past.Row) error {
			if c.covers(row.Key) && !yield(&row) {
				return errAbandoned
			}
			return nil
		})
	}
}
