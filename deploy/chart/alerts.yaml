# Prometheus alert rules for kube-apiserver on Spanner. docs/monitoring.md says
# what to do about each. The thresholds are starting points.
groups:
  - name: spannerstore
    rules:
      - alert: SpannerstoreUnreachable
        expr: spannerstore_unanswered_seconds > 20
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read from {{ $labels.database }}."

      - alert: SpannerstoreWritesFailing
        expr: >-
          increase(spannerstore_transaction_failures_total[1m]) + increase(spannerstore_commit_unknown_outcomes_total[1m]) > 0
          and increase(spannerstore_commit_duration_seconds_count[1m]) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No write from {{ $labels.instance }} to {{ $labels.database }} succeeds."

      - alert: SpannerstoreWatchesStalled
        expr: spannerstore_watch_stall_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Watches on {{ $labels.instance }} are not getting the commits of {{ $labels.database }}."

      - alert: SpannerstoreWritesRefused
        expr: increase(spannerstore_refused_writes_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses writes, as too many are waiting for {{ $labels.database }}."

      - alert: SpannerstoreHandEdit
        expr: increase(spannerstore_hand_edits_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Something other than spannerstore wrote to {{ $labels.database }}."

      - alert: SpannerstoreUnknownOutcomes
        expr: increase(spannerstore_commit_unknown_outcomes_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Commits from {{ $labels.instance }} to {{ $labels.database }} are ending without an answer."

      - alert: SpannerstoreSlowCommits
        expr: histogram_quantile(0.99, rate(spannerstore_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the commits from {{ $labels.instance }} to {{ $labels.database }} take over 0.5 s."

      - alert: SpannerstoreFrequentAborts
        expr: rate(spannerstore_commit_aborts_total[5m]) > 0.2 * rate(spannerstore_commit_duration_seconds_count[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over one abort for every five commits to {{ $labels.database }}."

      - alert: SpannerstoreWatchLag
        expr: histogram_quantile(0.99, rate(spannerstore_watch_lag_seconds_bucket[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the commits to {{ $labels.database }} take over 2 s to reach watchers on {{ $labels.instance }}."

      - alert: SpannerstoreChangeStreamFailing
        expr: rate(spannerstore_change_stream_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to query the change stream of {{ $labels.database }}."

      - alert: SpannerstoreFrequentRepairs
        expr: rate(spannerstore_repairs_total[5m]) > 0.01 * rate(spannerstore_streamed_commits_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The change stream of {{ $labels.database }} is late with over 1% of commits on {{ $labels.instance }}."

      - alert: SpannerstoreExpiryBacklog
        expr: min_over_time(spannerstore_expiry_backlog[5m]) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Expired objects are piling up in {{ $labels.database }}."

  # These are for the replicas of the etcd endpoint. Each replica reports every tenant.
  - name: spannerstore-endpoint
    rules:
      - alert: SpannerstoreTenantNearQuota
        expr: max by (database, tenant) (spannerstore_tenant_quota_used_bytes / (spannerstore_tenant_quota_bytes > 0)) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its quota of bytes."

      - alert: SpannerstoreClientsRefused
        expr: sum by (database, tenant, reason) (rate(spannerstore_endpoint_refusals_total{reason!="state"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of the tenant '{{ $labels.tenant }}' keep being refused, for the reason {{ $labels.reason }}."
