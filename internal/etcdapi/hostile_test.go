package etcdapi_test

import (
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

var hostileSeeds = flag.Int("hostile-seeds", 4, "how many seeds TestHostileTenantGetsTheAnswersThatItGetsAlone runs")

// The hostile tenant is m. Its neighbours' names sort on both sides of its own, and start with it.
var (
	neighbours = []string{"l", "m.", "m0", "mm"}
	ownKeys    = []string{"/m/", "/m/a", "/m/a/1", "/m/b", "/m/\xff", "/m0"}
	oddKeys    = []string{
		"", "\x00", "\x01", "/", "/m", "/m/\x00", "/m0\x00", "/m/../l/pods/1", "/l/", "/l/pods/", "/l/pods0", "/m./pods/1", "/m0/pods0", "/mm/pods/1", "\xff", "../l/pods/1",
		"compact_rev_key", "health", table.RecordPrefix + "/l/", table.UsagePrefix + "l", table.TenantFloorPrefix + "l", table.LaneKey(1), "/m/" + strings.Repeat("k/", 4100),
	}
)

// hostile fills each field of a request with anything that its type allows, or leaves it out.
type hostile struct {
	*side
	*cluster
	random *rand.Rand
	conn   *grpc.ClientConn
	// favourite is the key that most fields of one request get, so that some transactions are served.
	favourite string
}

func (h *hostile) fill(message protoreflect.Message, depth int) {
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		if h.random.Float64() > chanceOf(field) || field.Message() != nil && depth == 0 {
			continue
		}
		if !field.IsList() {
			message.Set(field, h.valueOf(field, message.NewField(field), depth))
			continue
		}
		for range 1 + h.random.IntN(3)/2 {
			list := message.Mutable(field).List()
			list.Append(h.valueOf(field, list.NewElement(), depth))
		}
	}
}

func chanceOf(field protoreflect.FieldDescriptor) float64 {
	switch name := string(field.Name()); {
	case name == "key":
		return 0.98
	case name == "request_txn", name == "range_end" && field.ContainingMessage().Name() == "Compare":
		return 0.02
	case field.Message() != nil, slices.Contains([]string{"range_end", "value", "prev_kv", "revision", "start_revision", "limit"}, name):
		return 0.6
	default:
		return 0.08
	}
}

func (h *hostile) valueOf(field protoreflect.FieldDescriptor, empty protoreflect.Value, depth int) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.MessageKind:
		h.fill(empty.Message(), depth-1)
		return empty
	case protoreflect.BoolKind:
		return protoreflect.ValueOfBool(true)
	case protoreflect.EnumKind:
		return protoreflect.ValueOfEnum(protoreflect.EnumNumber(h.random.IntN(5)))
	case protoreflect.BytesKind:
		key := testkit.Pick(h.random, h.favourite, h.favourite, h.favourite, h.favourite, testkit.Pick(h.random, oddKeys...))
		if field.Name() == "range_end" {
			key = testkit.Pick(h.random, testkit.Pick(h.random, ownKeys...), testkit.Pick(h.random, oddKeys...))
		}
		return protoreflect.ValueOfBytes([]byte(key))
	case protoreflect.Int64Kind:
		if strings.HasSuffix(string(field.Name()), "revision") && h.random.IntN(3) > 0 {
			step := h.steps[max(len(h.steps)-1-h.random.IntN(8), 1)]
			if field.Name() == "start_revision" {
				// The step itself may be the last deletion of several, which come in no set order.
				step++
			}
			return protoreflect.ValueOfInt64(step)
		}
		// A lease must outlast the test.
		small := map[bool]int64{false: 1, true: 1 << 20}[field.Name() == "lease"]
		return protoreflect.ValueOfInt64(testkit.Pick(h.random, math.MinInt64, -1, small, 2*small, 1<<40, math.MaxInt64))
	default:
		return empty
	}
}

// describe names each revision by the hostile tenant's own step.
func (h *hostile) describe(message proto.Message) string {
	require.NoError(h, protorange.Range(message.ProtoReflect(), func(at protopath.Values) error {
		part, ok := at.Index(-1).Value.Interface().(protoreflect.Message)
		if !ok {
			return nil
		}
		if header := part.Descriptor().Fields().ByName("header"); header != nil {
			part.Clear(header)
		}
		for _, name := range []protoreflect.Name{"mod_revision", "create_revision", "compact_revision"} {
			if field := part.Descriptor().Fields().ByName(name); field != nil {
				part.Set(field, protoreflect.ValueOfInt64(int64(h.stepOf(part.Get(field).Int()))))
			}
		}
		return nil
	}))
	return fmt.Sprint(message)
}

func (h *hostile) call(method string, request, response proto.Message) string {
	h.fill(request.ProtoReflect(), 3)
	before := len(h.written())
	if err := h.conn.Invoke(h.Context(), "/etcdserverpb."+method, request, response); err != nil {
		return fmt.Sprint(method, err)
	}
	if _, compacts := response.(*pb.CompactionResponse); !compacts && (len(h.written()) > before || wroteCompactRevKey(request, response)) {
		h.steps = append(h.steps, response.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader().Revision)
	}
	return method + " served " + h.describe(response)
}

func wroteCompactRevKey(request, response proto.Message) bool {
	answer := fmt.Sprint(response)
	_, put := response.(*pb.PutResponse)
	return strings.Contains(fmt.Sprint(request), "compact_rev_key") && (put || strings.Contains(answer, "response_put") || strings.Contains(answer, "deleted"))
}

func (h *hostile) written() []table.Change {
	return slices.DeleteFunc(h.fake.Log(), func(change table.Change) bool { return !strings.HasPrefix(change.Key, "/m/") })
}

// watch describes all that comes until the stream falls silent.
func (h *hostile) watch() string {
	ctx, cancel := context.WithTimeout(h.Context(), 300*ms)
	defer cancel()
	request := &pb.WatchCreateRequest{}
	h.fill(request.ProtoReflect(), 1)
	stream, err := pb.NewWatchClient(h.conn).Watch(ctx)
	require.NoError(h, err)
	require.NoError(h, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}))
	var lines []string
	for response, err := stream.Recv(); err == nil; response, err = stream.Recv() {
		for _, event := range response.Events {
			lines = append(lines, h.describe(event))
		}
		if response.Created || response.Canceled {
			lines = append(lines, h.describe(response))
		}
	}
	// The keys of a range are deleted in no set order.
	slices.Sort(lines)
	return fmt.Sprint("watch ", lines)
}

func (h *hostile) request() string {
	h.favourite = testkit.Pick(h.random, ownKeys...)
	switch kind := h.random.IntN(100); {
	case kind < 25:
		return h.call("KV/Put", &pb.PutRequest{}, &pb.PutResponse{})
	case kind < 60:
		return h.call("KV/Range", &pb.RangeRequest{}, &pb.RangeResponse{})
	case kind < 80:
		return h.call("KV/Txn", &pb.TxnRequest{}, &pb.TxnResponse{})
	case kind < 85:
		return h.call("KV/DeleteRange", &pb.DeleteRangeRequest{}, &pb.DeleteRangeResponse{})
	case kind < 87:
		return h.call("KV/Compact", &pb.CompactionRequest{}, &pb.CompactionResponse{})
	case kind < 89:
		return h.call("Maintenance/Status", &pb.StatusRequest{}, &pb.StatusResponse{})
	case kind < 90:
		return h.call("Auth/UserList", &pb.AuthUserListRequest{}, &pb.AuthUserListResponse{})
	default:
		return h.watch()
	}
}

// keepBusy has each neighbour write, list in pages and compact, and drops one again and again.
func (c *cluster) keepBusy(r *replica) (stop func()) {
	var clients []*clientv3.Client
	for _, name := range neighbours {
		clients = append(clients, c.client(name, r))
	}
	rounds := make([]int, len(neighbours))
	return c.repeat(len(neighbours), func(ctx context.Context, id int) {
		rounds[id]++
		pods := "/" + neighbours[id] + "/pods/"
		written, err := clients[id].Put(ctx, fmt.Sprint(pods, rounds[id]%5), "a neighbour's secret")
		_, _ = clients[id].Get(ctx, pods, clientv3.WithPrefix(), clientv3.WithLimit(1))
		switch {
		case err != nil || rounds[id]%10 > 0:
		case id%2 == 0:
			_, _ = clients[id].Compact(ctx, written.Header.Revision)
		default:
			c.drop(table.TenantPrefix(neighbours[id]))
		}
		time.Sleep(100 * ms)
	})
}

func TestHostileTenantGetsTheAnswersThatItGetsAlone(t *testing.T) {
	for seed := range uint64(*hostileSeeds) {
		answers := func(withNeighbours bool) (answers []string) {
			simulate(t, func(c *cluster) {
				// With one byte of history in memory, watches are served by replay.
				c.historyBytes = int64(seed / 2 % 2)
				r := c.start(spannerstore.EtcdConfig{Tenants: true, AdminNames: []string{"root"}})
				c.addTenant("m", engine.Settings{OwnKeys: seed%2 == 1})
				if withNeighbours {
					defer c.keepBusy(r)()
				}
				client := c.client("m", r)
				h := &hostile{side: &side{steps: []int64{0, c.put(client, "/m/a", "")}}, cluster: c, random: rand.New(rand.NewPCG(seed, 1)), conn: client.ActiveConnection()}
				for range 400 {
					answers = append(answers, h.request())
				}
			})
			return answers
		}
		alone, beside := answers(false), answers(true)
		for i := range alone {
			require.Equal(t, alone[i], beside[i], "request %d of seed %d", i, seed)
		}
		for _, kind := range []string{"Put served", "Range served kvs", "Txn served", "kv:{"} {
			require.Contains(t, strings.Join(alone, "\n"), kind, "seed %d is too tame", seed)
		}
	}
}
