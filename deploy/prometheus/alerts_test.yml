# promtool test rules deploy/prometheus/alerts_test.yml
#
# Each case has a twin that must stay quiet. Where two routers report one worker, the twin is over
# the threshold only if it is counted twice.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: first tokens, against the objective or else 2 s
    interval: 1m
    input_series:
      - {series: 'baton_first_token_seconds_bucket{job="strict", le="1.0"}', values: 0+0x20}
      - {series: 'baton_first_token_seconds_bucket{job="strict", le="2.0"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_bucket{job="strict", le="+Inf"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_count{job="strict"}', values: 0+60x20}
      - {series: 'baton_first_token_objective_seconds{job="strict"}', values: 1+0x20}
      - {series: 'baton_first_token_seconds_bucket{job="lax", le="5.0"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_bucket{job="lax", le="+Inf"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_count{job="lax"}', values: 0+60x20}
      - {series: 'baton_first_token_objective_seconds{job="lax"}', values: 5+0x20}
      - {series: 'baton_first_token_seconds_bucket{job="unset", le="5.0"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_bucket{job="unset", le="+Inf"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_count{job="unset"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: BatonFirstTokenSlow, eval_time: 9m}
      - alertname: BatonFirstTokenSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: strict, severity: warning}
            exp_annotations: {summary: "p95 time to first token (TTFT) is 1.95s"}
          - exp_labels: {job: unset, severity: warning}
            exp_annotations: {summary: "p95 time to first token (TTFT) is 4.75s"}

  - name: KV pressure is a pool's, not one worker's
    interval: 1m
    input_series:
      - {series: 'baton_worker_kv_used_blocks{pool="full", worker="a", router="1"}', values: 95+0x20}
      - {series: 'baton_worker_kv_used_blocks{pool="full", worker="a", router="2"}', values: 95+0x20}
      - {series: 'baton_worker_kv_used_blocks{pool="half", worker="b", router="1"}', values: 99+0x20}
      - {series: 'baton_worker_kv_used_blocks{pool="half", worker="b", router="2"}', values: 99+0x20}
      - {series: 'baton_worker_kv_used_blocks{pool="half", worker="c", router="1"}', values: 1+0x20}
      - {series: 'baton_worker_kv_capacity_blocks{pool="full", worker="a"}', values: 100+0x20}
      - {series: 'baton_worker_kv_capacity_blocks{pool="half", worker="b"}', values: 100+0x20}
      - {series: 'baton_worker_kv_capacity_blocks{pool="half", worker="c"}', values: 100+0x20}
    alert_rule_test:
      - alertname: BatonKvPressure
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pool: full, severity: warning}
            exp_annotations: {summary: Pool full uses 95% of its KV cache}

  - name: preemptions
    interval: 1m
    input_series:
      - {series: 'baton_worker_preemptions_total{pool="many", worker="a", router="1"}', values: 0+3x20}
      - {series: 'baton_worker_preemptions_total{pool="many", worker="b", router="1"}', values: 0+3x20}
      - {series: 'baton_worker_preemptions_total{pool="few", worker="c", router="1"}', values: 0+3x20}
      - {series: 'baton_worker_preemptions_total{pool="few", worker="c", router="2"}', values: 0+3x20}
    alert_rule_test:
      - alertname: BatonPreemptions
        eval_time: 19m
        exp_alerts:
          - exp_labels: {pool: many, severity: warning}
            exp_annotations: {summary: Pool many preempts 6 sequences a minute}

  - name: queues on workers and at routers
    interval: 1m
    input_series:
      - {series: 'baton_worker_queued_tokens{pool="long", worker="a", router="1"}', values: 400+0x20}
      - {series: 'baton_worker_queued_tokens{pool="short", worker="b", router="1"}', values: 200+0x20}
      - {series: 'baton_worker_queued_tokens{pool="short", worker="b", router="2"}', values: 200+0x20}
      - {series: 'baton_worker_queued_tokens{pool="idle", worker="c", router="1"}', values: 0+0x20}
      - {series: 'baton_worker_computed_prompt_tokens_total{pool="long", worker="a"}', values: 0+6000x20}
      - {series: 'baton_worker_computed_prompt_tokens_total{pool="short", worker="b"}', values: 0+6000x20}
      - {series: 'baton_worker_computed_prompt_tokens_total{pool="idle", worker="c"}', values: 0+0x20}
      - {series: 'baton_router_waiting_requests{job="held", router="1"}', values: 3+0x20}
      - {series: 'baton_router_waiting_requests{job="held", router="2"}', values: 4+0x20}
      - {series: 'baton_router_waiting_requests{job="bursty"}', values: 9 9 0 9 9 9 0 9 9 0 9 9 9 0 9 9}
    alert_rule_test:
      - alertname: BatonQueueBuildUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pool: long, severity: warning}
            exp_annotations: {summary: Pool long has 4s of prefill work queued}
      - alertname: BatonRequestsHeld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: held, severity: warning}
            exp_annotations: {summary: 7 requests are queued at the routers because workers are full}

  - name: a tenant's own limit is neither overload nor failure
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{job="ill", outcome="ok"}', values: 0+60x20}
      - {series: 'baton_requests_total{job="ill", outcome="failed"}', values: 0+30x20}
      - {series: 'baton_requests_total{job="ill", outcome="overloaded"}', values: 0+30x20}
      - {series: 'baton_refusals_total{job="ill", reason="overloaded"}', values: 0+30x20}
      - {series: 'baton_requests_total{job="well", outcome="rate_limited"}', values: 0+60x20}
      - {series: 'baton_refusals_total{job="well", reason="rate_limited"}', values: 0+60x20}
    alert_rule_test:
      - alertname: BatonOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations: {summary: 25% of requests are refused with HTTP 429 due to overload}
      - alertname: BatonRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: ill, severity: critical}
            exp_annotations: {summary: 25% of requests fail with a server error}

  - name: two routers raise one alert, and a short fault none
    interval: 1m
    input_series:
      - {series: 'baton_worker_transfer_slow{pool="p", worker="a", transport="nixl", router="1"}', values: 1+0x9}
      - {series: 'baton_worker_transfer_slow{pool="p", worker="a", transport="nixl", router="2"}', values: 1+0x9}
      - {series: 'baton_worker_transfer_slow{pool="p", worker="a", transport="grpc", router="1"}', values: 0+0x9}
      - {series: 'baton_pool_ready_replicas{pool="short", router="1"}', values: 1+0x9}
      - {series: 'baton_pool_ready_replicas{pool="short", router="2"}', values: 1+0x9}
      - {series: 'baton_pool_min_replicas{pool="short", router="1"}', values: 2+0x9}
      - {series: 'baton_pool_ready_replicas{pool="restarting", router="1"}', values: 2+0x5 1+0x3}
      - {series: 'baton_pool_min_replicas{pool="restarting", router="1"}', values: 2+0x9}
      - {series: 'baton_pool_degraded{pool="stuck", router="1"}', values: 1+0x20}
      - {series: 'baton_pool_degraded{pool="booting", router="1"}', values: 0+0x9 1+0x10}
      - {series: 'baton_worker_unresponsive{pool="p", worker="a", router="1"}', values: 1+0x9}
      - {series: 'baton_worker_unresponsive{pool="p", worker="a", router="2"}', values: 1+0x9}
      - {series: 'baton_worker_unresponsive{pool="p", worker="b", router="1"}', values: 0+0x8 1}
    alert_rule_test:
      - alertname: BatonSlowTransport
        eval_time: 9m
        exp_alerts:
          - exp_labels: {pool: p, transport: nixl, severity: warning}
            exp_annotations: {summary: KV transfers over nixl are slow on 1 of the workers in pool p}
      - alertname: BatonPoolDegraded
        eval_time: 9m
        exp_alerts:
          - exp_labels: {pool: short, severity: critical}
            exp_annotations: {summary: "Pool short is below min_replicas; `baton status` says why"}
      - alertname: BatonReplicasNotComing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {pool: stuck, severity: warning}
            exp_annotations: {summary: "Pool stuck cannot start new replicas; `baton status` says why"}
      - alertname: BatonWorkerUnresponsive
        eval_time: 9m
        exp_alerts:
          - exp_labels: {pool: p, worker: a, severity: warning}
            exp_annotations: {summary: Worker a is stuck or has stopped sending heartbeats}

  - name: a router goes down, and then discovery lists none
    interval: 1m
    input_series:
      - {series: 'up{job="baton", router="router-1"}', values: 1 1 0 0 0 0 stale}
      - {series: 'up{job="another"}', values: 0+0x12}
    alert_rule_test:
      - {alertname: BatonRouterDown, eval_time: 3m}
      - alertname: BatonRouterDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: baton, router: router-1, severity: critical}
            exp_annotations: {summary: Prometheus cannot scrape router-1}
      - alertname: BatonRouterDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Prometheus cannot scrape any router}

  - name: each model is judged alone, against its own objective
    interval: 1m
    input_series:
      - {series: 'baton_model_state{model="broken", state="failed"}', values: 1+0x20}
      - {series: 'baton_model_state{model="idle", state="failed"}', values: 0+0x20}
      - {series: 'baton_model_state{model="idle", state="asleep"}', values: 1+0x20}
      - {series: 'baton_first_token_seconds_bucket{model="strict", le="2.0"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_bucket{model="strict", le="+Inf"}', values: 0+60x20}
      - {series: 'baton_first_token_objective_seconds{model="strict"}', values: 1+0x20}
      - {series: 'baton_first_token_seconds_bucket{model="lax", le="2.0"}', values: 0+60x20}
      - {series: 'baton_first_token_seconds_bucket{model="lax", le="+Inf"}', values: 0+60x20}
      - {series: 'baton_first_token_objective_seconds{model="lax"}', values: 5+0x20}
    alert_rule_test:
      - alertname: BatonModelFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {model: broken, severity: critical}
            exp_annotations: {summary: "Model broken failed to load; `baton status` says why"}
      - alertname: BatonFirstTokenSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: strict, severity: warning}
            exp_annotations: {summary: "p95 time to first token (TTFT) is 1.9s"}
