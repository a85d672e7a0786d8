//go:build migration

package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/checker"
)

const (
	checkedPrefix = "/registry/checked/"
	checkedKeys   = 6
	// callTimeout outlasts the recovery from a cutover that has died, and lets a client get past a frozen server.
	callTimeout = 8 * time.Second
)

// recording is clients of the replicas that write, list and watch a few keys, and note all that they see.
type recording struct {
	*moveSite
	history checker.History
	stop    func()
	// applied counts each replica's acknowledged writes, and failed the calls of all.
	applied      [2]atomic.Int64
	failed       atomic.Int64
	longestWrite atomic.Int64
	// switchedBy is a time of the history by which a cutover had reported the switch.
	switchedBy int64
	// inEtcd is etcd's own account of the keys.
	inEtcd clientv3.WatchChan
}

func (s *moveSite) record(seed uint64) *recording {
	now, err := s.etcd.Get(s.Context(), checkedPrefix)
	require.NoError(s, err)
	r := &recording{moveSite: s, inEtcd: s.etcd.Watch(s.Context(), checkedPrefix, clientv3.WithPrefix(), clientv3.WithRev(now.Header.Revision))}
	running, cancel := context.WithCancel(s.Context())
	var clients sync.WaitGroup
	r.stop = func() {
		cancel()
		clients.Wait()
	}
	s.Cleanup(r.stop)
	for i, url := range s.replicaURLs() {
		client := s.connect(url)
		for writer := range 3 {
			random := rand.New(rand.NewPCG(seed, uint64(10*i+writer)))
			clients.Go(func() {
				for pause.For(running, 20*time.Millisecond) {
					r.change(client, random, &r.applied[i])
				}
			})
		}
		clients.Go(func() {
			for running.Err() == nil {
				r.listAndWatch(running, client)
			}
		})
		clients.Go(func() {
			for pause.For(running, 50*time.Millisecond) {
				r.list(client)
			}
		})
	}
	return r
}

func objectOf(kv *mvccpb.KeyValue) checker.Object {
	return checker.Object{Key: string(kv.Key), Value: string(kv.Value), Revision: revision.Revision(kv.ModRevision)}
}

// change reads a key, and then replaces or deletes what it has read.
func (r *recording) change(client *clientv3.Client, random *rand.Rand, applied *atomic.Int64) {
	ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
	defer cancel()
	key := fmt.Sprint(checkedPrefix, random.IntN(checkedKeys))
	get := checker.Operation{Call: r.history.Now(), Verb: checker.Get, Object: checker.Object{Key: key}}
	found, err := client.Get(ctx, key)
	if err != nil {
		r.failed.Add(1)
		return
	}
	for _, kv := range found.Kvs {
		get.Object = objectOf(kv)
	}
	r.history.AddOperation(get)

	write := checker.Operation{Call: r.history.Now(), Verb: checker.Put, Expect: get.Revision, Object: checker.Object{Key: key, Value: fmt.Sprint(random.Uint64())}}
	op := clientv3.OpPut(key, write.Value)
	if get.Revision != 0 && random.IntN(5) == 0 {
		write.Verb, write.Value, op = checker.Delete, "", clientv3.OpDelete(key)
	}
	started := time.Now()
	done, err := client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", int64(get.Revision))).Then(op).Commit()
	noteLongest(&r.longestWrite, time.Since(started))
	switch {
	case err != nil:
		write.Outcome = checker.Unknown
		r.failed.Add(1)
	case done.Succeeded:
		write.Outcome, write.Revision = checker.Applied, revision.Revision(done.Header.Revision)
		applied.Add(1)
	default:
		write.Outcome = checker.Conflict
	}
	r.history.AddOperation(write)
}

func noteLongest(longest *atomic.Int64, took time.Duration) {
	for seen := longest.Load(); int64(took) > seen && !longest.CompareAndSwap(seen, int64(took)); {
		seen = longest.Load()
	}
}

// list returns the revision, or zero if it has failed.
func (r *recording) list(client *clientv3.Client) revision.Revision {
	ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
	defer cancel()
	list := checker.List{Call: r.history.Now(), Selector: checker.Selector{KeyPrefix: checkedPrefix}, Latest: true}
	found, err := client.Get(ctx, checkedPrefix, clientv3.WithPrefix())
	if err != nil {
		r.failed.Add(1)
		return 0
	}
	for _, kv := range found.Kvs {
		list.Items = append(list.Items, objectOf(kv))
	}
	list.Revision = revision.Revision(found.Header.Revision)
	r.history.AddList(list)
	return list.Revision
}

func (r *recording) listAndWatch(ctx context.Context, client *clientv3.Client) {
	watch := &checker.Watch{Selector: checker.Selector{KeyPrefix: checkedPrefix}, Start: r.list(client)}
	if watch.Start == 0 {
		return
	}
	defer r.history.AddWatch(watch)
	for response := range client.Watch(ctx, checkedPrefix, clientv3.WithPrefix(), clientv3.WithPrevKV(), clientv3.WithRev(int64(watch.Start)+1)) {
		if errors.Is(response.Err(), rpctypes.ErrCompacted) {
			watch.ExpiredAt = r.spanner.Now()
		}
		for _, event := range response.Events {
			change := changeOf(event)
			if change.Kind == table.Deleted {
				change.Value = string(event.PrevKv.GetValue())
			}
			watch.Events = append(watch.Events, checker.Event{Kind: change.Kind, Object: change.Object, Received: r.history.Now()})
		}
	}
}

func changeOf(event *clientv3.Event) checker.Change {
	switch {
	case event.Type == mvccpb.DELETE:
		return checker.Change{Kind: table.Deleted, Object: objectOf(event.Kv)}
	case event.IsCreate():
		return checker.Change{Kind: table.Created, Object: objectOf(event.Kv)}
	default:
		return checker.Change{Kind: table.Updated, Object: objectOf(event.Kv)}
	}
}

// awaitProgress waits until more writes have been acknowledged through each of the replicas that are named by their index.
func (r *recording) awaitProgress(replicas ...int) {
	r.Helper()
	for _, i := range replicas {
		before := r.applied[i].Load()
		eventually(r.T, func(t *assert.CollectT) { assert.Greater(t, r.applied[i].Load(), before+5) })
	}
}

func (r *recording) noteSwitch() { r.switchedBy = r.history.Now() }

// check stops the clients, and runs the guarantees' checkers on both stores' logs, one after the other. To the
// checkers, the switch is a write of each key that keeps its value.
func (r *recording) check() {
	r.Helper()
	r.stop()
	switched := r.spanner.LastWritten(table.RecordPrefix + "/registry/")
	log := r.logOfEtcd()
	var beforeSwitch, afterSwitch []checker.Change
	for _, change := range r.spanner.Log() {
		logged := checker.Change{Kind: change.Kind, Object: checker.Object{Key: change.Key, Value: string(change.Value), Revision: change.Revision}}
		switch {
		case !strings.HasPrefix(change.Key, checkedPrefix):
		case change.Revision < switched:
			beforeSwitch = append(beforeSwitch, logged)
		default:
			afterSwitch = append(afterSwitch, logged)
		}
	}
	originals, copies := stateAfter(log), stateAfter(beforeSwitch)
	require.Len(r, copies, len(originals))
	for _, copied := range slices.SortedFunc(maps.Values(copies), func(a, b checker.Object) int { return cmp.Compare(a.Revision, b.Revision) }) {
		original := originals[copied.Key]
		require.Equal(r, original.Value, copied.Value, copied.Key)
		log = append(log, checker.Change{Kind: table.Updated, Object: copied})
		r.history.Operations = append(r.history.Operations,
			checker.Operation{Return: r.switchedBy, Verb: checker.Put, Object: copied, Expect: original.Revision, Outcome: checker.Applied})
	}
	require.NotEmpty(r, afterSwitch)
	require.NoError(r, r.history.Check(checker.Truth{Log: append(log, afterSwitch...), Reset: switched, Keeps: time.Hour, Created: switched.Timestamp()}))
	for _, watch := range r.history.Watches {
		require.True(r, watch.Start >= switched || watch.ExpiredAt != 0, "a watch from etcd's revision %d has not ended as compacted", watch.Start)
	}
}

// logOfEtcd reads until the changes add up to what etcd has, and no more come.
func (r *recording) logOfEtcd() (log []checker.Change) {
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	found, err := r.etcd.Get(ctx, checkedPrefix, clientv3.WithPrefix())
	require.NoError(r, err)
	last := map[string]checker.Object{}
	for _, kv := range found.Kvs {
		last[string(kv.Key)] = objectOf(kv)
	}
	for {
		select {
		case response := <-r.inEtcd:
			require.NoError(r, response.Err())
			for _, event := range response.Events {
				log = append(log, changeOf(event))
			}
		case <-time.After(time.Second):
			require.NoError(r, ctx.Err())
			if maps.Equal(last, stateAfter(log)) {
				return log
			}
		}
	}
}

func stateAfter(log []checker.Change) map[string]checker.Object {
	state := map[string]checker.Object{}
	for _, change := range log {
		if state[change.Key] = change.Object; change.Kind == table.Deleted {
			delete(state, change.Key)
		}
	}
	return state
}
