# docs/operations.md says what to do about each alert.
#
# Every router reports every baton_worker_* and baton_pool_* series, so these are taken with
# `max by` before they are added up. All other series are each router's own.
# The label `model` exists only if the configuration has `models`. Each model is then judged alone.
groups:
  - name: baton
    rules:
      - alert: BatonFirstTokenSlow
        # Against slo.ttft_ms, or 2 s where that is not set.
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (rate(baton_first_token_seconds_bucket[5m])))
          > (
            max by (job, model) (baton_first_token_objective_seconds)
            or 2 * group by (job, model) (baton_first_token_seconds_count)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "p95 time to first token (TTFT) is {{ $value | humanizeDuration }}"

      - alert: BatonKvPressure
        expr: |
          sum by (job, pool) (max by (job, pool, worker) (baton_worker_kv_used_blocks))
          / sum by (job, pool) (max by (job, pool, worker) (baton_worker_kv_capacity_blocks))
          > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} uses {{ $value | humanizePercentage }} of its KV cache"

      - alert: BatonPreemptions
        expr: |
          60 * sum by (job, pool) (
            max by (job, pool, worker) (rate(baton_worker_preemptions_total[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} preempts {{ $value | humanize }} sequences a minute"

      - alert: BatonQueueBuildUp
        # Queued prompt tokens, in seconds of the pool's recent work.
        expr: |
          sum by (job, pool) (max by (job, pool, worker) (baton_worker_queued_tokens))
          / sum by (job, pool) (
            max by (job, pool, worker) (rate(baton_worker_computed_prompt_tokens_total[5m]))
          ) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value | humanizeDuration }} of prefill work queued"

      - alert: BatonRequestsHeld
        expr: sum by (job, model) (baton_router_waiting_requests) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests are queued at the routers because workers are full"

      - alert: BatonOverloaded
        expr: |
          sum by (job, model) (rate(baton_refusals_total{reason="overloaded"}[5m]))
          / sum by (job, model) (rate(baton_requests_total[5m]))
          > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused with HTTP 429 due to overload"

      - alert: BatonRequestsFailing
        expr: |
          sum by (job, model) (rate(baton_requests_total{outcome="failed"}[5m]))
          / sum by (job, model) (rate(baton_requests_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with a server error"

      - alert: BatonSlowTransport
        # Workers judge this themselves: they know their kind of memory, and leave small copies out.
        expr: |
          sum by (job, pool, transport) (
            max by (job, pool, worker, transport) (baton_worker_transfer_slow)
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            KV transfers over {{ $labels.transport }} are slow on {{ $value }} of the workers in pool
            {{ $labels.pool }}

      - alert: BatonPoolDegraded
        expr: >-
          max by (job, pool) (baton_pool_ready_replicas) < max by (job, pool) (baton_pool_min_replicas)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is below min_replicas; `baton status` says why"

      # Longer than a cloud takes to boot a node and pull an image.
      - alert: BatonReplicasNotComing
        expr: max by (job, pool) (baton_pool_degraded) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} cannot start new replicas; `baton status` says why"

      - alert: BatonModelFailed
        expr: max by (job, model) (baton_model_state{state="failed"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} failed to load; `baton status` says why"

      - alert: BatonWorkerUnresponsive
        expr: max by (job, pool, worker) (baton_worker_unresponsive) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} is stuck or has stopped sending heartbeats"

      - alert: BatonRouterDown
        expr: up{job=~"baton.*"} == 0 or absent(up{job=~"baton.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Prometheus cannot scrape {{ or $labels.router "any router" }}'
