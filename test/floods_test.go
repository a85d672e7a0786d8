//go:build floods

package test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/faultproxy"
)

// These tests are `make test-tenants`. They measure a real replica's resident memory, on the fake Spanner.
var floodedBinary = flag.String("command", "", "the spannerstore binary")

// Each connection that is refused would be a line.
func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)) }

const (
	mebibyte = 1 << 20
	// floodTime is long enough for a replica to drop a client that does not read, and to fill up again.
	floodTime = 7 * time.Second
)

// site is a replica with a quiet tenant, whose calls must all succeed.
type site struct {
	*testing.T
	fake      *fakespanner.Spanner
	proxy     *faultproxy.Proxy
	authority *certs.Authority
	address   string
	pid       int
	calls     sync.WaitGroup
}

func newSite(t *testing.T, flags ...string) *site {
	config := fakespanner.Production
	config.Partitions = 1
	s, server := &site{T: t, fake: fakespanner.New(config), authority: certs.NewAuthority()}, fakeserver.Start(t)
	server.Create(s.fake, enginetest.FakeDatabase)
	var err error
	s.proxy, err = faultproxy.Start(server.Host)
	require.NoError(t, err)
	t.Cleanup(s.proxy.Close)
	files, err := s.authority.Write(t.TempDir(), "server")
	require.NoError(t, err)
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s.address = free.Addr().String()
	require.NoError(t, free.Close())

	replica := exec.CommandContext(t.Context(), *floodedBinary, slices.Concat([]string{
		"serve", "--tenants", "--database=" + enginetest.FakeDatabase, "--listen-client-urls=https://" + s.address,
		"--spanner-endpoint=" + s.proxy.Host, "--spanner-omni", "--spanner-plain-text",
	}, files.ServerFlags(), flags)...)
	replica.Env = append(os.Environ(), "SPANNER_EMULATOR_HOST="+s.proxy.Host)
	log, err := os.Create(filepath.Join(t.TempDir(), "serve.log"))
	require.NoError(t, err)
	replica.Stderr = log
	require.NoError(t, replica.Start())
	s.pid = replica.Process.Pid
	t.Cleanup(func() {
		s.calls.Wait()
		_ = replica.Wait() // The test's context has killed it.
		if text, err := os.ReadFile(log.Name()); t.Failed() && err == nil {
			t.Logf("%s", text)
		}
	})
	testkit.Eventually(t, "the replica listens", func() bool {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", s.address)
		return err == nil && conn.Close() == nil
	})
	s.put("quiet", "k", 1)
	return s
}

func (s *site) client(name string) *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{s.address}, TLS: s.authority.Config(name), Logger: zap.NewNop()})
	require.NoError(s, err)
	s.Cleanup(func() { _ = client.Close() })
	return client
}

func (s *site) put(name, key string, size int) {
	_, err := s.client(name).Put(s.Context(), "/"+name+"/"+key, strings.Repeat("v", size))
	require.NoError(s, err)
}

// fill writes past the replica. The fake keeps the one value that the rows share.
func (s *site) fill(prefix string, count, size int) {
	store, value := enginetest.On(s, s.fake.Connect(prefix)), make([]byte, size)
	for first := 0; first < count; first += 100 {
		var writes []table.Write
		for i := first; i < min(first+100, count); i++ {
			writes = append(writes, table.Write{Key: fmt.Sprintf("%s%06d", prefix, i), Value: value})
		}
		_, err := store.WriteAll(s.Context(), writes)
		require.NoError(s, err)
	}
}

// sharedBytes sends one encoding any number of times, and decodes nothing, so that the test needs no copy for each call.
type sharedBytes struct{}

func (sharedBytes) Name() string { return "proto" }
func (sharedBytes) Marshal(encoded any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(encoded.([]byte))}, nil
}
func (sharedBytes) Unmarshal(mem.BufferSlice, any) error { return nil }

// dial returns a connection that takes in only what is asked of it.
func (s *site) dial(name string) *grpc.ClientConn {
	conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(credentials.NewTLS(s.authority.Config(name))), grpc.WithStaticStreamWindowSize(64<<10),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(sharedBytes{}), grpc.MaxCallRecvMsgSize(1<<30)))
	require.NoError(s, err)
	s.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s *site) encode(request proto.Message) []byte {
	encoded, err := proto.Marshal(request)
	require.NoError(s, err)
	return encoded
}

// call makes so many calls at once, spread over the requests, and reads the answers.
func (s *site) call(name string, count int, method string, requests ...proto.Message) {
	conn := s.dial(name)
	var encoded [][]byte
	for _, request := range requests {
		encoded = append(encoded, s.encode(request))
	}
	for i := range count {
		s.calls.Go(func() { _ = conn.Invoke(s.Context(), method, encoded[i%len(encoded)], nil) })
	}
}

// askAndIgnore makes so many calls, and reads no answer.
func (s *site) askAndIgnore(conn *grpc.ClientConn, count int, method string, request proto.Message) {
	encoded := s.encode(request)
	for range count {
		// A flood goes on whatever is refused.
		if stream, err := conn.NewStream(s.Context(), &grpc.StreamDesc{ClientStreams: method == pb.Watch_Watch_FullMethodName}, method); err == nil {
			_ = stream.SendMsg(encoded)
		}
	}
}

func (s *site) peakMiB() int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.pid))
	require.NoError(s, err)
	kibibytes, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(s, err)
	return kibibytes >> 10
}

// endure runs a flood beside the quiet tenant, and requires the replica to stay within mostMiB.
func (s *site) endure(mostMiB int, flood func()) {
	quiet, start := s.client("quiet"), s.peakMiB()
	var over atomic.Bool
	var calling sync.WaitGroup
	calling.Go(func() {
		for events := quiet.Watch(s.Context(), "/quiet/k"); !over.Load(); time.Sleep(20 * time.Millisecond) {
			ctx, cancel := context.WithTimeout(s.Context(), testkit.Patience)
			_, putErr := quiet.Put(ctx, "/quiet/k", strings.Repeat("v", 10<<10))
			_, getErr := quiet.Get(ctx, "/quiet/", clientv3.WithPrefix())
			cancel()
			if !assert.NoError(s, putErr) || !assert.NoError(s, getErr) || !assert.NotEmpty(s, (<-events).Events) {
				return
			}
		}
	})
	flood()
	time.Sleep(floodTime)
	over.Store(true)
	calling.Wait()
	s.Logf("the replica went from %d to %d MiB", start, s.peakMiB())
	require.LessOrEqual(s, s.peakMiB(), mostMiB)
}

func rangeOf(prefix string) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix))}
}

func watchOf(prefix string) *pb.WatchRequest {
	keys := rangeOf(prefix)
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: keys.Key, RangeEnd: keys.RangeEnd, PrevKv: true}}}
}

func largePuts(name string) (puts []proto.Message) {
	for i := range 20 {
		puts = append(puts, &pb.PutRequest{Key: fmt.Appendf(nil, "/%s/large/%d", name, i), Value: make([]byte, 1900<<10)})
	}
	return puts
}

// floods each take a tenant, and how many times the usual count to make.
var floods = map[string]func(s *site, name string, times int){
	"writes of 1.9 MiB at once": func(s *site, name string, times int) {
		s.call(name, 1000*times, pb.KV_Put_FullMethodName, largePuts(name)...)
	},
	"gets of 1 MiB that are not read": func(s *site, name string, times int) {
		s.put(name, "got", mebibyte)
		s.askAndIgnore(s.dial(name), 1000*times, pb.KV_Range_FullMethodName, &pb.RangeRequest{Key: []byte("/" + name + "/got")})
	},
	"watches that are not read": func(s *site, name string, times int) {
		s.askAndIgnore(s.dial(name), 500*times, pb.Watch_Watch_FullMethodName, watchOf("/"+name+"/"))
		time.Sleep(time.Second)
		s.fill("/"+name+"/watched/", 3*times, mebibyte)
	},
	"ranges of 4 MB at once": func(s *site, name string, times int) {
		s.fill("/"+name+"/listed/", 100, 40_000)
		s.call(name, 200*times, pb.KV_Range_FullMethodName, rangeOf("/"+name+"/listed/"))
	},
	"connections": func(s *site, name string, times int) {
		for range 300 * times {
			s.askAndIgnore(s.dial(name), 1, pb.Watch_Watch_FullMethodName, watchOf("/"+name+"/"))
		}
	},
}

func TestFloodOfOneTenant(t *testing.T) {
	for what, flood := range floods {
		for _, times := range []int{1, 10} {
			t.Run(fmt.Sprint(what, " x", times), func(t *testing.T) {
				s := newSite(t)
				s.endure(600, func() { flood(s, "loud", times) })
			})
		}
	}
	t.Run("all at once", func(t *testing.T) {
		s := newSite(t)
		s.endure(600, func() {
			// These leave room for the others' calls, and for a history that a slow watch fills.
			s.askAndIgnore(s.dial("loud"), 1, pb.Watch_Watch_FullMethodName, watchOf("/loud/"))
			floods["connections"](s, "loud", 3)
			for _, what := range []string{"ranges of 4 MB at once", "writes of 1.9 MiB at once"} {
				floods[what](s, "loud", 1)
			}
			time.Sleep(3 * floodTime)
		})
	})
	t.Run("large writes that are retried while Spanner is silent", func(t *testing.T) {
		s := newSite(t)
		s.endure(600, func() {
			// Less than the ten seconds after which every tenant's writes would fail.
			silence, cancel := context.WithTimeout(t.Context(), 6*time.Second)
			defer cancel()
			s.proxy.Inject(func(faultproxy.Call) faultproxy.Fault {
				<-silence.Done()
				return faultproxy.Fault{}
			})
			conn := s.dial("loud")
			for _, put := range largePuts("loud") {
				s.calls.Go(func() {
					for encoded := s.encode(put); silence.Err() == nil; {
						ctx, cancel := context.WithTimeout(silence, 100*time.Millisecond)
						_ = conn.Invoke(ctx, pb.KV_Put_FullMethodName, encoded, nil)
						cancel()
					}
				})
			}
			s.calls.Wait()
		})
	})
}

func TestFloodsOfManyTenants(t *testing.T) {
	s := newSite(t, "--memory-budget=768Mi")
	s.endure(768, func() {
		for i := range 20 {
			name := fmt.Sprint("loud", i)
			s.fill("/"+name+"/listed/", 100, 40_000)
			s.call(name, 50, pb.KV_Range_FullMethodName, rangeOf("/"+name+"/listed/"))
			s.call(name, 20, pb.KV_Put_FullMethodName, largePuts(name)...)
			s.askAndIgnore(s.dial(name), 100, pb.Watch_Watch_FullMethodName, watchOf("/"+name+"/"))
		}
		time.Sleep(3 * floodTime)
	})
}

// An apiserver's watch cache asks for 10,000 objects at a time.
func TestFloodOfAnApiserverThatListsAGigabyte(t *testing.T) {
	const count = 10_000
	s := newSite(t)
	s.endure(600, func() {
		s.fill("/large/secrets/", count, 100_000)
		listed, err := s.client("large").Get(t.Context(), "/large/secrets/", clientv3.WithPrefix(), clientv3.WithLimit(count))
		require.NoError(t, err)
		require.Len(t, listed.Kvs, count)
	})
}
