package restore

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

// forgetful has no versions before a time, so that the past must come from the change stream.
type forgetful struct {
	table.Client
	horizon revision.Timestamp
}

func (f forgetful) Read(ctx context.Context, read table.Read, visit func(table.Row) error) (revision.Timestamp, error) {
	if read.At != 0 && read.At < f.horizon {
		return 0, table.ErrVersionsExpired
	}
	return f.Client.Read(ctx, read, visit)
}

// BenchmarkUndo deletes objects of 1 KB, one change each, and brings them back from the change stream.
func BenchmarkUndo(b *testing.B) {
	for _, changes := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("changes=%d", changes), func(b *testing.B) {
			for b.Loop() {
				benchmarkUndo(b, changes)
			}
		})
	}
}

func benchmarkUndo(b *testing.B, changes int) {
	testkit.UseOwnEmulator(b)
	ctx := b.Context()
	name, err := spannerdb.ParseName(spannertest.NewDatabase(b))
	require.NoError(b, err)
	client, err := spannerdb.Connect(ctx, name)
	require.NoError(b, err)
	defer client.Close()
	open := func(client table.Client) enginetest.Process {
		// The emulator takes one transaction at a time from a client.
		return enginetest.Tuned(b, name.String(), tuning.Tuning{Client: client, KV: kv.Options{Transactions: 1}})
	}
	writer := open(client)
	require.NoError(b, maintain.PrepareToWrite(ctx, writer.Store))
	value := []byte(object("1", func(pod *corev1.Pod) { pod.Annotations = map[string]string{"filler": strings.Repeat("x", 850)} }))
	writeAll := func(write table.Write) *kv.Heads {
		for first := 0; first < changes; first += engine.BatchWrites {
			writes := make([]table.Write, engine.BatchWrites)
			for i := range writes {
				write.Key = fmt.Sprintf("%spods/shop/%06d", prefix, first+i)
				writes[i] = write
			}
			_, err := writer.WriteAll(ctx, writes)
			require.NoError(b, err)
		}
		heads, err := writer.Heads(ctx)
		require.NoError(b, err)
		return heads
	}
	request := everything(writeAll(table.Write{Value: value}).Revision)
	deleted := writeAll(table.Write{Expect: table.AnyRevision, Delete: true})

	past := open(forgetful{client, deleted.ReadAt}).Inspect(prefix)
	report := func(task string, count func() int) {
		elapsed, heap := testkit.Measure(func() { require.Equal(b, changes, count(), task) })
		b.ReportMetric(elapsed.Seconds(), task+"-s")
		b.ReportMetric(float64(heap)/(1<<20), task+"-heap-MiB")
	}
	report("history", func() (seen int) {
		require.NoError(b, past.Changes(ctx, request.At, request.Selects, func(history.Change) error { seen++; return nil }))
		return seen
	})
	report("ls", func() (seen int) {
		state, err := past.StateAt(ctx, request.At, request.Selects)
		require.NoError(b, err)
		defer state.Close()
		for _, err := range state.Rows(ctx, request.Keys[0]) {
			require.NoError(b, err)
			seen++
		}
		return seen
	})
	report("restore", func() int {
		plan, err := NewPlan(ctx, past, request)
		require.NoError(b, err)
		defer plan.Close()
		_, batch, err := past.BeginRestore(ctx)
		require.NoError(b, err)
		outcome, err := plan.Apply(ctx, batch, nil)
		require.NoError(b, err)
		return outcome.Revived
	})
}

// BenchmarkSummary finds the undo of each of 1,000 actions among 50,000 objects, on the fake with no latency.
// Of every 50 actions, one creates a namespace, 24 create an object, and the others all change the same object.
func BenchmarkSummary(b *testing.B) {
	ctx, store := b.Context(), enginetest.On(b, fakespanner.New(fakespanner.Config{}).Connect("operator"))
	require.NoError(b, maintain.PrepareToWrite(ctx, store.Store))
	write := func(writes ...table.Write) revision.Revision {
		results, err := store.WriteAll(ctx, writes)
		require.NoError(b, err)
		return results[len(results)-1].Revision
	}
	var bystanders []table.Write
	for i := range 50_000 {
		bystanders = append(bystanders, table.Write{Key: fmt.Sprint(prefix, "pods/other/", i), Value: []byte(object("1"))})
	}
	for chunk := range slices.Chunk(bystanders, engine.BatchWrites) {
		write(chunk...)
	}
	since := write(table.Write{Key: prefix + "configmaps/shop/busy", Value: storedtest.New("v1 ConfigMap", "any", "1").Value()})
	for i := range 1000 {
		key := "configmaps/shop/busy"
		if i%50 == 0 {
			key = fmt.Sprint("namespaces/new", i)
		} else if i%2 == 0 {
			key = fmt.Sprint("configmaps/shop/new", i)
		}
		write(table.Write{Key: prefix + key, Expect: table.AnyRevision, Value: storedtest.New("v1 ConfigMap", "any", "1").By(fmt.Sprint("tool", i), fmt.Sprintf(`{data: {colour: c%d}}`, i)).Value()})
	}
	for b.Loop() {
		adviser := Adviser{Cluster: store.Inspect(prefix), Catalog: stored.BuiltIn(), Opener: incident.Opener{Prefix: prefix}}
		journal, err := incident.ReadJournal(ctx, adviser.Cluster, incident.Reading{Opener: adviser.Opener, After: since, Selects: func(string) bool { return true }})
		require.NoError(b, err)
		adviser.Journal = journal
		commands := 0
		for _, action := range journal.Actions {
			advice, err := adviser.Undo(ctx, action)
			require.NoError(b, err)
			commands += min(len(advice.Command), 1)
		}
		require.Equal(b, 501, commands)
		journal.Close()
	}
}
