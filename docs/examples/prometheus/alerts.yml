# Alerts for Ramet; see docs/guides/monitoring.md. The limits are starting points.
groups:
  - name: ramet
    rules:
      - alert: RametDown
        expr: up{job="ramet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer, or refuses the key"

      - alert: RametRestarting
        expr: changes(ramet_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting; see its log"

      - alert: RametVmCrashed
        expr: increase(ramet_events_total{kind="crashed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A VM crashed at {{ $labels.instance }}; `ramet events` says which and why"

      - alert: RametRecoveryLoop
        expr: increase(ramet_events_total{kind="recovered"}[15m]) > 3
        labels: {severity: critical}
        annotations:
          summary: "VMs at {{ $labels.instance }} keep going back to their checkpoints"

      - alert: RametBudgetReached
        expr: increase(ramet_events_total{kind="budgetReached"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A VM at {{ $labels.instance }} used up a budget, and sleeps until that is raised"

      - alert: RametCheckpointsFailing
        expr: increase(ramet_events_total{kind="checkpointFailed"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Checkpoints fail at {{ $labels.instance }}, so a crash would lose more work"

      - alert: RametSlowCheckpoints
        expr: histogram_quantile(0.9, rate(ramet_verb_duration_seconds_bucket{verb="checkpoint"}[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One in ten checkpoints at {{ $labels.instance }} takes over 10 seconds"

      - alert: RametServerErrors
        expr: sum by (instance) (rate(ramet_http_requests_total{status=~"5.."}[5m])) > 0.05 * sum by (instance) (rate(ramet_http_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.instance }} fail through no fault of theirs"

      - alert: RametMemoryLow
        expr: ramet_host_memory_available_bytes / ramet_host_memory_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of memory, and may refuse to start VMs"

      - alert: RametStorageLow
        expr: ramet_storage_available_bytes / ramet_storage_bytes < 0.05 or ramet_storage_over_budget == 1 or ramet_disk_full == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is short of storage, and may refuse work or hold writes"

      - alert: RametWebhookBehind
        expr: ramet_webhook_oldest_age_seconds > 600 and ramet_webhook_disabled == 0
        labels: {severity: warning}
        annotations:
          summary: "Events have waited over 10 minutes for {{ $labels.webhook }}; `ramet status` says why"

      - alert: RametWebhookDisabled
        expr: ramet_webhook_disabled == 1
        labels: {severity: warning}
        annotations:
          summary: "The receiver of {{ $labels.webhook }} answered 410, and gets no more events"

      - alert: RametWebhookDropping
        expr: increase(ramet_webhook_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Events for {{ $labels.webhook }} were dropped"

      - alert: RametBucketDown
        expr: ramet_bucket_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket, so VMs whose leases it gave up cannot wake"

      - alert: RametReplicationBehind
        expr: ramet_bucket_oldest_pending_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "State at {{ $labels.instance }} has waited over 10 minutes for the bucket; `ramet status` says why"
