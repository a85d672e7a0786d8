package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"k8s.io/utils/third_party/forked/golang/btree"

	"github.com/spannerstore/spannerstore/internal/table"
)

// mostWaiting is above the number of a benchmark's writers.
const mostWaiting = 1024

// store is the objects that all the servers share.
type store struct {
	spanner table.Client
	writes  chan *write
	servers []*server

	mu      sync.Mutex
	objects *btree.BTree[*mvccpb.KeyValue]
	// events has every change. The first has revision 2, as in etcd.
	events []*mvccpb.Event
}

// write is one of an apiserver's transactions: a put or a delete, if the key has a revision or a version.
type write struct {
	*pb.TxnRequest
	through *server
	answer  chan *pb.TxnResponse
}

func (w *write) mutation() table.Mutation {
	if put := w.Success[0].GetRequestPut(); put != nil {
		return table.Mutation{Key: string(put.Key), Value: put.Value}
	}
	return table.Mutation{Key: string(w.Success[0].GetRequestDeleteRange().Key), Delete: true}
}

func newStore(spanner table.Client) *store {
	byKey := func(a, b *mvccpb.KeyValue) bool { return bytes.Compare(a.Key, b.Key) < 0 }
	return &store{spanner: spanner, writes: make(chan *write, mostWaiting), objects: btree.New(32, byKey)}
}

func (s *store) revision() int64 { return int64(len(s.events)) + 1 }

// commitAll makes one transaction at a time, as the emulator allows no more.
func (s *store) commitAll(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case first := <-s.writes:
			batch := []*write{first}
			for range len(s.writes) {
				batch = append(batch, <-s.writes)
			}
			err := table.ErrAborted
			for errors.Is(err, table.ErrAborted) {
				err = s.commit(ctx, batch)
			}
			if err != nil {
				return err
			}
		}
	}
}

func (s *store) commit(ctx context.Context, batch []*write) error {
	var keys []string
	var mutations []table.Mutation
	s.mu.Lock()
	for _, w := range batch {
		mutation := w.mutation()
		keys = append(keys, mutation.Key)
		if _, matches := s.compare(w); matches {
			mutations = append(mutations, mutation)
		}
	}
	s.mu.Unlock()
	transaction, _, err := s.spanner.Begin(ctx, keys)
	if err != nil {
		return err
	}
	if len(mutations) == 0 {
		s.answer(batch)
		transaction.Rollback(ctx)
		return nil
	}
	if _, err := transaction.Commit(ctx, mutations); err != nil {
		return err
	}
	s.answer(batch)
	return nil
}

// compare returns the write's object or nil, and whether that is as the write expects.
func (s *store) compare(w *write) (found *mvccpb.KeyValue, matches bool) {
	found, _ = s.objects.Get(&mvccpb.KeyValue{Key: []byte(w.mutation().Key)})
	switch {
	case len(w.Compare) == 0:
		return found, true
	case w.Compare[0].Target == pb.Compare_VERSION:
		return found, found.GetVersion() == w.Compare[0].GetVersion()
	default:
		return found, found.GetModRevision() == w.Compare[0].GetModRevision()
	}
}

func (s *store) answer(batch []*write) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range batch {
		found, matches := s.compare(w)
		op := &pb.ResponseOp{}
		if matches {
			op = s.apply(w, found)
		} else if read := (&pb.RangeResponse{}); len(w.Failure) > 0 {
			if found != nil {
				read.Kvs = []*mvccpb.KeyValue{found}
			}
			op.Response = &pb.ResponseOp_ResponseRange{ResponseRange: read}
		}
		w.answer <- &pb.TxnResponse{Header: header(s.revision()), Succeeded: matches, Responses: []*pb.ResponseOp{op}}
	}
}

func (s *store) apply(w *write, old *mvccpb.KeyValue) *pb.ResponseOp {
	mutation, next := w.mutation(), s.revision()+1
	object := &mvccpb.KeyValue{Key: []byte(mutation.Key), Value: mutation.Value, ModRevision: next}
	event, op := &mvccpb.Event{Kv: object, PrevKv: old}, &pb.ResponseOp{}
	if mutation.Delete {
		s.objects.Delete(object)
		event.Type = mvccpb.Event_DELETE
		op.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: &pb.DeleteRangeResponse{Header: header(next), Deleted: 1}}
	} else {
		object.CreateRevision, object.Version = cmp.Or(old.GetCreateRevision(), next), old.GetVersion()+1
		s.objects.ReplaceOrInsert(object)
		op.Response = &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{Header: header(next)}}
	}
	s.events = append(s.events, event)
	for _, each := range s.servers {
		if each == w.through {
			each.publish(next)
		} else {
			signal(each.behind)
		}
	}
	return op
}

func header(revision int64) *pb.ResponseHeader { return &pb.ResponseHeader{Revision: revision} }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
