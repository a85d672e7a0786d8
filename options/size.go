package options

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

// sizeTimeout bounds one measurement, so that a hung one does not end polling.
const sizeTimeout = time.Minute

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

func (m *sizeMonitor) measure(ctx context.Context, l *location) {
	ctx, cancel := context.WithTimeout(ctx, sizeTimeout)
	defer cancel()
	bytes, err := l.size(ctx)

	m.mu.Lock()
	defer m.mu.Unlock()
	m.bytes, m.err = bytes, err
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

// pollSizes measures each location every --etcd-db-metric-poll-interval, until Close.
func (s *Storage) pollSizes(ctx context.Context) {
	interval := s.etcd.StorageConfig.DBMetricPollInterval
	if interval <= 0 {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	var pollers wait.Group
	s.onClose(func() {
		cancel()
		pollers.Wait()
	})
	for _, location := range s.locations {
		monitor := &sizeMonitor{err: errors.New("the size has not been measured yet")}
		s.sizes = append(s.sizes, monitor)
		pollers.Start(func() {
			wait.UntilWithContext(ctx, func(ctx context.Context) { monitor.measure(ctx, location) }, interval)
		})
	}
}

// exportSizes replaces the process's monitors, which upstream sets each time
// that etcd options are applied.
func (s *Storage) exportSizes() {
	metrics.SetStorageMonitorGetter(func() ([]metrics.Monitor, error) { return s.sizes, nil })
}
