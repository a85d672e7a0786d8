package fakeserver

import (
	"context"
	"net"
	"strings"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// Emulation is what tests ask of the emulator through its flags.
type Emulation struct {
	// AbortCommits aborts one commit in twenty.
	AbortCommits bool
	// ReshapeInterval is the time between one split or merge of a partition and the next. Zero has none.
	ReshapeInterval time.Duration
}

// Emulate serves in place of Google's emulator until ctx ends. Clients create their databases through the admin API.
func Emulate(ctx context.Context, listener net.Listener, emulation Emulation) {
	s := newServer(listener)
	s.emulating = true
	stop := s.serve(listener, databaseAdmin{server: s, abortCommits: emulation.AbortCommits}.register)
	defer stop()
	for n := 0; emulation.ReshapeInterval > 0 && pause.For(ctx, emulation.ReshapeInterval); n++ {
		s.mu.Lock()
		for _, database := range s.databases {
			reshape(database.Spanner, n)
		}
		s.mu.Unlock()
	}
	<-ctx.Done()
}

// instanceAdmin keeps nothing, as a database can be created in any instance.
type instanceAdmin struct {
	instancepb.UnimplementedInstanceAdminServer
}

func (instanceAdmin) CreateInstance(_ context.Context, request *instancepb.CreateInstanceRequest) (*longrunningpb.Operation, error) {
	return finished(request.GetInstance())
}

type databaseAdmin struct {
	databasepb.UnimplementedDatabaseAdminServer

	server       *Server
	abortCommits bool
}

func (a databaseAdmin) register(server *grpc.Server) {
	instancepb.RegisterInstanceAdminServer(server, instanceAdmin{})
	databasepb.RegisterDatabaseAdminServer(server, a)
}

func (a databaseAdmin) CreateDatabase(_ context.Context, request *databasepb.CreateDatabaseRequest) (*longrunningpb.Operation, error) {
	name := request.GetParent() + "/databases/" + strings.Trim(strings.TrimPrefix(request.GetCreateStatement(), "CREATE DATABASE "), "`\"")
	created := newDatabase(fakespanner.New(fakespanner.Config{}))
	created.postgreSQL = request.GetDatabaseDialect() == databasepb.DatabaseDialect_POSTGRESQL
	if a.abortCommits {
		created.SetFaults(fakespanner.Faults{Abort: 0.05})
	}
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	if a.server.databases[name] != nil {
		return nil, status.Error(codes.AlreadyExists, "Database already exists: "+name)
	}
	a.server.databases[name] = created
	return finished(&databasepb.Database{Name: name})
}

func (a databaseAdmin) DropDatabase(_ context.Context, request *databasepb.DropDatabaseRequest) (*emptypb.Empty, error) {
	a.server.Drop(request.GetDatabase())
	return &emptypb.Empty{}, nil
}

// UpdateDatabaseDdl keeps the statements before one that fails, as Spanner does.
func (a databaseAdmin) UpdateDatabaseDdl(_ context.Context, request *databasepb.UpdateDatabaseDdlRequest) (*longrunningpb.Operation, error) {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	found, err := a.server.find(request.GetDatabase())
	if err != nil {
		return nil, err
	}
	for _, statement := range request.GetStatements() {
		if err := found.applyDDL(statement); err != nil {
			return nil, err
		}
	}
	return finished(&emptypb.Empty{})
}

func (a databaseAdmin) GetDatabaseDdl(_ context.Context, request *databasepb.GetDatabaseDdlRequest) (*databasepb.GetDatabaseDdlResponse, error) {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	found, err := a.server.find(request.GetDatabase())
	if err != nil {
		return nil, err
	}
	return &databasepb.GetDatabaseDdlResponse{Statements: found.appliedDDL()}, nil
}

func finished(result proto.Message) (*longrunningpb.Operation, error) {
	response, err := anypb.New(result)
	return &longrunningpb.Operation{Done: true, Result: &longrunningpb.Operation_Response{Response: response}}, err
}
