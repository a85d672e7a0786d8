# For `promtool test rules`: no alert fires for the server "well", which has only passing
# troubles, and all do for "sick" but those of an outage, which get the metrics of a real one.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'spannerstore_watch_stall_seconds{instance="sick",database="db"}', values: 0+60x30}
      - {series: 'spannerstore_refused_writes_total{instance="sick",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_hand_edits_total{instance="sick",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_commit_unknown_outcomes_total{instance="sick",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="sick",database="db",le="0.128"}', values: 0+50x30}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="sick",database="db",le="4.096"}', values: 0+100x30}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="sick",database="db",le="+Inf"}', values: 0+100x30}
      - {series: 'spannerstore_commit_duration_seconds_count{instance="sick",database="db"}', values: 0+100x30}
      - {series: 'spannerstore_commit_aborts_total{instance="sick",database="db"}', values: 0+50x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="sick",database="db",le="0.128"}', values: 0+50x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="sick",database="db",le="4.096"}', values: 0+100x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="sick",database="db",le="+Inf"}', values: 0+100x30}
      - {series: 'spannerstore_change_stream_errors_total{instance="sick",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_streamed_commits_total{instance="sick",database="db"}', values: 0+1000x30}
      - {series: 'spannerstore_repairs_total{instance="sick",database="db"}', values: 0+100x30}
      - {series: 'spannerstore_expiry_backlog{instance="sick",database="db"}', values: 500x30}
      - {series: 'spannerstore_watch_stall_seconds{instance="well",database="db"}', values: 0x30}
      - {series: 'spannerstore_unanswered_seconds{instance="well",database="db"}', values: 0x29 25}
      - {series: 'spannerstore_transaction_failures_total{instance="well",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_refused_writes_total{instance="well",database="db"}', values: 5x30}
      - {series: 'spannerstore_hand_edits_total{instance="well",database="db"}', values: 1x30}
      - {series: 'spannerstore_commit_unknown_outcomes_total{instance="well",database="db"}', values: 0x25 1x5}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="well",database="db",le="0.128"}', values: 0+100x30}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="well",database="db",le="4.096"}', values: 0+100x30}
      - {series: 'spannerstore_commit_duration_seconds_bucket{instance="well",database="db",le="+Inf"}', values: 0+100x30}
      - {series: 'spannerstore_commit_duration_seconds_count{instance="well",database="db"}', values: 0+100x30}
      - {series: 'spannerstore_commit_aborts_total{instance="well",database="db"}', values: 0+5x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="well",database="db",le="0.128"}', values: 0+100x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="well",database="db",le="4.096"}', values: 0+100x30}
      - {series: 'spannerstore_watch_lag_seconds_bucket{instance="well",database="db",le="+Inf"}', values: 0+100x30}
      - {series: 'spannerstore_change_stream_errors_total{instance="well",database="db"}', values: 0x27 1x3}
      - {series: 'spannerstore_streamed_commits_total{instance="well",database="db"}', values: 0+1000x30}
      - {series: 'spannerstore_repairs_total{instance="well",database="db"}', values: 0+1x30}
      - {series: 'spannerstore_expiry_backlog{instance="well",database="db"}', values: 0x28 500x2}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="sick"}', value: 10}

  - interval: 1m
    input_series:
      - {series: 'spannerstore_tenant_quota_used_bytes{instance="a",database="db",tenant="full"}', values: 90x30}
      - {series: 'spannerstore_tenant_quota_used_bytes{instance="b",database="db",tenant="full"}', values: 90x30}
      - {series: 'spannerstore_tenant_quota_bytes{instance="a",database="db",tenant="full"}', values: 100x30}
      - {series: 'spannerstore_tenant_quota_bytes{instance="b",database="db",tenant="full"}', values: 100x30}
      - {series: 'spannerstore_endpoint_refusals_total{instance="a",database="db",tenant="full",reason="space"}', values: 0+10x30}
      - {series: 'spannerstore_tenant_quota_used_bytes{instance="a",database="db",tenant="roomy"}', values: 70x30}
      - {series: 'spannerstore_tenant_quota_bytes{instance="a",database="db",tenant="roomy"}', values: 100x30}
      - {series: 'spannerstore_endpoint_refusals_total{instance="a",database="db",tenant="roomy",reason="permission"}', values: 0+1x30}
      - {series: 'spannerstore_tenant_quota_used_bytes{instance="a",database="db",tenant="unlimited"}', values: 900x30}
      - {series: 'spannerstore_tenant_quota_bytes{instance="a",database="db",tenant="unlimited"}', values: 0x30}
      - {series: 'spannerstore_endpoint_refusals_total{instance="a",database="db",tenant="suspended",reason="state"}', values: 0+600x30}
    promql_expr_test:
      - expr: count by (tenant) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{tenant="full"}', value: 2}
