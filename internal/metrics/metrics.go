// Package metrics defines the spannerstore_* metrics, in the registry that an
// apiserver serves at /metrics. Their names are part of the public interface.
package metrics

import (
	"sync"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const namespace = "spannerstore"

var seconds = metrics.ExponentialBuckets(0.001, 2, 16)

// Set is one database's metrics.
type Set struct {
	CommitSeconds, CommitWrites, WatchLagSeconds metrics.ObserverMetric

	Aborts, UnknownOutcomes, RefusedWrites, StreamedCommits, Repairs metrics.CounterMetric
	FetchedCommits, StreamErrors, Replays, ExternalWrites, Expired   metrics.CounterMetric
	FailedBegins, Relists                                            metrics.CounterMetric

	UnansweredSeconds                                                                 metrics.GaugeMetric
	QueuedWrites, Partitions, StallSeconds, HistoryBytes, PendingBytes, ExpiryBacklog metrics.GaugeMetric
}

// For returns the metrics labelled with a database's name.
func For(database string) *Set {
	d := databaseLabel(database)
	return &Set{
		CommitSeconds:   d.histogram("commit_duration_seconds", "Time from a transaction's read to the end of its commit.", seconds),
		CommitWrites:    d.histogram("commit_batch_size", "Writes in a committed transaction.", []float64{1, 2, 5, 10, 20, 30, 40, 49, 50}),
		WatchLagSeconds: d.histogram("watch_lag_seconds", "Time from a commit to its release to watchers, on Spanner's clock.", seconds),

		Aborts:          d.counter("commit_aborts_total", "Transactions that Spanner aborted and that were run again."),
		FailedBegins:    d.counter("transaction_failures_total", "Transactions that could not begin, and that were run again."),
		Relists:         d.counter("relists_total", "Times that this process ended every watch with 410, so that its clients list again."),
		UnknownOutcomes: d.counter("commit_unknown_outcomes_total", "Commits that failed and may still have been applied."),
		RefusedWrites:   d.counter("refused_writes_total", "Writes refused because the commit queue was full."),
		StreamedCommits: d.counter("streamed_commits_total", "Commits that this process first learned of from the change stream."),
		Repairs:         d.counter("repairs_total", "Commits rebuilt from versioned reads because the change stream did not deliver them in time."),
		FetchedCommits:  d.counter("fetched_commits_total", "Commits that this process first learned of from direct reads, repairs included."),
		StreamErrors:    d.counter("change_stream_errors_total", "Change-stream queries that failed, and records that could not be trusted."),
		Replays:         d.counter("replays_total", "Windows of history read from Spanner for a watch, or for the feed to catch up."),
		ExternalWrites:  d.counter("hand_edits_total", "Times that this process mended changes made to the table without this library."),
		Expired:         d.counter("expired_objects_total", "Objects that this process deleted because their TTL ran out."),

		QueuedWrites:      d.gauge("queued_writes", "Writes that wait for a transaction."),
		Partitions:        d.gauge("change_stream_partitions", "Change-stream partitions being read."),
		StallSeconds:      d.gauge("watch_stall_seconds", "How long watchers have got nothing, though a commit is known to exist."),
		UnansweredSeconds: d.gauge("unanswered_seconds", "Time since Spanner last answered a read of the current revision."),
		HistoryBytes:      d.gauge("history_buffer_bytes", "Bytes of recent changes kept for watchers."),
		PendingBytes:      d.gauge("pending_buffer_bytes", "Bytes of changes that wait for earlier ones."),
		ExpiryBacklog:     d.gauge("expiry_backlog", "Objects found past their deadline by the last expiry read, up to its page size."),
	}
}

type databaseLabel string

var labels = []string{"database"}

func (d databaseLabel) histogram(name, help string, buckets []float64) metrics.ObserverMetric {
	family := metrics.NewHistogramVec(&metrics.HistogramOpts{Namespace: namespace, Name: name, Help: help, Buckets: buckets}, labels)
	return registerOnce(family).WithLabelValues(string(d))
}

func (d databaseLabel) counter(name, help string) metrics.CounterMetric {
	family := metrics.NewCounterVec(&metrics.CounterOpts{Namespace: namespace, Name: name, Help: help}, labels)
	return registerOnce(family).WithLabelValues(string(d))
}

func (d databaseLabel) gauge(name, help string) metrics.GaugeMetric {
	family := metrics.NewGaugeVec(&metrics.GaugeOpts{Namespace: namespace, Name: name, Help: help}, labels)
	return registerOnce(family).WithLabelValues(string(d))
}

var (
	registering sync.Mutex
	families    = map[string]metrics.Registerable{}
)

// registerOnce returns the first family that had this one's name. All databases share it.
func registerOnce[Family metrics.Registerable](family Family) Family {
	registering.Lock()
	defer registering.Unlock()
	if first, found := families[family.FQName()].(Family); found {
		return first
	}
	legacyregistry.MustRegister(family)
	families[family.FQName()] = family
	return family
}
