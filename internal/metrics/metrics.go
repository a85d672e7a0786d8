// Package metrics defines the spannerstore_* metrics, in the registry that an
// apiserver serves at /metrics. Their names are part of the public interface.
package metrics

import (
	"sync"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const namespace = "spannerstore"

var (
	seconds = metrics.ExponentialBuckets(0.001, 2, 16)

	commitSeconds = histogram("commit_duration_seconds", "Time from a transaction's read to the end of its commit.", seconds)
	commitWrites  = histogram("commit_batch_size", "Writes in a committed transaction.", []float64{1, 2, 5, 10, 20, 30, 40, 49, 50})
	watchLag      = histogram("watch_lag_seconds", "Time from a commit to its release to watchers, on Spanner's clock.", seconds)

	aborts          = counter("commit_aborts_total", "Transactions that Spanner aborted and that were run again.")
	failedBegins    = counter("transaction_failures_total", "Transactions that could not begin, and that were run again.")
	relists         = counter("relists_total", "Times that this process ended every watch with 410, so that its clients list again.")
	unknownOutcomes = counter("commit_unknown_outcomes_total", "Commits that failed and may still have been applied.")
	refusedWrites   = counter("refused_writes_total", "Writes refused because the commit queue was full.")
	streamedCommits = counter("streamed_commits_total", "Commits that this process first learned of from the change stream.")
	repairs         = counter("repairs_total", "Commits rebuilt from versioned reads because the change stream did not deliver them in time.")
	fetchedCommits  = counter("fetched_commits_total", "Commits that this process first learned of from direct reads, repairs included.")
	streamErrors    = counter("change_stream_errors_total", "Change-stream queries that failed, and records that could not be trusted.")
	replays         = counter("replays_total", "Windows of history read from Spanner for a watch, or for the feed to catch up.")
	externalWrites  = counter("hand_edits_total", "Times that this process mended changes made to the table without this library.")
	expired         = counter("expired_objects_total", "Objects that this process deleted because their TTL ran out.")

	queuedWrites      = gauge("queued_writes", "Writes that wait for a transaction.")
	partitions        = gauge("change_stream_partitions", "Change-stream partitions being read.")
	stallSeconds      = gauge("watch_stall_seconds", "How long watchers have been waiting for a commit that is known to exist.")
	unansweredSeconds = gauge("unanswered_seconds", "Time since Spanner last answered a read of the current revision.")
	historyBytes      = gauge("history_buffer_bytes", "Bytes of recent changes kept for watchers.")
	pendingBytes      = gauge("pending_buffer_bytes", "Bytes of changes that wait for earlier ones.")
	expiryBacklog     = gauge("expiry_backlog", "Objects found past their deadline by the last expiry read, up to its page size.")

	all      []metrics.Registerable
	register sync.Once
)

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
	register.Do(func() { legacyregistry.MustRegister(all...) })
	return &Set{
		CommitSeconds:     commitSeconds.WithLabelValues(database),
		CommitWrites:      commitWrites.WithLabelValues(database),
		WatchLagSeconds:   watchLag.WithLabelValues(database),
		Aborts:            aborts.WithLabelValues(database),
		FailedBegins:      failedBegins.WithLabelValues(database),
		Relists:           relists.WithLabelValues(database),
		UnansweredSeconds: unansweredSeconds.WithLabelValues(database),
		UnknownOutcomes:   unknownOutcomes.WithLabelValues(database),
		RefusedWrites:     refusedWrites.WithLabelValues(database),
		StreamedCommits:   streamedCommits.WithLabelValues(database),
		Repairs:           repairs.WithLabelValues(database),
		FetchedCommits:    fetchedCommits.WithLabelValues(database),
		StreamErrors:      streamErrors.WithLabelValues(database),
		Replays:           replays.WithLabelValues(database),
		ExternalWrites:    externalWrites.WithLabelValues(database),
		Expired:           expired.WithLabelValues(database),
		QueuedWrites:      queuedWrites.WithLabelValues(database),
		Partitions:        partitions.WithLabelValues(database),
		StallSeconds:      stallSeconds.WithLabelValues(database),
		HistoryBytes:      historyBytes.WithLabelValues(database),
		PendingBytes:      pendingBytes.WithLabelValues(database),
		ExpiryBacklog:     expiryBacklog.WithLabelValues(database),
	}
}

var labels = []string{"database"}

func histogram(name, help string, buckets []float64) *metrics.HistogramVec {
	return listed(metrics.NewHistogramVec(&metrics.HistogramOpts{Namespace: namespace, Name: name, Help: help, Buckets: buckets}, labels))
}

func counter(name, help string) *metrics.CounterVec {
	return listed(metrics.NewCounterVec(&metrics.CounterOpts{Namespace: namespace, Name: name, Help: help}, labels))
}

func gauge(name, help string) *metrics.GaugeVec {
	return listed(metrics.NewGaugeVec(&metrics.GaugeOpts{Namespace: namespace, Name: name, Help: help}, labels))
}

func listed[Metric metrics.Registerable](metric Metric) Metric {
	all = append(all, metric)
	return metric
}
