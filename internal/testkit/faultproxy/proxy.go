// Package faultproxy is a loopback gRPC proxy for tests and benchmarks. It stands
// between a Spanner client and the emulator, to count calls and to spoil them.
package faultproxy

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"path"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

const maxMessageBytes = 256 << 20

// Call is one RPC.
type Call struct {
	// Method is the short name, such as Commit.
	Method string
	// Tag is the request tag, if there is one.
	Tag     string
	Request proto.Message
	// Rows is how many rows have been returned.
	Rows int
}

// Traffic is a sum of reads and queries, and of what they have returned.
type Traffic struct{ Calls, Rows, Bytes int }

// Fault is what to do to a call. The zero value is nothing.
type Fault struct {
	Delay time.Duration
	// Refuse is returned in place of making the call. ABORTED promises that a commit had
	// no effect, so one that is sent again after its reply was lost is spared that.
	Refuse error
	// LoseReply is returned in place of the reply to a call that succeeded.
	LoseReply error
}

// Proxy is a running proxy.
type Proxy struct {
	// Host is a value for SPANNER_EMULATOR_HOST.
	Host string

	server   *grpc.Server
	upstream *grpc.ClientConn
	served   chan struct{}

	mu     sync.Mutex
	inject func(Call) Fault
	// calls is nil unless they are being recorded.
	calls []*Call
	reads map[string]Traffic
	// unanswered has the IDs of the transactions whose commit lost its reply.
	unanswered map[string]bool
	// era ends the calls in flight when it is cut.
	era context.Context
	cut context.CancelFunc
}

// Start listens on a free loopback port, and forwards to target.
func Start(target string) (*Proxy, error) {
	upstream, err := grpc.NewClient("passthrough:///"+target, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, errors.Join(err, upstream.Close())
	}
	p := &Proxy{Host: listener.Addr().String(), upstream: upstream, served: make(chan struct{}), reads: map[string]Traffic{}, unanswered: map[string]bool{}}
	p.era, p.cut = context.WithCancel(context.Background())
	p.server = grpc.NewServer(grpc.UnknownServiceHandler(p.handle), grpc.MaxRecvMsgSize(maxMessageBytes), grpc.WaitForHandlers(true))
	go func() {
		defer close(p.served)
		_ = p.server.Serve(listener) // It ends only by Close.
	}()
	return p, nil
}

// Close ends all calls and stops listening.
func (p *Proxy) Close() {
	p.server.Stop()
	<-p.served
	_ = p.upstream.Close() // It fails only if it is closed already.
}

// ClientOptions send one client through the proxy, while SPANNER_EMULATOR_HOST is set.
func (p *Proxy) ClientOptions() []option.ClientOption {
	return []option.ClientOption{option.WithEndpoint("passthrough:///" + p.Host)}
}

// Inject sets the function that picks each call's fault, or with nil ends all
// faults. It is called for one call at a time.
func (p *Proxy) Inject(pick func(Call) Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inject = pick
}

// Cut ends every call in flight with UNAVAILABLE.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
	p.era, p.cut = context.WithCancel(context.Background())
}

// Outage makes Spanner unreachable until the next Inject.
func (p *Proxy) Outage() {
	p.Inject(func(Call) Fault { return Fault{Refuse: status.Error(codes.Unavailable, "injected outage")} })
	p.Cut()
}

// Record returns the calls that began while during ran.
func (p *Proxy) Record(during func()) []Call {
	p.mu.Lock()
	p.calls = []*Call{}
	p.mu.Unlock()
	during()
	p.mu.Lock()
	defer p.mu.Unlock()
	calls := make([]Call, len(p.calls))
	for i, call := range p.calls {
		calls[i] = *call
	}
	p.calls = nil
	return calls
}

// Reads returns the traffic so far by request tag, that of open queries too.
func (p *Proxy) Reads() map[string]Traffic {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.reads)
}

func (p *Proxy) noteReply(call *Call, first bool, rows, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := p.reads[call.Tag]
	if first {
		total.Calls++
	}
	total.Rows += rows - call.Rows
	total.Bytes += bytes
	p.reads[call.Tag], call.Rows = total, rows
}

func (p *Proxy) admit(call *Call) (fault Fault, era context.Context) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.calls != nil {
		p.calls = append(p.calls, call)
	}
	if p.inject != nil {
		fault = p.inject(*call)
	}
	if commit, ok := call.Request.(*spannerpb.CommitRequest); ok {
		if id := string(commit.GetTransactionId()); fault.LoseReply != nil {
			p.unanswered[id] = true
		} else if p.unanswered[id] && status.Code(fault.Refuse) == codes.Aborted {
			fault.Refuse = nil
		}
	}
	return fault, p.era
}

// handle relies on every Spanner method taking a single request.
func (p *Proxy) handle(_ any, client grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(client)
	requestType, replyType, err := messageTypes(method)
	if err != nil {
		return status.Error(codes.Unimplemented, err.Error())
	}
	call := &Call{Method: path.Base(method), Request: requestType.New().Interface()}
	if err := client.RecvMsg(call.Request); err != nil {
		return err
	}
	if tagged, ok := call.Request.(interface {
		GetRequestOptions() *spannerpb.RequestOptions
	}); ok {
		call.Tag = tagged.GetRequestOptions().GetRequestTag()
	}
	fault, era := p.admit(call)
	ctx, cancel := context.WithCancel(client.Context())
	defer cancel()
	defer context.AfterFunc(era, cancel)()

	select {
	case <-time.After(fault.Delay):
	case <-ctx.Done():
	}
	if fault.Refuse != nil {
		return fault.Refuse
	}
	err = p.forward(ctx, method, call, replyType, func(reply proto.Message) error {
		if fault.LoseReply != nil {
			return fault.LoseReply
		}
		return client.SendMsg(reply)
	})
	if err != nil && era.Err() != nil {
		return status.Error(codes.Unavailable, "injected cut")
	}
	return err
}

func (p *Proxy) forward(ctx context.Context, method string, call *Call, replyType protoreflect.MessageType, send func(proto.Message) error) error {
	headers, _ := metadata.FromIncomingContext(ctx)
	server, err := p.upstream.NewStream(metadata.NewOutgoingContext(ctx, headers), &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return err
	}
	if err := server.SendMsg(call.Request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	columns, values := 0, 0
	for {
		reply := replyType.New().Interface()
		if err := server.RecvMsg(reply); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if part, ok := reply.(*spannerpb.PartialResultSet); ok {
			first := columns == 0
			columns = max(columns, len(part.GetMetadata().GetRowType().GetFields()), 1)
			if values += len(part.GetValues()); part.GetChunkedValue() {
				values--
			}
			p.noteReply(call, first, values/columns, proto.Size(part))
		}
		if err := send(reply); err != nil {
			return err
		}
	}
}

func messageTypes(method string) (request, reply protoreflect.MessageType, err error) {
	name := protoreflect.FullName(strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", "."))
	descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(name)
	if err != nil {
		return nil, nil, err
	}
	described := descriptor.(protoreflect.MethodDescriptor)
	if request, err = protoregistry.GlobalTypes.FindMessageByName(described.Input().FullName()); err != nil {
		return nil, nil, err
	}
	reply, err = protoregistry.GlobalTypes.FindMessageByName(described.Output().FullName())
	return request, reply, err
}
