package options

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

func TestLargerDatabaseIsMeasuredMoreRarely(t *testing.T) {
	for payload, scans := range map[int]int64{10: 20, 1_500_000: 4} {
		testkit.InVirtualTime(t, func(t *testing.T) {
			const name = "projects/test-project/instances/fake/databases/measured"
			network, fake := fakeserver.StartInMemory(t), fakespanner.New(fakespanner.Config{})
			network.Create(fake, name)
			backend, err := spannerstore.Open(t.Context(), spannerstore.Config{Database: name, ClientOptions: network.ClientOptions(), Poller: spannerstore.PollerFollow})
			require.NoError(t, err)
			defer backend.Close()
			s := pods.NewStore(t, backend, "/registry")
			for i := range 10 {
				pods.Create(t, s, pods.NumberedName(i), strings.Repeat("x", payload))
			}

			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute-time.Second)
			defer cancel()
			monitor := &sizeMonitor{}
			monitor.poll(ctx, &location{backend: backend}, 30*time.Second)
			require.Equal(t, scans, fake.Traffic().Calls["size"])
			measured, err := monitor.Monitor(t.Context())
			require.NoError(t, err)
			require.InDelta(t, 10*payload, measured.Size, 2000)
		})
	}
}
