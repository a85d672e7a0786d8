// Package fakeserver serves the fake Spanner over Spanner's gRPC API, for tests
// only. Through it the real client meets what the emulator never does: concurrent
// transactions, ties, splits, chunked values, resumed streams and documented errors.
//
// It knows only the calls and statements that this library and its tests make.
package fakeserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// callsAConnection is what Google's front end allows. More wait in the client.
const callsAConnection = 100

// Server is a running server.
type Server struct {
	spannerpb.UnimplementedSpannerServer

	// Host is its address.
	Host string

	// emulating is whether clients take the server for Google's emulator.
	emulating    bool
	deferCommits atomic.Bool

	mu        sync.Mutex
	databases map[string]*database
	sessions  map[string]*session
	serial    int
	refusal   error
	// extraReaders is the answer to a query of the change stream that the fake refuses.
	extraReaders error
	stats        Stats
}

// Stats count what only this server does.
type Stats struct {
	ChunkedValues, ResumedStreams, RepeatedCommits int
	// CancelledAnswers counts the calls that were cancelled between their last part and their trailers.
	CancelledAnswers int
	// MostTransactions is the most commits that were in flight at once.
	MostTransactions int
	committing       int
}

// Plus returns the counts of two runs together.
func (s Stats) Plus(other Stats) Stats {
	return Stats{
		ChunkedValues: s.ChunkedValues + other.ChunkedValues, ResumedStreams: s.ResumedStreams + other.ResumedStreams,
		RepeatedCommits: s.RepeatedCommits + other.RepeatedCommits, MostTransactions: max(s.MostTransactions, other.MostTransactions),
		CancelledAnswers: s.CancelledAnswers + other.CancelledAnswers,
	}
}

type session struct {
	*fakespanner.Client
	database     *database
	databaseName string
	transactions sync.Map
	// lost ends the session's calls in flight.
	lost context.Context
	lose context.CancelFunc
}

// Start serves on a free loopback port until the test ends.
func Start(t testing.TB) *Server {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return Serve(t, listener)
}

// Serve serves on listener until the test ends. It has no admin API, which a server must be able to do without.
func Serve(t testing.TB, listener net.Listener) *Server {
	s := newServer(listener)
	t.Cleanup(s.serve(listener, func(*grpc.Server) {}))
	return s
}

// New serves on listener until stop, with the admin API.
func New(listener net.Listener) (s *Server, stop func()) {
	s = newServer(listener)
	return s, s.serve(listener, databaseAdmin{server: s}.register)
}

func newServer(listener net.Listener) *Server {
	return &Server{
		Host: listener.Addr().String(), databases: map[string]*database{}, sessions: map[string]*session{},
		extraReaders: status.Error(codes.ResourceExhausted, fakespanner.ErrRefused.Error()),
	}
}

// serve closes a connection that pings more often than Google's client does.
func (s *Server) serve(listener net.Listener, registerMore func(*grpc.Server)) (stop func()) {
	server := grpc.NewServer(grpc.MaxRecvMsgSize(256<<20), grpc.MaxConcurrentStreams(callsAConnection), grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 119 * time.Second}))
	spannerpb.RegisterSpannerServer(server, s)
	registerMore(server)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It ends only by Stop.
	return func() {
		server.Stop()
		serving.Wait()
	}
}

// Create adds a database that has the schema, under one name or more.
func (s *Server) Create(spanner *fakespanner.Spanner, names ...string) {
	created := newDatabase(spanner)
	for _, statement := range schema.Statements() {
		if err := created.applyDDL(statement); err != nil {
			panic(err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range names {
		s.databases[name] = created
	}
}

// find needs the lock.
func (s *Server) find(name string) (*database, error) {
	if s.refusal != nil {
		return nil, s.refusal
	}
	if s.databases[name] == nil {
		return nil, status.Error(codes.NotFound, "Database not found: "+name)
	}
	return s.databases[name], nil
}

var databases atomic.Int64

// NewDatabase adds a database that is quick enough to be used in real time. Its
// commits tie, and its partitions split and merge until the test ends.
func (s *Server) NewDatabase(t testing.TB) (name string, database *fakespanner.Spanner) {
	const ms = time.Millisecond
	return s.NewDatabaseWith(t, fakespanner.Config{Tick: 2 * ms, ReadLatency: ms, CommitLatency: 3 * ms, StreamDelay: 5 * ms})
}

// NewDatabaseWith is NewDatabase with other timings.
func (s *Server) NewDatabaseWith(t testing.TB, config fakespanner.Config) (name string, database *fakespanner.Spanner) {
	serial := databases.Add(1)
	config.Seed, config.Partitions = uint64(serial), 3
	name = fmt.Sprint("projects/test-project/instances/fake/databases/served-", serial)
	database = fakespanner.New(config)
	s.Create(database, name)
	var reshaping sync.WaitGroup
	t.Cleanup(reshaping.Wait)
	reshaping.Go(func() {
		for n := 0; pause.For(t.Context(), 700*time.Millisecond); n++ {
			reshape(database, n)
		}
	})
	return name, database
}

// reshape splits a partition on even turns, and merges two on odd ones.
func reshape(database *fakespanner.Spanner, turn int) {
	if turn%2 == 0 {
		database.Split(turn)
	} else {
		database.Merge(turn)
	}
}

// Drop removes a database, and its sessions.
func (s *Server) Drop(name string) {
	s.mu.Lock()
	delete(s.databases, name)
	s.mu.Unlock()
	s.LoseSessions(name)
}

// LoseSessions deletes a database's sessions, as Spanner may at any time.
func (s *Server) LoseSessions(database string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, session := range s.sessions {
		if session.databaseName == database {
			session.lose()
			delete(s.sessions, name)
		}
	}
}

// The refusals that Spanner documents for a whole database.
var (
	ErrKeyDisabled = status.Error(codes.FailedPrecondition, "KMS key required by the Spanner resource is not accessible.")
	ErrDenied      = status.Error(codes.PermissionDenied, "Caller is missing IAM permission spanner.databases.read")
)

// Refuse answers every new call with err, until it is called with nil.
func (s *Server) Refuse(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = err
}

// ErrSilence is for AnswerExtraReaders, and never answers.
var ErrSilence = errors.New("silence")

// AnswerExtraReaders sets the answer to a partition's 21st reader.
func (s *Server) AnswerExtraReaders(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.extraReaders = err
}

// Stats returns the counts so far.
func (s *Server) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stats
}

func (s *Server) count(change func(*Stats)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.stats)
}

// CreateSession implements spannerpb.SpannerServer.
func (s *Server) CreateSession(_ context.Context, request *spannerpb.CreateSessionRequest) (*spannerpb.Session, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found, err := s.find(request.GetDatabase())
	if err != nil {
		return nil, err
	}
	s.serial++
	name := fmt.Sprint(request.GetDatabase(), "/sessions/", s.serial)
	created := &session{Client: found.Connect(fmt.Sprint("session ", s.serial)), database: found, databaseName: request.GetDatabase()}
	created.lost, created.lose = context.WithCancel(context.Background())
	s.sessions[name] = created
	return &spannerpb.Session{Name: name, Multiplexed: true}, nil
}

// inSession runs a call, and gives its error the code that Spanner would.
func (s *Server) inSession(ctx context.Context, name string, call func(context.Context, *session) error) error {
	s.mu.Lock()
	found, refusal, extraReaders := s.sessions[name], s.refusal, s.extraReaders
	s.mu.Unlock()
	notFound := status.Error(codes.NotFound, "Session not found: "+name)
	if refusal != nil {
		return refusal
	}
	if found == nil {
		return notFound
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(found.lost, cancel)()
	switch err := call(ctx, found); {
	case err != nil && found.lost.Err() != nil:
		return notFound
	case errors.Is(err, table.ErrAborted):
		return status.Error(codes.Aborted, "Transaction was aborted.")
	case errors.Is(err, table.ErrVersionsExpired):
		return status.Error(codes.FailedPrecondition, "The read's timestamp has exceeded the maximum timestamp staleness")
	case errors.Is(err, table.ErrPartitionGone):
		return status.Error(codes.OutOfRange, err.Error())
	case errors.Is(err, fakespanner.ErrRefused) && errors.Is(extraReaders, ErrSilence):
		<-ctx.Done()
		return ctx.Err()
	case errors.Is(err, fakespanner.ErrRefused):
		return extraReaders
	case errors.Is(err, fakespanner.ErrInjected):
		return status.Error(codes.Unavailable, err.Error())
	default:
		return err
	}
}

func unknown(what ...string) error {
	return status.Error(codes.InvalidArgument, "the fake does not know "+strings.Join(what, " "))
}
