package transfer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// DropPlan is what a drop would delete. It deletes nothing that is newer.
type DropPlan struct {
	Prefix  string `json:"dropped"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`

	newest    revision.Revision
	newestKey string
}

// PlanDrop reads the objects under prefix, which must be one whole cluster.
func PlanDrop(ctx context.Context, store *kv.Store, prefix string) (DropPlan, error) {
	marker, err := dropMarkerAt(ctx, store, prefix)
	if err != nil {
		return DropPlan{}, err
	}
	if marker.key != "" {
		return measureDrop(ctx, store, prefix)
	}
	if err := checkOneCluster(ctx, store, prefix); err != nil {
		return DropPlan{}, err
	}
	return measureDrop(ctx, store, prefix)
}

// dropMarkerAt returns the marker of an unfinished drop, or a new one.
func dropMarkerAt(ctx context.Context, store *kv.Store, prefix string) (*Marker, error) {
	marker, err := markerAt(ctx, store, prefix)
	switch {
	case marker == nil:
		return &Marker{Prefix: prefix, Dropping: true}, err
	case !marker.Dropping:
		return nil, marker.Unfinished()
	default:
		return marker, nil
	}
}

func checkOneCluster(ctx context.Context, store *kv.Store, prefix string) error {
	database, err := store.Latest(ctx)
	if err != nil {
		return err
	}
	if itself, err := firstCluster(ctx, store, database, []string{prefix}); itself != "" || err != nil {
		return err
	}
	if around, err := clusterAround(ctx, store, database, prefix); err != nil {
		return err
	} else if around != "" {
		return fmt.Errorf("%s is only a part of the cluster %s; delete its objects with kubectl", prefix, around)
	}
	clusters, err := Clusters(ctx, store, database)
	if err != nil {
		return err
	}
	for _, cluster := range clusters {
		if cluster.Prefix != prefix && strings.HasPrefix(cluster.Prefix, prefix) {
			return errHoldsCluster(prefix, cluster.Prefix)
		}
	}
	if occupied, err := hasRows(ctx, store, table.Prefix(prefix)); occupied || err != nil {
		return err
	}
	return fmt.Errorf("there are no objects under %s; `spannerstore status` lists the clusters", prefix)
}

func errHoldsCluster(prefix, inner string) error {
	return fmt.Errorf("%s holds the cluster %q; drop one cluster at a time, by its own prefix", prefix, inner)
}

func measureDrop(ctx context.Context, store *kv.Store, prefix string) (DropPlan, error) {
	database, err := store.Latest(ctx)
	if err != nil {
		return DropPlan{}, err
	}
	plan := DropPlan{Prefix: prefix}
	err = database.Each(ctx, table.Prefix(prefix), func(row table.Row) error {
		if inner, found := strings.CutSuffix(row.Key, "/"+systemNamespace); found && len(inner) > len(prefix) {
			return errHoldsCluster(prefix, inner+"/")
		}
		plan.Objects++
		plan.Bytes += int64(len(row.Key) + len(row.Value))
		if row.Revision > plan.newest {
			plan.newest, plan.newestKey = row.Revision, row.Key
		}
		return nil
	})
	return plan, err
}

// Drop deletes what was planned, once nothing has written there for as long as
// quiet. After a failure a new plan resumes it; until then no apiserver starts on the prefix.
func Drop(ctx context.Context, store *kv.Store, plan DropPlan, quiet time.Duration, progress Progress) error {
	if left := plan.newest.Timestamp().Add(quiet).Sub(store.Now()); left > 0 {
		progress.Begin("listening for apiservers", -1)
		if err := pause(ctx, left); err != nil {
			return err
		}
	}
	// The marker would make a running apiserver unready, so look before it as well as after.
	if err := plan.checkUnwritten(ctx, store); err != nil {
		return err
	}
	marker, err := dropMarkerAt(ctx, store, plan.Prefix)
	if err != nil {
		return err
	}
	fresh := marker.key == ""
	if err := maintain.PrepareToWrite(ctx, store); err != nil {
		return err
	}
	if err := marker.claim(ctx, store); err != nil {
		return err
	}
	if err := plan.checkUnwritten(ctx, store); err != nil {
		if fresh {
			err = errors.Join(err, marker.remove(context.WithoutCancel(ctx), store))
		}
		return err
	}
	progress.Begin("deleting", plan.Objects)
	if err = plan.deleteRows(ctx, store, marker, progress); err == nil {
		err = plan.checkUnwritten(ctx, store)
	}
	if err == nil {
		err = marker.remove(ctx, store)
	}
	if err != nil && !errors.Is(err, ErrTakenOver) {
		err = fmt.Errorf("%w; the drop is unfinished: run it again to resume", err)
	}
	return err
}

func (p DropPlan) checkUnwritten(ctx context.Context, store *kv.Store) error {
	now, err := measureDrop(ctx, store, p.Prefix)
	if err == nil && now.newest > p.newest {
		return p.errServed(now.newestKey)
	}
	return err
}

func (p DropPlan) errServed(key string) error {
	return fmt.Errorf("%s is being served: %q has just been written; stop its apiservers first", p.Prefix, key)
}

func (p DropPlan) deleteRows(ctx context.Context, store *kv.Store, marker *Marker, progress Progress) error {
	database, err := store.Latest(ctx)
	if err != nil {
		return err
	}
	var deletes []kv.Write
	flush := func() error {
		if err := marker.checkOwned(ctx, store); err != nil {
			return err
		}
		if _, err := store.WriteAll(ctx, deletes); err != nil {
			return err
		}
		progress.Advance(len(deletes))
		deletes = nil
		return nil
	}
	err = database.Each(ctx, table.Prefix(p.Prefix), func(row table.Row) error {
		if row.Revision > p.newest {
			return p.errServed(row.Key)
		}
		deletes = append(deletes, kv.Write{Key: row.Key, Expect: row.Revision, Delete: true, Replaces: len(row.Value)})
		if len(deletes) < flushWrites {
			return nil
		}
		return flush()
	})
	if err != nil {
		return err
	}
	return flush()
}
