package history

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/changestream"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// watchedClient counts the calls that are not at low priority, and lets a test come before each query.
type watchedClient struct {
	*fakespanner.Client
	urgent      atomic.Int64
	beforeQuery func(table.StreamQuery) error
}

func (c *watchedClient) note(ctx context.Context) {
	if !table.IsLowPriority(ctx) {
		c.urgent.Add(1)
	}
}

func (c *watchedClient) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	c.note(ctx)
	return c.Client.Read(ctx, read, visit)
}

func (c *watchedClient) Changes(ctx context.Context, query table.StreamQuery, visit func(table.Record) error) error {
	c.note(ctx)
	if err := c.beforeQuery(query); err != nil {
		return err
	}
	return c.Client.Changes(ctx, query, visit)
}

func (c *watchedClient) downloaded() int64 {
	read := c.Traffic().Bytes
	return read[fakespanner.TagChanges] + read[table.DirectReadTag]
}

// openWatched does not count the read of the heads.
func (d database) openWatched() (*Past, *watchedClient) {
	client := &watchedClient{Client: d.Connect("watched"), beforeQuery: func(table.StreamQuery) error { return nil }}
	store := kv.New(client, kv.Options{})
	d.t.Cleanup(store.Close)
	past := d.openOn(store)
	client.urgent.Store(0)
	return past, client
}

// burst makes so many commits, each of which creates ten keys of 10 KB.
func (d database) burst(commits int) {
	value := bytes.Repeat([]byte("x"), 10_000)
	for range commits {
		writes := make([]table.Write, 10)
		for i := range writes {
			writes[i] = table.Write{Key: fmt.Sprintf("/a/%d/%d", d.Now(), i), Value: value}
		}
		_, err := d.store.WriteAll(d.t.Context(), writes)
		require.NoError(d.t, err)
	}
}

func (d database) requireWholeHistory(past *Past) {
	d.t.Helper()
	var want, got []revision.Revision
	for _, change := range d.Log() {
		want = append(want, change.Revision)
	}
	require.NoError(d.t, past.Changes(d.t.Context(), past.Earliest(), underA, func(change Change) error {
		got = append(got, change.Revision)
		return nil
	}))
	require.Equal(d.t, want, got)
}

func TestHistoryIsDownloadedOnceAtLowPriority(t *testing.T) {
	for name, write := range map[string]func(database){
		"60 MB after 20 idle seconds": func(d database) {
			time.Sleep(20 * time.Second)
			d.burst(600)
		},
		"bursts among long silences": func(d database) {
			for round, commits := range []int{1, 100, 3, 1, 80} {
				d.burst(commits)
				d.Split(round)
				time.Sleep(time.Second << (2 * round))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, d database) {
				write(d)
				for _, age := range []time.Duration{0, 2 * time.Hour} {
					time.Sleep(age)
					past, client := d.openWatched()
					d.requireWholeHistory(past)
					require.EqualValues(t, d.Stats().HistoryBytes, client.downloaded())
					require.Zero(t, client.urgent.Load())
				}
			})
		})
	}
}

func TestReadingGoesOnAfterFailures(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.burst(100)
		time.Sleep(2 * time.Hour)
		past, client := d.openWatched()
		d.SetFaults(fakespanner.Faults{RefuseStream: 1})
		time.AfterFunc(3*time.Minute, func() { d.SetFaults(fakespanner.Faults{RefuseStream: 0.6, CutStream: 0.05, Hang: 0.05}) })
		d.requireWholeHistory(past)
		require.Less(t, client.downloaded(), int64(d.Stats().HistoryBytes)*5/4)
		require.Zero(t, client.urgent.Load())
	})
}

func TestReadingGivesUpAndSaysWhy(t *testing.T) {
	for name, c := range map[string]struct {
		code  codes.Code
		after time.Duration
	}{
		"after minutes of refusals": {codes.ResourceExhausted, 5 * time.Minute},
		"at once, if it may not":    {codes.PermissionDenied, 0},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, d database) {
				past, client := d.openWatched()
				client.beforeQuery = func(table.StreamQuery) error { return status.Error(c.code, "no") }
				started := time.Now()
				err := past.Gather(t.Context(), past.Earliest(), underA, func(Change) error { return nil })
				require.ErrorIs(t, err, changestream.ErrRefused)
				require.Equal(t, c.code, status.Code(err))
				require.WithinDuration(t, started.Add(c.after), time.Now(), 3*time.Second)
			})
		})
	}
}

func TestVisitorsErrorEndsTheReading(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.burst(20)
		past, full, visits := d.open(), errors.New("the disk is full"), 0
		err := past.Gather(t.Context(), past.Earliest(), underA, func(Change) error {
			visits++
			return full
		})
		require.Equal(t, full, err)
		require.Equal(t, 1, visits)
	})
}

func TestLostRecordsAreReadDirectlyWhileVersionsLast(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.burst(50)
		past, client := d.openWatched()
		d.SetFaults(fakespanner.Faults{DropRecord: 0.05})
		d.requireWholeHistory(past)
		require.Positive(t, client.Traffic().Calls[table.DirectReadTag])
		require.Less(t, client.downloaded(), 2*int64(d.Stats().HistoryBytes))
		require.Zero(t, client.urgent.Load())
	})
}

func TestOthersWaitForAPartitionThatLags(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.burst(200)
		past, client := d.openWatched()
		d.Stall(0, time.Minute)
		var duringStall atomic.Int64
		time.AfterFunc(50*time.Second, func() { duringStall.Store(client.downloaded()) })
		d.requireWholeHistory(past)
		require.Less(t, duringStall.Load(), int64(d.Stats().HistoryBytes)/3, "parts piled up in memory")
		require.EqualValues(t, d.Stats().HistoryBytes, client.downloaded())
	})
}

func TestProgressRisesThroughTheStretch(t *testing.T) {
	config := eightPartitions
	config.Partitions, config.Bandwidth = 1, 1e6
	simulateOn(t, config, func(t *testing.T, d database) {
		d.burst(100)
		past := d.open()
		var shares []float64
		past.OnProgress = func(read, total time.Duration) { shares = append(shares, float64(read)/float64(total)) }
		d.requireWholeHistory(past)
		require.Greater(t, len(shares), 10)
		require.True(t, slices.IsSorted(shares), "%v", shares)
		require.InDelta(t, 0.05, shares[0], 0.05)
		require.InDelta(t, 0.95, shares[len(shares)-1], 0.05)
	})
}

func TestCommitsOnALaneThatWasRenumberedAreAllShown(t *testing.T) {
	simulate(t, func(_ *testing.T, d database) {
		d.burst(5)
		for lane := range revision.Lanes {
			d.WriteExternally(table.Mutation{Key: table.LaneKey(lane), Delete: true})
		}
		d.burst(8)
		d.requireWholeHistory(d.open())
	})
}

func TestHistoryBeginsAtEarliest(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.churn(3, time.Minute)
		whole, log := d.open(), d.Log()
		past := Until(whole.store, whole.heads, table.Prefix(""), log[len(log)-1].Revision)
		require.Equal(t, log[len(log)-1].Revision, past.Earliest())
		_, err := past.StateAt(t.Context(), past.Earliest()-1, underA)
		var refusal *OutOfReachError
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, past.Earliest().Timestamp().Time(), refusal.Earliest)
		require.ErrorAs(t, past.Changes(t.Context(), past.Earliest()-1, underA, nil), &refusal)
	})
}

func TestHistoryShowsNoKeyOutsideItsRange(t *testing.T) {
	simulate(t, func(t *testing.T, d database) {
		d.churn(3, time.Minute)
		whole, anyKey := d.open(), func(string) bool { return true }
		past := Until(whole.store, whole.heads, table.Prefix("/unused/"), 0)
		require.NoError(t, past.Changes(t.Context(), past.Earliest(), anyKey, func(change Change) error { return errors.New(change.Key) }))
		then, err := past.StateAt(t.Context(), whole.heads.Revision, anyKey)
		require.NoError(t, err)
		defer then.Close()
		for _, state := range []*State{then, past.Current(anyKey)} {
			for row := range state.Rows(t.Context(), table.Prefix("")) {
				require.Fail(t, "a row outside the range", row.Key)
			}
		}
	})
}
