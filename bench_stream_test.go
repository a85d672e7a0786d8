package spannerstore

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// BenchmarkEvents takes updates from change records, as JSON with the old and the
// new value, through the poller, the sequencer and the broadcaster. One op is one
// event. Run it with -cpu 1.
func BenchmarkEvents(b *testing.B) {
	for _, load := range []eventLoad{
		{bytes: 2048, perCommit: revision.Slots},
		{bytes: 2048, perCommit: 1},
		{bytes: 20480, perCommit: revision.Slots},
		{bytes: 2048, perCommit: revision.Slots, idleWatchers: 10_000},
		{bytes: 2048, perCommit: revision.Slots, idleWatchers: 100_000},
	} {
		b.Run(fmt.Sprintf("bytes=%d/perCommit=%d/idleWatchers=%d", load.bytes, load.perCommit, load.idleWatchers), func(b *testing.B) {
			stream, s := load.start(b)
			b.Run("queued", func(b *testing.B) {
				sub := s.backend.broadcaster.subscribe("/registry/pods/ns/", true, stream.revision())
				defer sub.close()
				buffer := make([]table.Change, 0, takeLimit)
				load.measure(b, stream, func() int {
					next, err := sub.take(buffer)
					if err != nil || next.replayFrom != next.replayTo {
						b.Fatalf("the subscription fell behind: %v", err)
					}
					if len(next.changes) == 0 && next.idle {
						<-sub.woken
					}
					return len(next.changes)
				})
			})
			b.Run("decoded", func(b *testing.B) {
				w, err := s.Watch(b.Context(), "/pods/ns/", everything(fmt.Sprint(stream.revision())))
				require.NoError(b, err)
				defer w.Stop()
				load.measure(b, stream, func() int {
					if event := <-w.ResultChan(); event.Type != watch.Modified {
						b.Fatalf("got %v", event)
					}
					return 1
				})
			})
		})
	}
}

type eventLoad struct{ bytes, perCommit, idleWatchers int }

func (l eventLoad) start(b *testing.B) (*cannedStream, *store) {
	stream, s := startCanned(b, l.bytes, l.perCommit)
	backend := s.backend
	for i := range l.idleWatchers {
		_, err := s.Watch(b.Context(), fmt.Sprintf("/pods/idle-%d/", i), everything(fmt.Sprint(stream.revision())))
		require.NoError(b, err)
	}
	eventually(b, "the idle watchers have started", func() bool {
		backend.broadcaster.mu.Lock()
		defer backend.broadcaster.mu.Unlock()
		return len(backend.broadcaster.byPrefix) == l.idleWatchers && len(backend.broadcaster.unread) == 0
	})
	return stream, s
}

// measure asks for events in bursts that fit in history. receive returns how many it took.
func (l eventLoad) measure(b *testing.B, stream *cannedStream, receive func() int) {
	const burst = 500
	deliver := func(commits int) (events int) {
		stream.asked <- commits
		for events < commits*l.perCommit {
			events += receive()
		}
		return events
	}
	// A watch subscribes in the background. Until it has, only one commit is sure to stay
	// in history, and the canned stream cannot replay what has left it.
	deliver(1)

	b.ReportAllocs()
	b.ResetTimer()
	events := 0
	for events < b.N {
		commits := (min(burst, b.N-events) + l.perCommit - 1) / l.perCommit
		events += deliver(commits)
	}
	b.ReportMetric(float64(events)/b.Elapsed().Seconds(), "events/s")
}
