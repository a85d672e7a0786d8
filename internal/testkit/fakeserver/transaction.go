package fakeserver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// lostReplies are how a commit of unknown outcome shows. The client asks again after the first.
var lostReplies = []error{
	status.Error(codes.Unavailable, "connection reset"),
	status.Error(codes.DeadlineExceeded, "deadline exceeded"),
	status.Error(codes.Internal, "stream terminated by RST_STREAM with error code: INTERNAL_ERROR"),
}

type transaction struct {
	table.Transaction
	serial int
	// turn admits one commit at a time.
	turn chan struct{}
	// tried is whether a commit has come. Another is told how that one ended.
	tried bool
	at    revision.Timestamp
}

func (s *Server) begin(ctx context.Context, session *session, keys []string) (rowsRead, error) {
	begun, rows, err := session.Begin(ctx, keys)
	if err != nil {
		return rowsRead{}, err
	}
	s.mu.Lock()
	s.serial++
	created := &transaction{Transaction: begun, serial: s.serial, turn: make(chan struct{}, 1)}
	s.mu.Unlock()
	id := fmt.Sprint(created.serial)
	session.transactions.Store(id, created)
	return rowsRead{
		rows: rows, transaction: &spannerpb.Transaction{Id: []byte(id)},
		precommit: &spannerpb.MultiplexedSessionPrecommitToken{PrecommitToken: []byte(id), SeqNum: 1},
	}, nil
}

// Commit implements spannerpb.SpannerServer.
func (s *Server) Commit(ctx context.Context, request *spannerpb.CommitRequest) (response *spannerpb.CommitResponse, err error) {
	err = s.inSession(ctx, request.GetSession(), func(ctx context.Context, session *session) error {
		found, ok := session.transactions.Load(string(request.GetTransactionId()))
		if !ok || !bytes.Equal(request.GetPrecommitToken().GetPrecommitToken(), request.GetTransactionId()) {
			return unknown("this transaction, or its precommit token")
		}
		if write, external := found.(*externalWrite); external {
			response = write.commit(session, request.GetMutations())
			return nil
		}
		if s.deferCommits.Load() {
			retry := &spannerpb.CommitResponse_PrecommitToken{PrecommitToken: request.GetPrecommitToken()}
			response = &spannerpb.CommitResponse{MultiplexedSessionRetry: retry}
			return nil
		}
		at, err := s.commit(ctx, found.(*transaction), request.GetMutations())
		response = &spannerpb.CommitResponse{CommitTimestamp: timestamppb.New(at.Time())}
		return err
	})
	return response, err
}

// DeferCommits answers every commit with "not committed yet", and applies none.
func (s *Server) DeferCommits(on bool) { s.deferCommits.Store(on) }

func (s *Server) commit(ctx context.Context, t *transaction, mutations []*spannerpb.Mutation) (revision.Timestamp, error) {
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if t.tried {
		if s.count(func(stats *Stats) { stats.RepeatedCommits++ }); t.at == 0 {
			return 0, table.ErrAborted
		}
		return t.at, nil
	}
	s.count(func(stats *Stats) {
		stats.committing++
		stats.MostTransactions = max(stats.MostTransactions, stats.committing)
	})
	defer s.count(func(stats *Stats) { stats.committing-- })
	at, err := t.Commit(ctx, fakespanner.MutationsOf(decodeRows(mutations)))
	if t.tried, t.at = true, fakespanner.CommittedAt(t.Transaction); errors.Is(err, fakespanner.ErrInjected) {
		err = lostReplies[t.serial%len(lostReplies)]
	}
	return at, err
}

// decodeRows gives a row that asks for the commit's timestamp a CommitTime that is not positive.
func decodeRows(encoded []*spannerpb.Mutation) (rows []fakespanner.StoredRow) {
	for _, mutation := range encoded {
		for _, key := range mutation.GetDelete().GetKeySet().GetKeys() {
			rows = append(rows, fakespanner.StoredRow{Mutation: table.Mutation{Key: keyOf(key), Delete: true}})
		}
		write := cmp.Or(mutation.GetInsertOrUpdate(), mutation.GetInsert())
		for _, row := range write.GetValues() {
			cells := map[string]*value{}
			for i, name := range write.GetColumns() {
				cells[name] = row.GetValues()[i]
			}
			rows = append(rows, fakespanner.StoredRow{CommitTime: timestampOf(cells["commit_time"]), Mutation: table.Mutation{
				Key: string(bytesOf(cells["key"])), Value: bytesOf(cells["value"]), Position: int(numberOf(cells["position"])),
				Manifest: bytesOf(cells["manifest"]), TTL: time.Duration(numberOf(cells["ttl_seconds"])) * time.Second,
				ExpiryHint: revision.Timestamp(numberOf(cells["expiry_hint"])),
			}})
		}
	}
	return rows
}

// Rollback implements spannerpb.SpannerServer.
func (s *Server) Rollback(ctx context.Context, request *spannerpb.RollbackRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.inSession(ctx, request.GetSession(), func(_ context.Context, session *session) error {
		session.transactions.Delete(string(request.GetTransactionId()))
		return nil
	})
}
