package options

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"

	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// sizeTimeout bounds one measurement, so that a hung one does not end polling.
	sizeTimeout = 30 * time.Minute
	// On Spanner a measurement reads every row. So a larger database is measured more rarely, at an average
	// of scanBytesASecond. After a failure, the next attempt waits scanTimeShare times as long as it took.
	scanBytesASecond = 100_000
	scanTimeShare    = 100
)

// sizeMonitor feeds apiserver_storage_size_bytes from the latest measurement.
// Measuring during a scrape would not do: upstream allows that one second.
type sizeMonitor struct {
	mu    sync.Mutex
	bytes int64
	err   error
}

func (m *sizeMonitor) Monitor(context.Context) (metrics.StorageMetrics, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return metrics.StorageMetrics{Size: m.bytes}, m.err
}

func (*sizeMonitor) Close() error { return nil }

// measure returns how long to leave it before the next measurement, at the least.
func (m *sizeMonitor) measure(ctx context.Context, l *location) (rest time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, sizeTimeout)
	defer cancel()
	started := time.Now()
	bytes, err := l.size(ctx)

	m.mu.Lock()
	defer m.mu.Unlock()
	m.bytes, m.err = bytes, err
	if l.backend == nil {
		return 0
	}
	if err != nil {
		// An outage also ends here, and should not silence the metric for days.
		return min(time.Since(started)*scanTimeShare, time.Hour)
	}
	return time.Duration(bytes/scanBytesASecond) * time.Second
}

func (l *location) size(ctx context.Context) (int64, error) {
	if l.backend != nil {
		return l.backend.Size(ctx)
	}
	monitor, err := factory.CreateMonitor(l.etcd)
	if err != nil {
		return 0, err
	}
	measured, err := monitor.Monitor(ctx)
	return measured.Size, errors.Join(err, monitor.Close())
}

// pollSizes measures each location at most every --etcd-db-metric-poll-interval, until Close.
func (s *Storage) pollSizes(ctx context.Context) {
	interval := s.etcd.StorageConfig.DBMetricPollInterval
	if interval <= 0 {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var pollers sync.WaitGroup
	s.onClose(func() {
		cancel()
		pollers.Wait()
	})
	for _, location := range s.locations {
		monitor := &sizeMonitor{err: errors.New("the size has not been measured yet")}
		s.sizes = append(s.sizes, monitor)
		pollers.Go(func() { monitor.poll(ctx, location, interval) })
	}
}

func (m *sizeMonitor) poll(ctx context.Context, l *location, interval time.Duration) {
	for ctx.Err() == nil {
		rest := m.measure(ctx, l)
		pause.For(ctx, max(rest, interval))
	}
}
