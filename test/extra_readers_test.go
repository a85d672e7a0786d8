package test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

// Spanner does not document how it answers a partition's 21st reader.
func TestScaleReadersPastTheLimitFallBackAndLaterTakeOver(t *testing.T) {
	const partitions, extra, writes = 8, 2, 20
	testkit.QuietLogs(t)
	withDelay, err := status.New(codes.ResourceExhausted, "later").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Second)})
	require.NoError(t, err)
	for name, answer := range map[string]error{
		"an error":            status.Error(codes.Unknown, "no"),
		"a retry delay":       withDelay.Err(),
		"FAILED_PRECONDITION": status.Error(codes.FailedPrecondition, "no"),
		"silence":             fakeserver.ErrSilence,
	} {
		t.Run(name, func(t *testing.T) {
			inProduction(t, partitions, func(t *testing.T, sim *simulated) {
				sim.network.AnswerExtraReaders(answer)
				var readers []simulatedServer
				for range fakespanner.MaxReaders {
					readers = append(readers, sim.startBeside())
				}
				time.Sleep(time.Second)
				var watches []watch.Interface
				for range extra {
					s := sim.open(sim.database)
					watches = append(watches, pods.Watch(t, s, pods.Everything(pods.List(t, s).ResourceVersion)))
				}
				serial := 0
				// It returns how many of the servers read the writes directly, at two reads for each.
				write := func() float64 {
					before := sim.spanner.Traffic().Calls[table.DirectReadTag]
					for range writes {
						serial++
						created, sent := pods.Create(t, readers[0], pods.NumberedName(serial), ""), time.Now()
						for _, w := range watches {
							pods.RequireEvent(t, w, watch.Added, created)
						}
						require.Less(t, time.Since(sent), 600*ms)
						time.Sleep(time.Second)
					}
					return float64(sim.spanner.Traffic().Calls[table.DirectReadTag]-before) / (2 * writes)
				}

				assert.InDelta(t, extra, write(), 0.2)
				queries := sim.spanner.Traffic().Calls[fakespanner.TagChanges]
				time.Sleep(time.Minute)
				assert.LessOrEqual(t, sim.spanner.Traffic().Calls[fakespanner.TagChanges]-queries, int64(60*extra*partitions), "over one query a second for a partition")

				readers[1].backend.Close()
				time.Sleep(4 * time.Minute)
				assert.InDelta(t, extra-1, write(), 0.2, "the free reader is not put to use")
			})
		})
	}
}
