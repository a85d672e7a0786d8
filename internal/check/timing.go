package check

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// samples is the fewest whose 99th percentile is not simply the slowest.
	samples = 100
	// samplingTime ends a measurement early on a slow instance.
	samplingTime = 6 * time.Second
	// warmUpReads open each of the client's connections, which is not what is measured.
	warmUpReads = 8

	latencyFix = "run the check and the apiservers in the instance's leader region, and give the instance " +
		"at least 1,000 processing units, or more if its CPU is busy"
)

// Limits are the highest 99th percentiles that pass.
type Limits struct{ Read, Commit, Stream time.Duration }

// DefaultLimits leave most of the second that Kubernetes allows a request. A
// change stream that is later than its limit is of no use to a consistent read.
var DefaultLimits = Limits{Read: 200 * time.Millisecond, Commit: 500 * time.Millisecond, Stream: 3 * time.Second}

// Percentiles sum up a measurement.
type Percentiles struct {
	Samples int     `json:"samples"`
	P50     float64 `json:"p50Milliseconds"`
	P99     float64 `json:"p99Milliseconds"`
}

// sample times call, with a pause after each.
func sample(ctx context.Context, rest time.Duration, call func() error) (took []time.Duration, err error) {
	for began := time.Now(); len(took) < samples && time.Since(began) < samplingTime; {
		started := time.Now()
		if err := call(); err != nil {
			return nil, err
		}
		took = append(took, time.Since(started))
		if !pause.For(ctx, rest) {
			return nil, ctx.Err()
		}
	}
	return took, nil
}

// judge records the percentiles of a check's timings, and fails it above limit.
func (p *prober) judge(name Name, took []time.Duration, limit time.Duration, fix string) (detail string, err error) {
	slices.Sort(took)
	rank := func(percent int) time.Duration { return took[(len(took)*percent+99)/100-1] }
	milliseconds := func(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
	timings := &Percentiles{Samples: len(took), P50: milliseconds(rank(50)), P99: milliseconds(rank(99))}
	p.report.Finding(name).Timings = timings
	detail = fmt.Sprintf("p50 %.1f ms, p99 %.1f ms, of %d", timings.P50, timings.P99, timings.Samples)
	if rank(99) > limit {
		return "", &diagnosis.Error{Cause: fmt.Sprintf("%s; the limit on p99 is %s", detail, limit), Fix: fix}
	}
	return detail, nil
}

func (p *prober) readLatency(ctx context.Context) (string, error) {
	read := func() error {
		_, err := p.row.Get(ctx)
		return err
	}
	for range warmUpReads {
		if err := read(); err != nil {
			return "", err
		}
	}
	took, err := sample(ctx, 0, read)
	if err != nil {
		return "", err
	}
	p.usualRead = slices.Sorted(slices.Values(took))[len(took)/2]
	return p.judge(ReadLatency, took, p.limits.Read, latencyFix)
}

func (p *prober) commitLatency(ctx context.Context) (string, error) {
	// The pause keeps the load slight, and spreads the commits over the stream's heartbeats.
	const rest = 20 * time.Millisecond
	p.writes = nil
	took, err := sample(ctx, rest, func() error { return p.update(ctx) })
	if err == nil {
		err = p.write(ctx, nil)
	}
	if err != nil {
		return "", err
	}
	return p.judge(CommitLatency, took, p.limits.Commit, latencyFix)
}
