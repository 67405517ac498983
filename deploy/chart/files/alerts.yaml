# Prometheus alert rules. They expect the scrape jobs arrestor-gateway and arrestor-flightdeck.
groups:
  - name: arrestor
    rules:
      - alert: ArrestorGatewayDown
        expr: up{job="arrestor-gateway"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The gateway {{ $labels.instance }} does not answer.
          description: Audit events in its spool are not shipped until it runs again.

      - alert: ArrestorNoGateway
        expr: max by (namespace) (up{job="arrestor-gateway"}) == 0 or absent(up{job="arrestor-gateway"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No gateway answers.
          description: Agents cannot make calls.

      - alert: ArrestorNoFlightdeck
        expr: max by (namespace) (up{job="arrestor-flightdeck"}) == 0 or absent(up{job="arrestor-flightdeck"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No Flightdeck replica answers.
          description: Gateways serve on, but nobody can kill a session or approve a call.

      - alert: ArrestorRevocationListOld
        expr: arrestor_revocation_list_age_seconds > 60
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: New kills do not reach {{ $labels.instance }}.
          description: Its list is {{ $value | humanizeDuration }} old. Check Flightdeck, Postgres and the gateway's log.

      # increase() does not see a refusal from before the first scrape.
      - alert: ArrestorRevocationListRefused
        expr: |
          increase(arrestor_revocation_lists_refused_total[10m]) > 0
          or (arrestor_revocation_lists_refused_total > 0 unless arrestor_revocation_lists_refused_total offset 10m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a revocation list as {{ $labels.reason }}."
          description: Check its verify key. After a database restore, run `arrestor restored`.

      - alert: ArrestorConfigurationRefused
        expr: increase(arrestor_configurations_refused_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a configuration, or part of one."
          description: "`arrestor fleet` and its log say what is not in force."

      - alert: ArrestorClockSkewed
        expr: abs(arrestor_clock_skew_seconds) > 2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The clock of {{ $labels.instance }} is {{ $value | humanizeDuration }} from the database's.
          description: The gateway goes by the database's clock. Check which of the two is wrong.

      - alert: ArrestorSpoolFilling
        expr: arrestor_spool_bytes / arrestor_spool_capacity_bytes > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The spool of {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: Flightdeck does not store its audit events as fast as they come.

      - alert: ArrestorSpoolAlmostFull
        expr: arrestor_spool_bytes / arrestor_spool_capacity_bytes > 0.75
        labels: { severity: critical }
        annotations:
          summary: The spool of {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: At 90% it refuses every call.

      # Every replica reports the same queue.
      - alert: ArrestorListsBehind
        expr: max by (namespace) (arrestor_projection_lag_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls, sessions and totals are {{ $value | humanizeDuration }} behind the stored events.
          description: No event is lost. The console's overview names the workspace, and Flightdeck's log has any failure.

      - alert: ArrestorClusterUnhealthy
        expr: arrestor_cluster_healthy == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the shared state."
          description: It catches loops that span gateways later, and budgets may be overshot further.

      - alert: ArrestorLoopChecksFallingBack
        expr: rate(dvara_loop_detector_fallback_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps judging calls on its own history."
          description: The cluster or Redis does not answer within cluster-timeout.

      - alert: ArrestorGovernanceSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, plane, le) (rate(arrestor_governance_duration_seconds_bucket[5m]))) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Checks add {{ $value | humanizeDuration }} to the slowest 1% of {{ $labels.plane }} calls.
          description: Look at the gateways' CPU and disks, and at the cluster.

      - alert: ArrestorCallsFailing
        expr: |
          sum by (namespace, plane) (rate(arrestor_calls_total{outcome=~"not_sent|unknown"}[5m]))
          / sum by (namespace, plane) (rate(arrestor_calls_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of admitted {{ $labels.plane }} calls get no answer."
          description: An upstream is down or too slow, or callers hang up.

      - alert: ArrestorApprovalsTimingOut
        expr: sum by (namespace) (increase(mcp_approval_timeout_total[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Held calls expire with no decision.
          description: Check that requests for approval reach a reviewer.

      - alert: ArrestorWebhooksFailing
        expr: sum by (namespace, format) (rate(arrestor_webhook_attempts_total{outcome="failed"}[15m])) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: Webhooks of the format {{ $labels.format }} keep failing.
          description: Reviewers may not hear of held calls. The webhook's deliveries say why.
