# Test cases for `promtool test rules`. Each has a series that must fire an alert, and one that must not.
rule_files: [../../../infra/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: margins
    interval: 1m
    input_series:
      - { series: 'siltlog_group_partition_margin_seconds{job="j",group="brief",topic="t"}', values: "3000x20" }
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="brief",topic="t"}', values: "600x20" }
      - { series: 'siltlog_group_partition_margin_seconds{job="j",group="slow",topic="t"}', values: "259200x20" }
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="slow",topic="t"}', values: "345600x20" }
      - { series: 'siltlog_group_partition_margin_seconds{job="j",group="doomed",topic="t"}', values: "3600x20" }
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="doomed",topic="t"}', values: "601200x20" }
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="brief",topic="for-ever"}', values: "601200x20" }
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing",alertname=~".*Margin.*"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SiltlogMarginHalfGone",group="slow"}', value: 1 }
          - { labels: '{alertname="SiltlogMarginHalfGone",group="doomed"}', value: 1 }
          - { labels: '{alertname="SiltlogMarginNearlyGone",group="doomed"}', value: 1 }

  - name: a loss fires once, however many nodes show it
    interval: 1m
    input_series:
      - { series: 'siltlog_group_lost_records{job="j",instance="a",group="g"}', values: "0 0 7" }
      - { series: 'siltlog_group_lost_records{job="j",instance="b",group="g"}', values: "0 0 7" }
    alert_rule_test:
      - { alertname: SiltlogRecordsLost, eval_time: 1m }
      - alertname: SiltlogRecordsLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: { job: j, group: g, severity: critical }
            exp_annotations:
              summary: 7 records were removed before g had read them
              description: "`siltlog group describe` has the offsets, and `siltlog group reset --to current` clears this."

  - name: one partition lags
    interval: 1m
    input_series:
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="g",topic="t",partition="0"}', values: "5x20" }
      - { series: 'siltlog_group_partition_lag_seconds{job="j",group="g",topic="t",partition="1"}', values: "1200x20" }
    alert_rule_test:
      - { alertname: SiltlogPartitionLagging, eval_time: 9m }
      - alertname: SiltlogPartitionLagging
        eval_time: 11m
        exp_alerts:
          - exp_labels: { job: j, group: g, topic: t, partition: "1", severity: warning }
            exp_annotations: { summary: g is 20m 0s behind in t/1 }

  - name: a group is not stalled if it is only behind, has read everything, or is seen by a new node
    interval: 1m
    input_series:
      - { series: 'siltlog_group_partition_lag_records{job="j",instance="a",group="stuck",topic="t",partition="0"}', values: "9x40" }
      - { series: 'siltlog_group_partition_committed_offset{job="j",instance="a",group="stuck",topic="t",partition="0"}', values: "0+5x10 50x30" }
      - { series: 'siltlog_group_partition_lag_records{job="j",instance="a",group="behind",topic="t",partition="0"}', values: "9+9x40" }
      - { series: 'siltlog_group_partition_committed_offset{job="j",instance="a",group="behind",topic="t",partition="0"}', values: "0+1x40" }
      - { series: 'siltlog_group_partition_committed_offset{job="j",instance="b",group="behind",topic="t",partition="0"}', values: "_x35 35" }
      - { series: 'siltlog_group_partition_lag_records{job="j",instance="a",group="done",topic="t",partition="0"}', values: "0x40" }
      - { series: 'siltlog_group_partition_committed_offset{job="j",instance="a",group="done",topic="t",partition="0"}', values: "7x40" }
      - { series: 'siltlog_group_partition_lag_records{job="j",instance="a",group="no-commit",topic="t",partition="1"}', values: "_x19 80x20" }
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS)
        eval_time: 15m
      - expr: count by (alertname, group, alertstate) (ALERTS)
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="SiltlogGroupStalled",group="stuck",alertstate="firing"}', value: 1 }
          - { labels: '{alertname="SiltlogGroupStalled",group="no-commit",alertstate="firing"}', value: 1 }

  - name: offsets past the end and hidden groups, which lag does not show
    interval: 1m
    input_series:
      - { series: 'siltlog_group_partitions_past_end{job="j",group="ahead"}', values: "1x20" }
      - { series: 'siltlog_group_partitions_past_end{job="j",group="within"}', values: "0x20" }
      - { series: 'siltlog_groups_hidden{job="limited"}', values: "2x20" }
      - { series: 'siltlog_groups_hidden{job="j"}', values: "0x20" }
    promql_expr_test:
      - expr: count by (alertname, job, group) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SiltlogOffsetPastEnd",job="j",group="ahead"}', value: 1 }
          - { labels: '{alertname="SiltlogGroupsHidden",job="limited"}', value: 1 }

  - name: compactors
    interval: 1m
    input_series:
      - { series: 'siltlog_compactor_backlog_bytes{job="no-cron"}', values: "1+100x70" }
      - { series: 'siltlog_compactor_backlog_bytes{job="busy"}', values: "9+9x19 9+9x19 9+9x19 9+9x19" }
      - { series: 'siltlog_compactor_backlog_bytes{job="idle"}', values: "0x70" }
      - { series: 'siltlog_compactor_last_success_timestamp_seconds{job="failing"}', values: "60x70" }
      - { series: 'siltlog_compactor_last_success_timestamp_seconds{job="busy"}', values: "0+60x70" }
      - { series: 'siltlog_compactor_backlog_extents{job="no-cron"}', values: "0+25000x70" }
      - { series: 'siltlog_compactor_backlog_extents{job="busy"}', values: "200000x70" }
      - { series: 'siltlog_compactor_backlog_limit_extents{job="no-cron"}', values: "2000000x70" }
      - { series: 'siltlog_compactor_backlog_limit_extents{job="busy"}', values: "2000000x70" }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 25m
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - { labels: '{alertname="SiltlogCompactorStalled",job="no-cron"}', value: 1 }
          - { labels: '{alertname="SiltlogCompactorStalled",job="failing"}', value: 1 }
          - { labels: '{alertname="SiltlogBacklogNearLimit",job="no-cron"}', value: 1 }

  - name: nodes
    interval: 1m
    input_series:
      - { series: 'siltlog_store_requests_total{job="ill",instance="a",kind="GET"}', values: "0+90000x20" }
      - { series: 'siltlog_store_failures_total{job="ill",instance="a",kind="GET"}', values: "0+10x20" }
      - { series: 'siltlog_store_requests_total{job="ill",instance="a",kind="PUT"}', values: "0+600x20" }
      - { series: 'siltlog_store_failures_total{job="ill",instance="a",kind="PUT"}', values: "0+300x20" }
      - { series: 'siltlog_commit_wait_seconds{job="ill",instance="a"}', values: "0+60x20" }
      - { series: 'siltlog_commit_wait_seconds{job="well",instance="b"}', values: "0.1x20" }
      - { series: 'siltlog_groups_reported{job="ill",instance="a"}', values: "0x20" }
      - { series: 'siltlog_groups_reported{job="well",instance="b"}', values: "1x20" }
      - { series: 'siltlog_groups_reported{job="well",instance="c"}', values: "0x20" }
      - { series: 'siltlog_certificate_expiry_timestamp_seconds{job="ill",instance="a"}', values: "86400x20" }
      - { series: 'siltlog_certificate_expiry_timestamp_seconds{job="well",instance="b"}', values: "8640000x20" }
    promql_expr_test:
      - expr: count by (alertname, job, kind) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SiltlogStoreErrors",job="ill",kind="PUT"}', value: 1 }
          - { labels: '{alertname="SiltlogWritesWaiting",job="ill"}', value: 1 }
          - { labels: '{alertname="SiltlogGroupsNotReported",job="ill"}', value: 1 }
          - { labels: '{alertname="SiltlogCertificateExpiring",job="ill"}', value: 1 }

  - name: a table is not stuck if its problem passes, nor behind while it waits for its interval
    interval: 1m
    input_series:
      - { series: 'siltlog_table_problem{job="j",instance="a",table="stuck"}', values: "1x40" }
      - { series: 'siltlog_table_problem{job="j",instance="b",table="stuck"}', values: "1x40" }
      - { series: 'siltlog_table_problem{job="j",instance="a",table="hiccup"}', values: "0x34 1x5" }
      - { series: 'siltlog_table_lag_seconds{job="j",instance="a",table="unsynced"}', values: "0+60x40" }
      - { series: 'siltlog_table_interval_seconds{job="j",instance="a",table="unsynced"}', values: "60x40" }
      - { series: 'siltlog_table_lag_seconds{job="j",instance="a",table="hourly"}', values: "1200+60x40" }
      - { series: 'siltlog_table_interval_seconds{job="j",instance="a",table="hourly"}', values: "3600x40" }
      - { series: 'siltlog_tables_reported{job="j",instance="a"}', values: "1x40" }
      - { series: 'siltlog_tables_reported{job="j",instance="b"}', values: "0x40" }
      - { series: 'siltlog_tables_hidden{job="j",instance="a"}', values: "0x40" }
      - { series: 'siltlog_tables_reported{job="unreadable",instance="a"}', values: "0x40" }
      - { series: 'siltlog_tables_hidden{job="hidden",instance="a"}', values: "2x40" }
    promql_expr_test:
      - expr: count by (alertname, job, table) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="SiltlogTableStuck",job="j",table="stuck"}', value: 1 }
          - { labels: '{alertname="SiltlogTableLagging",job="j",table="unsynced"}', value: 1 }
          - { labels: '{alertname="SiltlogTablesNotWatched",job="unreadable"}', value: 1 }
          - { labels: '{alertname="SiltlogTablesNotWatched",job="hidden"}', value: 1 }

  - name: a mirror is not behind if it soon copies its lag, nor failing after one restart
    interval: 1m
    input_series:
      - { series: 'siltlog_mirrored_topics{job="well",instance="a"}', values: "3x40" }
      - { series: 'siltlog_mirrored_topics_stopped{job="well",instance="a"}', values: "0x40" }
      - { series: 'siltlog_mirror_failing{job="well",instance="b"}', values: "0x35 1x4" }
      - { series: 'siltlog_mirror_restarts_total{job="well",instance="b"}', values: "0x27 1x12" }
      - { series: 'siltlog_mirror_lag_records{job="well",instance="b"}', values: "5000x40" }
      - { series: 'siltlog_mirror_records_total{job="well",instance="b"}', values: "0+6000x40" }
      - { series: 'siltlog_mirror_lag_records{job="slow",instance="b"}', values: "500000x40" }
      - { series: 'siltlog_mirror_records_total{job="slow",instance="b"}', values: "0+6000x40" }
      - { series: 'siltlog_mirror_failing{job="cut-off",instance="b"}', values: "1x40" }
      - { series: 'siltlog_mirror_restarts_total{job="refused",instance="b"}', values: "0+6x40" }
      - { series: 'siltlog_mirrored_topics_stopped{job="truncated",instance="a"}', values: "1x40" }
      - { series: 'siltlog_mirror_stopped_topics{job="name-taken",instance="b"}', values: "1x40" }
      - { series: 'siltlog_mirrored_topics{job="forgotten",instance="a"}', values: "3x40" }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="SiltlogMirrorLagging",job="slow"}', value: 1 }
          - { labels: '{alertname="SiltlogMirrorFailing",job="cut-off"}', value: 1 }
          - { labels: '{alertname="SiltlogMirrorFailing",job="refused"}', value: 1 }
          - { labels: '{alertname="SiltlogMirrorStopped",job="truncated"}', value: 1 }
          - { labels: '{alertname="SiltlogMirrorStopped",job="name-taken"}', value: 1 }
          - { labels: '{alertname="SiltlogMirrorNotRunning",job="forgotten"}', value: 1 }
