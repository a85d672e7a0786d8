package test

import (
	"context"
	"flag"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestEditWithSQLMakesWatchersListAgain(t *testing.T) {
	testkit.UseOwnEmulator(t)
	inBothModes(t, func(t *testing.T, mode spannerstore.PollerMode, delay time.Duration) {
		logged := captureLogs(t)
		s := openWithLateDirectReads(t, spannerstore.Config{Database: spannertest.NewDatabase(t), Poller: mode}, delay)
		original := pods.Create(t, s, "edited", "original")
		pods.Create(t, s, "removed", "")
		value := pods.Encode(t, "edited", "top-secret")
		editor, err := spanner.NewClient(t.Context(), s.database)
		require.NoError(t, err)
		defer editor.Close()

		for mended, statement := range []spanner.Statement{
			{SQL: "UPDATE " + schema.Table + " SET value = @value WHERE ENDS_WITH(key, b'edited')", Params: map[string]any{"value": value}},
			{SQL: "DELETE FROM " + schema.Table + " WHERE ENDS_WITH(key, b'removed')"},
		} {
			before := pods.List(t, s).ResourceVersion
			w := pods.Watch(t, s, pods.Everything(before))
			_, err = editor.ReadWriteTransaction(t.Context(), func(ctx context.Context, transaction *spanner.ReadWriteTransaction) error {
				_, err := transaction.Update(ctx, statement)
				return err
			})
			require.NoError(t, err)
			last := pods.NextEvent(t, w)
			if last.Type == watch.Modified {
				last = pods.NextEvent(t, w)
			}
			require.EqualValues(t, http.StatusGone, last.Object.(*metav1.Status).Code)
			pods.RequireEnd(t, pods.Watch(t, s, pods.Everything(before)), http.StatusGone)
			testkit.Eventually(t, "the edit is counted and logged", func() bool {
				return testkit.Counted(t, s.kv.Metrics().ExternalWrites) == mended+1 && strings.Count(logged.String(), "Mended a change") == mended+1
			})
		}
		list := pods.List(t, s)
		require.Len(t, list.Items, 1)
		require.Equal(t, "edited=top-secret", pods.Describe(&list.Items[0]))
		require.Greater(t, pods.RevisionOf(&list.Items[0]), pods.RevisionOf(original), "caches would keep the old object")
		require.NotContains(t, logged.String(), "top-secret")
		pods.RequireEvent(t, pods.Watch(t, s, pods.Everything(list.ResourceVersion)), watch.Modified, pods.Update(t, s, "edited", "again"))
	})
}

// Each case damages the lane of the last commit. Nobody may go on as if nothing had happened.
func TestServersRecoverFromADamagedLane(t *testing.T) {
	testkit.QuietLogs(t)
	good := table.EncodeManifest([]string{prefix + pods.Key("kept")})
	for name, damage := range map[string]func(sequence int64) table.Mutation{
		"deleted":      func(int64) table.Mutation { return table.Mutation{Delete: true} },
		"not a number": func(int64) table.Mutation { return table.Mutation{Value: []byte("x"), Manifest: good} },
		"set back":     func(int64) table.Mutation { return table.Mutation{Value: table.EncodeNumber(1), Manifest: good} },
		"set forward":  func(int64) table.Mutation { return table.Mutation{Value: table.EncodeNumber(1 << 60), Manifest: good} },
		"manifest cut short": func(sequence int64) table.Mutation {
			return table.Mutation{Value: table.EncodeNumber(sequence + 1), Manifest: good[:3]}
		},
		"manifest of a key that did not change": func(sequence int64) table.Mutation {
			return table.Mutation{Value: table.EncodeNumber(sequence + 1), Manifest: good}
		},
	} {
		for source, faults := range map[string]fakespanner.Faults{"with the stream": {}, "by direct reads alone": {RefuseStream: 1}} {
			t.Run(name+" "+source, func(t *testing.T) {
				inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
					sim.spanner.SetFaults(faults)
					servers := []simulatedServer{sim.start(spannerstore.Config{}, tuning.Tuning{}), sim.start(spannerstore.Config{}, tuning.Tuning{})}
					pods.Create(t, servers[0], "kept", "first")
					kept := pods.Update(t, servers[0], "kept", "second")
					time.Sleep(time.Second)
					from, lane := pods.Everything(kept.ResourceVersion), pods.RevisionOf(kept).Lane()
					watches := []watch.Interface{pods.Watch(t, servers[0], from), pods.Watch(t, servers[1], from)}
					mutation := damage(servers[0].kv.LastHeads().Lanes[lane].Sequence)
					mutation.Key, mutation.Position = table.LaneKey(lane), revision.Position(lane, 0)
					// Both servers may reset. If they did so at once, the first could abort and leave the damaged lane.
					servers[1].client.FreezeAtNextWrite(time.Second)
					damaged := time.Now()
					sim.spanner.WriteExternally(mutation)

					for _, w := range watches {
						pods.RequireEnd(t, w, http.StatusGone)
					}
					require.Less(t, time.Since(damaged), time.Second)
					time.Sleep(2 * time.Second)
					servers = append(servers, sim.start(spannerstore.Config{}, tuning.Tuning{}))
					for i, server := range servers {
						pods.RequireEnd(t, pods.Watch(t, server, from), http.StatusGone)
						list := pods.List(t, server)
						require.Equal(t, []example.Pod{*kept}, list.Items)
						w := pods.Watch(t, server, pods.Everything(list.ResourceVersion))
						events := pods.LifeOf(t, servers[0], pods.NumberedName(i))
						require.Equal(t, lane, pods.RevisionOf(events[0].Object).Lane(), "the damaged lane is not in use again")
						pods.RequireEvents(t, w, events)
						require.NoError(t, server.backend.Ready(t.Context()))
					}
				})
			})
		}
	}
}

var bulkRows = flag.Int("bulk-rows", 8000, "rows that TestScaleBulkEditIsMended edits")

// Faults keep any one round from getting through, so only kept progress mends it.
func TestScaleBulkEditIsMended(t *testing.T) {
	testkit.QuietLogs(t)
	inSimulation(t, fakespanner.Production, func(t *testing.T, sim *simulated) {
		server := sim.start(spannerstore.Config{}, tuning.Tuning{})
		w := pods.Watch(t, pods.NewStore(t, server.backend, "/other"), pods.Everything(pods.List(t, server).ResourceVersion))
		var edits []table.Mutation
		for i := range *bulkRows {
			edits = append(edits, table.Mutation{Key: prefix + pods.Key(pods.NumberedName(i)), Value: []byte("edited")})
		}
		// Spanner allows a transaction 80,000 mutations.
		for transaction := range slices.Chunk(edits, 20_000) {
			sim.spanner.WriteExternally(transaction...)
		}
		edited := time.Now()
		await := func(every time.Duration, done func() bool) {
			for ; !done(); time.Sleep(every) {
				require.Less(t, time.Since(edited), 10*time.Minute, "it is not mended")
			}
		}
		sim.spanner.SetFaults(fakespanner.Faults{LoseRequest: 0.02})
		// Chance may spare every commit, so a late one fails for certain.
		allBytes := int64(len(edits) * len(edits[0].Key+"edited"))
		await(10*ms, func() bool { return server.client.Traffic().Bytes["mend"] >= allBytes*3/4 })
		server.client.HangNext(fakespanner.TagCommit, fakespanner.HangRequest)
		await(2*time.Second, func() bool {
			return sim.spanner.LastWritten(table.ResetKey) != 0 && len(sim.spanner.Log()) >= len(edits)
		})
		pods.RequireEnd(t, w, http.StatusGone)
		t.Logf("%d rows were mended within %s", len(edits), time.Since(edited))
		require.Len(t, sim.spanner.Log(), len(edits), "each row is rewritten once")
		require.Positive(t, sim.counted(sim.metrics().UnknownOutcomes), "no round failed")
		require.Less(t, server.client.Traffic().Bytes["mend"], 2*allBytes, "bytes read")
	})
}
