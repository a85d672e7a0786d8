package etcdapi_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/etcdtest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

var differentialSeeds = flag.Int("differential-seeds", 2, "how many seeds TestSameAnswersAsEtcd runs")

// No range includes compact_rev_key, which only a read of that key shows on the endpoint.
var (
	someKeys   = []string{"/a", "/a/", "/a/1", "/a/2", "/a/2/x", "/b/1", "/b/\xff", "b", "x", "y", "compact_rev_key"}
	someRanges = [][2]string{{"/", "0"}, {"/a/", "/a0"}, {"/a/1", "/b/2"}, {"/a/2", "/a/3"}, {"\x00", "c"}, {"d", "\x00"}}
)

// side is etcd or the endpoint. A step is a request that changed something. Requests
// and answers name revisions by step, which makes the two numberings comparable.
type side struct {
	clients []*clientv3.Client
	// steps has the revision after each.
	steps []int64
	lease clientv3.LeaseID
}

// stepOf returns the step that a change was part of.
func (s *side) stepOf(rev int64) int {
	return sort.Search(len(s.steps), func(i int) bool { return s.steps[i] >= rev })
}

// stepsDoneAt allows for the endpoint's compactions, which take a revision.
func (s *side) stepsDoneAt(header *pb.ResponseHeader) int { return s.stepOf(header.Revision + 1) }

// revisionOf returns a future revision for a step that has not happened.
func (s *side) revisionOf(step int) int64 {
	if step >= len(s.steps) {
		return 1 << 62
	}
	return s.steps[step]
}

// describe leaves out the fields that docs/endpoint.md lists as not stored.
func (s *side) describe(kvs ...*mvccpb.KeyValue) (text string) {
	for _, kv := range kvs {
		if kv == nil {
			continue
		}
		text += fmt.Sprintf("%q=%q at %d leased %t;", kv.Key, kv.Value, s.stepOf(kv.ModRevision), kv.Lease != 0)
		if string(kv.Key) == "compact_rev_key" {
			text += fmt.Sprint("version ", kv.Version)
		}
	}
	return text
}

func (s *side) describeRange(r *pb.RangeResponse) string {
	return fmt.Sprintln(s.describe(r.Kvs...), r.Count, r.More, s.stepsDoneAt(r.Header))
}

func (s *side) describeOp(op *pb.ResponseOp) string {
	if put := op.GetResponsePut(); put != nil {
		s.steps = append(s.steps, put.Header.Revision)
		return fmt.Sprintln("put", s.describe(put.PrevKv))
	}
	if deleted := op.GetResponseDeleteRange(); deleted != nil {
		if deleted.Deleted > 0 {
			s.steps = append(s.steps, deleted.Header.Revision)
		}
		return fmt.Sprintln("deleted", deleted.Deleted, s.describe(deleted.PrevKvs...), s.stepsDoneAt(deleted.Header))
	}
	return s.describeRange(op.GetResponseRange())
}

// script makes one side's requests. Both sides draw the same random numbers.
type script struct {
	*side
	*cluster
	random *rand.Rand
	// singles are the steps that changed one key, which are the only ones that both sides can watch from.
	singles   []int
	compacted int
}

func (s *script) anyClient() *clientv3.Client { return s.clients[s.random.IntN(2)%len(s.clients)] }

func (s *script) recentStep() int { return max(len(s.steps)-s.random.IntN(25), 1) }

func (s *script) some(options ...clientv3.OpOption) []clientv3.OpOption {
	return slices.DeleteFunc(options, func(clientv3.OpOption) bool { return s.random.IntN(3) > 0 })
}

func (s *script) anyOp(key string) clientv3.Op {
	switch s.random.IntN(5) {
	case 0:
		return clientv3.OpGet(key, s.some(clientv3.WithCountOnly())...)
	case 1:
		return clientv3.OpDelete(key, s.some(clientv3.WithPrevKV())...)
	default:
		return clientv3.OpPut(key, testkit.Pick(s.random, "", "1", "2 2", "3"), s.some(clientv3.WithPrevKV(), clientv3.WithLease(s.lease))...)
	}
}

// anyBranch sometimes has a read beside its write.
func (s *script) anyBranch(key string) []clientv3.Op {
	op, get := s.anyOp(key), clientv3.OpGet(key)
	if op.IsGet() {
		return []clientv3.Op{op}
	}
	return testkit.Pick(s.random, []clientv3.Op{op}, []clientv3.Op{op}, []clientv3.Op{get, op}, []clientv3.Op{op, get})
}

func (s *script) anyCompare(key string) clientv3.Cmp {
	operator, version := testkit.Pick(s.random, "=", "=", "=", "!=", "<", ">"), 0
	if key == "compact_rev_key" {
		version = s.random.IntN(4)
	}
	found, err := s.anyClient().Get(s.Context(), key)
	require.NoError(s, err)
	return testkit.Pick(s.random,
		clientv3.Compare(clientv3.ModRevision(key), operator, 0),
		clientv3.Compare(clientv3.ModRevision(key), operator, s.revisionOf(s.recentStep())),
		clientv3.Compare(clientv3.ModRevision(key), operator, append(found.Kvs, nil)[0].GetModRevision()),
		clientv3.Compare(clientv3.Version(key), operator, version),
		clientv3.Compare(clientv3.CreateRevision(key), operator, 0),
		clientv3.Compare(clientv3.Value(key), operator, "1"))
}

func (s *script) do(op clientv3.Op) string {
	before := len(s.steps)
	response, err := s.anyClient().Do(s.Context(), op)
	var text string
	switch {
	case err != nil:
		return err.Error()
	case op.IsGet():
		return s.describeRange((*pb.RangeResponse)(response.Get()))
	case op.IsPut():
		text = s.describeOp(&pb.ResponseOp{Response: &pb.ResponseOp_ResponsePut{ResponsePut: (*pb.PutResponse)(response.Put())}})
	case op.IsDelete():
		text = s.describeOp(&pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: (*pb.DeleteRangeResponse)(response.Del())}})
	default:
		for _, answer := range response.Txn().Responses {
			text += s.describeOp(answer)
		}
		text += fmt.Sprint(response.Txn().Succeeded, s.stepsDoneAt(response.Txn().Header))
	}
	if len(s.steps) > before && len(op.RangeBytes()) == 0 {
		s.singles = append(s.singles, before)
	}
	return text
}

func (s *script) request() string {
	key, keys := testkit.Pick(s.random, someKeys...), testkit.Pick(s.random, someRanges...)
	reading := append(s.some(clientv3.WithRev(s.revisionOf(s.recentStep())), clientv3.WithLimit(s.random.Int64N(4)),
		clientv3.WithCountOnly()), clientv3.WithRange(testkit.Pick(s.random, keys[1], keys[1], "", "/")))
	switch kind := s.random.IntN(100); {
	case kind < 25:
		return s.do(s.anyOp(key))
	case kind < 60:
		compares := []clientv3.Cmp{s.anyCompare(key), s.anyCompare(key)}[:testkit.Pick(s.random, 0, 1, 1, 1, 2)]
		return s.do(clientv3.OpTxn(compares, s.anyBranch(key), s.anyBranch(key)[:s.random.IntN(2)]))
	case kind < 80:
		return s.do(clientv3.OpGet(keys[0], reading...))
	case kind < 90:
		stream, err := s.anyClient().GetStream(s.Context(), keys[0], reading...)
		require.NoError(s, err)
		response, err := clientv3.GetStreamToGetResponse(stream)
		if err != nil {
			return err.Error()
		}
		return s.describeRange((*pb.RangeResponse)(response))
	case kind < 93:
		return s.do(clientv3.OpDelete(keys[0], append(s.some(clientv3.WithPrevKV()), clientv3.WithRange(keys[1]))...))
	case kind < 97:
		step := s.recentStep()
		_, err := s.anyClient().Compact(s.Context(), s.revisionOf(step))
		if err == nil {
			s.compacted = step
		}
		return fmt.Sprint("compact ", err)
	default:
		return s.watch(keys)
	}
}

// watch describes the events from a past step to two that it adds, so that it knows when it has all.
func (s *script) watch(keys [2]string) string {
	from := s.singles[max(len(s.singles)-1-s.random.IntN(20), 0)]
	s.do(clientv3.OpPut(max(keys[0], "/"), "end"))
	s.do(clientv3.OpDelete(max(keys[0], "/")))
	last, options := len(s.steps)-1, []clientv3.OpOption{clientv3.WithRange(keys[1]), clientv3.WithRev(s.steps[from])}
	switch s.random.IntN(4) {
	case 0:
		options = append(options, clientv3.WithFilterPut())
	case 1:
		last, options = last-1, append(options, clientv3.WithFilterDelete())
	}
	// etcd has dropped the value before the compacted revision.
	if from != s.compacted {
		options = append(options, clientv3.WithPrevKV(), clientv3.WithFragment())
	}
	ctx, cancel := context.WithCancel(s.Context())
	defer cancel()
	var lines []string
	for w, step := s.anyClient().Watch(ctx, keys[0], options...), 0; step < last; {
		response := s.next(w)
		if response.Err() != nil {
			return fmt.Sprint(response.Err(), s.stepOf(response.CompactRevision))
		}
		for _, e := range response.Events {
			require.GreaterOrEqual(s, s.stepOf(e.Kv.ModRevision), step)
			step = s.stepOf(e.Kv.ModRevision)
			lines = append(lines, fmt.Sprintf("%05d %s %q=%q was %q %t %t\n", step, e.Type, e.Kv.Key, e.Kv.Value, e.PrevKv.GetValue(), e.PrevKv != nil, e.IsCreate()))
		}
	}
	// The endpoint deletes the keys of a range in no set order.
	slices.SortFunc(lines, cmp.Compare)
	return fmt.Sprint(lines)
}

func TestSameAnswersAsEtcd(t *testing.T) {
	testkit.QuietLogs(t)
	for seed := range uint64(*differentialSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			c := newCluster(t, fakespanner.Config{Seed: seed, Partitions: 1})
			begin := func(clients ...*clientv3.Client) *script {
				lease, err := clients[0].Grant(t.Context(), 3600)
				require.NoError(t, err)
				s := &script{side: &side{clients: clients, steps: []int64{0}, lease: lease.ID}, cluster: c, random: rand.New(rand.NewPCG(seed, 0))}
				s.do(clientv3.OpPut("/a", "first"))
				return s
			}
			etcd := begin(etcdtest.Start(t).Client)
			// Every other seed is a tenant with own keys, which must be an etcd of its own.
			config := spannerstore.EtcdConfig{Tenants: seed%2 == 1}
			if config.Tenants {
				c.addTenant("blue", engine.Settings{OwnKeys: true})
			}
			endpoint := begin(c.client("blue", c.start(config)), c.client("blue", c.start(config)))
			for i := range 600 {
				require.Equal(t, etcd.request(), endpoint.request(), "request %d", i)
			}
			require.Greater(t, len(etcd.steps), 100)
			require.Positive(t, etcd.compacted)
		})
	}
}
