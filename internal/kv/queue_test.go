package kv

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/metrics"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

// manualQueue is a queue with no database, whose transactions last until the test ends them.
type manualQueue struct {
	*testing.T
	*queue
	started chan manualTransaction
	serial  int
}

type manualTransaction struct {
	*batch
	again chan []*pendingWrite
}

func withQueue(t *testing.T, transactions int, run func(*manualQueue)) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		q, over := &manualQueue{T: t, started: make(chan manualTransaction, transactions)}, make(chan struct{})
		q.queue = newQueue(metrics.For(t.Name()), transactions, func(b *batch) []*pendingWrite {
			transaction := manualTransaction{b, make(chan []*pendingWrite)}
			select {
			case q.started <- transaction:
			case <-over:
			}
			select {
			case again := <-transaction.again:
				return again
			case <-over:
				return nil
			}
		})
		// The tests are of a busy server, unless they say otherwise.
		q.lightFrom = time.Now().Add(lightAfter)
		defer q.close()
		defer close(over)
		run(q)
	})
}

// writes returns writes like template, each to a new key unless that has one.
func (q *manualQueue) writes(count int, template table.Write) (writes []*pendingWrite) {
	for range count {
		w := &pendingWrite{Write: template, ctx: q.Context(), done: make(chan struct{})}
		if w.Key == "" {
			q.serial++
			w.Key = fmt.Sprintf("/%06d", q.serial)
		}
		writes = append(writes, w)
	}
	return writes
}

func (q *manualQueue) submit(count int, template table.Write) []*pendingWrite {
	writes := q.writes(count, template)
	_, err := q.add(writes...)
	require.NoError(q, err)
	synctest.Wait()
	return writes
}

func (q *manualQueue) next() manualTransaction {
	q.Helper()
	synctest.Wait()
	require.NotEmpty(q, q.started, "no transaction has started")
	return <-q.started
}

func (t manualTransaction) end(again ...*pendingWrite) {
	t.again <- again
	synctest.Wait()
}

func TestBatchIsWhatArrivedDuringTheLastTransaction(t *testing.T) {
	withQueue(t, 4, func(q *manualQueue) {
		q.submit(1, table.Write{})
		first := q.next()
		meanwhile := q.submit(3, table.Write{})
		require.Empty(q, q.started)
		first.end()
		require.Equal(q, meanwhile, q.next().writes)
	})
}

func TestWritesOfALightLoadDoNotWaitForEachOther(t *testing.T) {
	for name, trouble := range map[string]func(q *manualQueue){
		"many writes": func(q *manualQueue) {
			q.submit(lightLoad+1, table.Write{})
			for len(q.started) > 0 {
				q.next().end()
			}
		},
		"an abort": func(q *manualQueue) {
			aborted := q.submit(1, table.Write{})[0]
			transaction := q.next()
			aborted.reruns++
			transaction.end(aborted)
			q.next().end()
		},
		"a slow transaction": func(q *manualQueue) {
			q.submit(1, table.Write{})
			time.Sleep(2 * soonestOverdue)
			q.next().end()
		},
	} {
		t.Run(name, func(t *testing.T) {
			withQueue(t, 4, func(q *manualQueue) {
				inFlightAfterTwoWrites := func() int {
					q.submit(1, table.Write{})
					q.submit(1, table.Write{})
					inFlight := len(q.started)
					q.next().end()
					q.next().end()
					return inFlight
				}
				time.Sleep(2 * lightAfter)
				require.Equal(q, 2, inFlightAfterTwoWrites())
				trouble(q)
				require.Equal(q, 1, inFlightAfterTwoWrites())
				time.Sleep(2 * lightAfter)
				require.Equal(q, 2, inFlightAfterTwoWrites())
			})
		})
	}
}

func TestWritesDoNotWaitForAnotherFlowsBacklog(t *testing.T) {
	for name, late := range map[string]table.Write{"of another flow": {Flow: "b"}, "that renew": {Flow: "a", Key: "/registry/leases/kube-system/leader"}} {
		t.Run(name, func(t *testing.T) {
			withQueue(t, 1, func(q *manualQueue) {
				q.submit(1000, table.Write{Flow: "a"})
				q.next().end()
				inFlight := q.next()
				// These flood too, and so share the backlog's line.
				q.floodingFlows.Add(late.Flow, nil, time.Hour)
				writes := q.submit(10, late)
				inFlight.end()
				require.Subset(q, q.next().writes, writes)
			})
		})
	}
}

func TestFloodLeavesATransactionForOrdinaryWrites(t *testing.T) {
	withQueue(t, 4, func(q *manualQueue) {
		q.floodingFlows.Add("loud", nil, time.Hour)
		q.submit(1000, table.Write{Flow: "loud"})
		require.Len(q, q.started, 3)
		for range 3 {
			q.next()
		}
		quiet := q.submit(1, table.Write{Flow: "quiet"})
		require.Equal(q, quiet, q.next().writes)
	})
}

func TestFlowFloodsByCountOrBytesAndForASecondMore(t *testing.T) {
	for size, ordinaryWrites := range map[int]int{0: revision.Slots / 2, 70 << 10: 3} {
		withQueue(t, 4, func(q *manualQueue) {
			write := table.Write{Flow: "a", Value: make([]byte, size)}
			writes := q.submit(ordinaryWrites+1, write)
			require.Same(q, &q.lines[ordinary], writes[ordinaryWrites-1].line)
			require.Same(q, &q.lines[heavy], writes[ordinaryWrites].line)
			q.next().end()
			q.next().end()
			require.Empty(q, q.flows)
			require.Same(q, &q.lines[heavy], q.submit(1, write)[0].line)
			q.next().end()
			time.Sleep(keptApartFor + ms)
			require.Same(q, &q.lines[ordinary], q.submit(1, write)[0].line)
		})
	}
}

func TestKeyWaitsForItsTransactionUntilThatIsOverdue(t *testing.T) {
	withQueue(t, 4, func(q *manualQueue) {
		q.submit(1, table.Write{Key: "/a"})
		q.next()
		q.noteConflict("/a")
		second := q.submit(1, table.Write{Key: "/a"})
		require.Empty(q, q.started)
		time.Sleep(soonestOverdue)
		require.Equal(q, second, q.next().writes)
	})
}

func TestContestedKeysThatKeepAbortingEndUpAlone(t *testing.T) {
	withQueue(t, 1, func(q *manualQueue) {
		writes := q.writes(revision.Slots, table.Write{})
		for _, w := range writes {
			q.noteConflict(w.Key)
		}
		_, err := q.add(writes...)
		require.NoError(q, err)
		var sizes []int
		for range 6 {
			aborted := q.next()
			sizes = append(sizes, len(aborted.writes))
			for _, w := range aborted.writes {
				w.reruns++
			}
			aborted.end(aborted.writes...)
		}
		require.Equal(q, []int{50, 25, 12, 6, 3, 1}, sizes)
	})
}

func TestFullQueueRefusesOnlyAFlowThatHasItsShare(t *testing.T) {
	withQueue(t, 1, func(q *manualQueue) {
		q.submit(maxQueuedWrites, table.Write{Flow: "loud"})
		_, err := q.add(q.writes(1, table.Write{Flow: "loud"})...)
		require.ErrorIs(q, err, table.ErrOverloaded)
		queued, err := q.add(q.writes(maxQueuedWrites, table.Write{Flow: "quiet"})...)
		require.ErrorIs(q, err, table.ErrOverloaded)
		require.Equal(q, maxQueuedWrites/2, queued)
	})
}

func TestAbandonedWriteLeavesNothingBehind(t *testing.T) {
	withQueue(t, 1, func(q *manualQueue) {
		ctx, giveUp := context.WithCancel(q.Context())
		writes := q.writes(2, table.Write{Flow: "a"})
		writes[0].ctx, writes[1].ctx = ctx, ctx
		for _, w := range writes {
			_, err := q.add(w)
			require.NoError(q, err)
		}
		aborted := q.next()
		giveUp()
		q.withdraw(writes[0])
		q.withdraw(writes[1])
		aborted.end(writes[0])
		require.Empty(q, q.started)
		require.Empty(q, q.flows)
		require.Zero(q, q.total)
	})
}
