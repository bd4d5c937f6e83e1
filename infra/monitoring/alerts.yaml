# Prometheus alerting rules. Give each cluster a `job` of its own. Every node reports the whole cluster's figures, so
# the rules take their maximum or minimum over the nodes, never their sum.
groups:
  - name: siltlog-groups
    rules:
      # A partition's margin and lag add up to its retention, so comparing them suits any retention. The next two rules
      # use the partitions' series, because a whole group's margin and lag may come from different topics.
      - alert: SiltlogMarginHalfGone
        expr: min by (job, group) (siltlog_group_partition_margin_seconds < siltlog_group_partition_lag_seconds)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Retention takes records that {{ $labels.group }} has not read in {{ $value | humanizeDuration }}"
      - alert: SiltlogMarginNearlyGone
        expr: min by (job, group) (siltlog_group_partition_margin_seconds < siltlog_group_partition_lag_seconds / 9)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Retention takes records that {{ $labels.group }} has not read in {{ $value | humanizeDuration }}"
          description: "`siltlog group hold` makes retention wait."
      - alert: SiltlogRecordsLost
        expr: max by (job, group) (siltlog_group_lost_records) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} records were removed before {{ $labels.group }} had read them"
          description: "`siltlog group describe` has the offsets, and `siltlog group reset --to current` clears this."
      - alert: SiltlogPartitionLagging
        expr: max by (job, group, topic, partition) (siltlog_group_partition_lag_seconds) > 900
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind in {{ $labels.topic }}/{{ $labels.partition }}"
      # A partition with no commit has no committed_offset series. The rule uses `unless` so that it counts as stalled.
      - alert: SiltlogGroupStalled
        expr: |
          count by (job, group) (
            max by (job, group, topic, partition) (siltlog_group_partition_lag_records) > 0
            unless max by (job, group, topic, partition) (changes(siltlog_group_partition_committed_offset[10m])) > 0
          )
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.group }} has records waiting, and has not moved, in {{ $value }} of its partitions"
      - alert: SiltlogOffsetPastEnd
        expr: max by (job, group) (siltlog_group_partitions_past_end) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The offset of {{ $labels.group }} is past the end of {{ $value }} of its partitions"
          description: "Its lag there is 0, and it may skip records unnoticed. `siltlog group reset` moves it."
      - alert: SiltlogGroupsHidden
        expr: min by (job) (siltlog_groups_hidden) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Prometheus's user may not see all of {{ $value }} groups, so their alerts are blind"
          description: "Allow it `describe` on every topic and group."
      - alert: SiltlogGroupsNotReported
        expr: max by (job) (siltlog_groups_reported) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No node can work out the groups' lag, so their alerts are blind"

  - name: siltlog-tables
    rules:
      - alert: SiltlogTableStuck
        expr: max by (job, table) (siltlog_table_problem) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The table {{ $labels.table }} cannot go on, so it grows stale and its topic's retention waits"
          description: "`siltlog table describe` says why."
      # This also fires if nothing syncs the table at all, which leaves no problem to report.
      - alert: SiltlogTableLagging
        expr: max by (job, table) (siltlog_table_lag_seconds > siltlog_table_interval_seconds + 900)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The table {{ $labels.table }} is {{ $value | humanizeDuration }} behind its topic"
      - alert: SiltlogTablesNotWatched
        expr: max by (job) (siltlog_tables_reported) == 0 or min by (job) (siltlog_tables_hidden) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The alerts of some tables are blind"
          description: "No node can work out their lag, or Prometheus's user may not describe their topics."

  # The source's retention does not wait for a mirror, so each of these can end in lost records.
  - name: siltlog-mirror
    rules:
      - alert: SiltlogMirrorStopped
        expr: max by (job) (siltlog_mirrored_topics_stopped) > 0 or max by (job) (siltlog_mirror_stopped_topics) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The mirror has stopped copying {{ $value }} of its topics"
          description: "The mirror's log and `siltlog topic describe` say why."
      - alert: SiltlogMirrorFailing
        expr: |
          max by (job) (siltlog_mirror_failing) > 0
          or max by (job) (increase(siltlog_mirror_restarts_total[5m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The mirror cannot read from its source or write to the store; its log has the cause"
      - alert: SiltlogMirrorLagging
        expr: min by (job) (siltlog_mirror_lag_records) > 900 * sum by (job) (rate(siltlog_mirror_records_total[15m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The mirror is {{ $value | humanize }} records behind, which is more than it copies in 15 minutes"
      - alert: SiltlogMirrorNotRunning
        expr: max by (job) (siltlog_mirrored_topics) > 0 unless max by (job) (siltlog_mirror_failing)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The store has mirrored topics, and no node that Prometheus scrapes runs a mirror"

  - name: siltlog-compactor
    rules:
      # The rule also watches the backlog, because a compactor that runs from cron has no metrics of its own.
      - alert: SiltlogCompactorStalled
        expr: |
          max by (job) (siltlog_compactor_backlog_bytes) > 0
            and max by (job) (resets(siltlog_compactor_backlog_bytes[30m])) == 0
          or time() - max by (job) (siltlog_compactor_last_success_timestamp_seconds) > 1800
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The compactor has not finished its work for half an hour or more"
      - alert: SiltlogBacklogNearLimit
        expr: max by (job) (siltlog_compactor_backlog_extents / siltlog_compactor_backlog_limit_extents) > 0.75
        labels: { severity: critical }
        annotations:
          summary: "What is not yet sealed is at {{ $value | humanizePercentage }} of the limit at which producers wait"

  - name: siltlog-nodes
    rules:
      - alert: SiltlogStoreErrors
        expr: |
          sum by (job, instance, kind) (rate(siltlog_store_failures_total[5m]))
            / sum by (job, instance, kind) (rate(siltlog_store_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.kind }} requests of {{ $labels.instance }} fail"
      - alert: SiltlogWritesWaiting
        expr: siltlog_commit_wait_seconds > 10
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A write at {{ $labels.instance }} has waited {{ $value | humanizeDuration }}; its log has the cause"
      - alert: SiltlogCertificateExpiring
        expr: min by (job) (siltlog_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "A node's certificate has less than a week left"
