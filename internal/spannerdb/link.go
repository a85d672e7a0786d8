package spannerdb

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// silentAfter is how long a link may leave every call unanswered before it is avoided and probed.
	silentAfter  = time.Second
	probeTimeout = 3 * time.Second
)

// link is one connection and one session. Either can be lost while the other
// links work, and Spanner's client replaces neither soon enough: it pings every
// two minutes, as more often may be taken for abuse, and renews its session weekly.
type link struct {
	spanner *spanner.Client
	// unanswered is when the first call since the last answer was made, or nil.
	unanswered atomic.Pointer[time.Time]
	// doubted is set by an error that may mean a lost session.
	doubted atomic.Bool
}

func (l *link) suspect() bool {
	since := l.unanswered.Load()
	return l.doubted.Load() || since != nil && time.Since(*since) > silentAfter
}

// probe makes the cheapest read there is. Its row is hardly ever written, so it waits for no commit.
func (l *link) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	rows := l.spanner.Single().ReadWithOptions(ctx, schema.Table, keySet([]string{table.OriginKey}), laneColumns[:1], &spanner.ReadOptions{RequestTag: "probe"})
	return rows.Do(func(*spanner.Row) error { return nil })
}

// HandleRPC implements stats.Handler. A call that is cancelled, as a hedged one is, still counts as unanswered.
func (l *link) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch event.(type) {
	case *stats.Begin:
		l.unanswered.CompareAndSwap(nil, new(time.Now()))
	case *stats.InHeader, *stats.InPayload, *stats.InTrailer:
		l.unanswered.Store(nil)
	}
}

// TagRPC implements stats.Handler.
func (*link) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }

// TagConn implements stats.Handler.
func (*link) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

// HandleConn implements stats.Handler.
func (*link) HandleConn(context.Context, stats.ConnStats) {}

// note returns err, and has the link probed if its session or its database may be gone.
func (l *link) note(err error) error {
	if spanner.ErrCode(err) == codes.NotFound {
		l.doubted.Store(true)
	}
	return err
}

// isAboutTheRequest reports whether err has one of the codes, while other reads
// work. A disabled encryption key, a lost session and a dropped database use the
// same codes as expired history, and only their messages differ, which may change.
func (l *link) isAboutTheRequest(ctx context.Context, err error, among ...codes.Code) bool {
	return slices.Contains(among, spanner.ErrCode(err)) && l.probe(ctx) == nil
}
