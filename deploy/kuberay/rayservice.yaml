# From deploy/examples/kubernetes.yaml.
# Made by `baton render kuberay`, for `kubectl apply -f FILE` with KubeRay 1.5.1 or later.
# Change Baton's configuration, and not this file.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
  namespace: baton
spec:
  rayClusterDeletionDelaySeconds: 600
  serveConfigV2: |
    http_options:
      host: '0.0.0.0'
      port: 8000
      keep_alive_timeout_s: 50
    applications:
    - name: baton
      route_prefix: /
      import_path: cluster.app:build
      args:
        model: nvidia/Llama-3.3-70B-Instruct-FP8
        engine: trtllm
        max_context_tokens: 32768
        router:
          host: '0.0.0.0'
        tenants:
        - name: ops
          api_key_env: OPS_KEY
          api_key_sha256: []
          admin: true
          cache_group: null
          tokens_per_minute: null
          max_concurrent_requests: null
          priority: 0
          cache_retention_share: null
          models: null
        pools:
          prefill:
            role: prefill
            accelerator: H100
            labels:
              baton/pool: prefill
            gpus_per_worker: 4
            tensor_parallel: 4
            kv_dtype: fp8
          decode:
            role: decode
            accelerator: H200
            labels:
              baton/pool: decode
            gpus_per_worker: 1
            kv_dtype: fp8
      deployments:
      - name: router
        autoscaling_config:
          min_replicas: 2
          max_replicas: 2
          upscale_delay_s: 0
          downscale_delay_s: 0
        max_surge_percent: 25
        user_config:
          max_gpus: 16.0
          downscale_delay_s: 120
          target_utilization: 0.8
      - name: prefill
        autoscaling_config:
          min_replicas: 1
          max_replicas: 3
          upscale_delay_s: 0
          downscale_delay_s: 0
        max_surge_percent: 25
      - name: decode
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          upscale_delay_s: 0
          downscale_delay_s: 0
        max_surge_percent: 0
      autoscaling_policy:
        policy_function: cluster.autoscaling.serve_policy:ServePolicy
        policy_kwargs:
          telemetry: {}
  rayClusterConfig:
    rayVersion: '2.61.0'
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    gcsFaultToleranceOptions:
      redisAddress: redis.baton.svc:6379
      redisPassword:
        valueFrom:
          secretKeyRef:
            name: baton-secrets
            key: REDIS_PASSWORD
            optional: false
    headGroupSpec:
      rayStartParams:
        object-store-memory: '268435456'
        num-gpus: '0'
      template:
        metadata:
          labels:
            baton/cluster: baton
        spec:
          containers:
          - name: ray-head
            image: registry.example.com/baton:0.1.0
            env:
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: cluster.ray.serve_controller.prepare
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '0.5'
            - name: RAY_SERVE_HAPROXY_MAXCONN
              value: '21778'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '86400'
            - name: RAY_SERVE_PORT_QUARANTINE_S
              value: '150'
            - name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S
              value: '86400'
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: nowhere
            - name: HF_HUB_DISABLE_TELEMETRY
              value: '1'
            - name: RAY_enable_worker_prestart
              value: '0'
            - name: UCX_CUDA_IPC_ENABLE_GET_ZCOPY
              value: 'on'
            - name: HF_HOME
              value: /hub
            - name: RAY_START_ULIMIT_OPEN_FILES
              value: '65536'
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: HF_TOKEN
                  optional: true
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: BATON_CLUSTER_SECRET
                  optional: true
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OTEL_EXPORTER_OTLP_HEADERS
                  optional: true
            - name: OPS_KEY
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OPS_KEY
                  optional: false
            ports:
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            - name: gcs-server
              containerPort: 6379
            - name: dashboard
              containerPort: 8265
            resources:
              requests:
                cpu: 4
                memory: '16Gi'
              limits:
                cpu: 4
                memory: '16Gi'
            startupProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            args:
            - echo {} > ~/ray_bootstrap_config.yaml
            readinessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 10
            volumeMounts:
            - name: shared-mem
              mountPath: /dev/shm
            - name: claim-0
              mountPath: /hub
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
          - name: claim-0
            persistentVolumeClaim:
              claimName: hub-cache
          imagePullSecrets:
          - name: registry-login
    workerGroupSpecs:
    - groupName: prefill
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      labels:
        baton/pool: prefill
      rayStartParams:
        object-store-memory: '268435456'
        num-gpus: '4'
        resources: '"{\"accelerator_type:H100\": 1}"'
      template:
        metadata:
          labels:
            baton/cluster: baton
        spec:
          containers:
          - name: ray-worker
            image: registry.example.com/baton:0.1.0
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '620'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: cluster.ray.serve_controller.prepare
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '0.5'
            - name: RAY_SERVE_HAPROXY_MAXCONN
              value: '21778'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '86400'
            - name: RAY_SERVE_PORT_QUARANTINE_S
              value: '150'
            - name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S
              value: '86400'
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: nowhere
            - name: HF_HUB_DISABLE_TELEMETRY
              value: '1'
            - name: RAY_enable_worker_prestart
              value: '0'
            - name: UCX_CUDA_IPC_ENABLE_GET_ZCOPY
              value: 'on'
            - name: HF_HOME
              value: /hub
            - name: RAY_START_ULIMIT_OPEN_FILES
              value: '65536'
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: HF_TOKEN
                  optional: true
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: BATON_CLUSTER_SECRET
                  optional: true
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OTEL_EXPORTER_OTLP_HEADERS
                  optional: true
            - name: OPS_KEY
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OPS_KEY
                  optional: false
            ports:
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            resources:
              requests:
                cpu: 24
                memory: '256Gi'
                nvidia.com/gpu: 4
                rdma/ib: 1
              limits:
                cpu: 24
                memory: '256Gi'
                nvidia.com/gpu: 4
                rdma/ib: 1
            startupProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            securityContext:
              capabilities:
                add:
                - IPC_LOCK
            readinessProbe:
              httpGet:
                path: /-/healthz
                port: 8000
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
            volumeMounts:
            - name: shared-mem
              mountPath: /dev/shm
            - name: claim-0
              mountPath: /hub
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
          - name: claim-0
            persistentVolumeClaim:
              claimName: hub-cache
          imagePullSecrets:
          - name: registry-login
          terminationGracePeriodSeconds: 630
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: nvidia.com/gpu.product
                    operator: In
                    values:
                    - NVIDIA-H100-80GB-HBM3
                    - NVIDIA-H100-PCIe
                    - NVIDIA-H100-NVL
    - groupName: decode
      replicas: 2
      minReplicas: 2
      maxReplicas: 9
      labels:
        baton/pool: decode
      rayStartParams:
        object-store-memory: '268435456'
        num-gpus: '1'
        resources: '"{\"accelerator_type:H200\": 1}"'
      template:
        metadata:
          labels:
            baton/cluster: baton
        spec:
          containers:
          - name: ray-worker
            image: registry.example.com/baton:0.1.0
            env:
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '620'
            - name: RAY_SERVE_THROUGHPUT_OPTIMIZED
              value: '1'
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: cluster.ray.serve_controller.prepare
            - name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S
              value: '60'
            - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
              value: '0.5'
            - name: RAY_SERVE_HAPROXY_MAXCONN
              value: '21778'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '86400'
            - name: RAY_SERVE_PORT_QUARANTINE_S
              value: '150'
            - name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S
              value: '86400'
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_USAGE_STATS_REPORT_URL
              value: nowhere
            - name: HF_HUB_DISABLE_TELEMETRY
              value: '1'
            - name: RAY_enable_worker_prestart
              value: '0'
            - name: UCX_CUDA_IPC_ENABLE_GET_ZCOPY
              value: 'on'
            - name: HF_HOME
              value: /hub
            - name: RAY_START_ULIMIT_OPEN_FILES
              value: '65536'
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: HF_TOKEN
                  optional: true
            - name: BATON_CLUSTER_SECRET
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: BATON_CLUSTER_SECRET
                  optional: true
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OTEL_EXPORTER_OTLP_HEADERS
                  optional: true
            - name: OPS_KEY
              valueFrom:
                secretKeyRef:
                  name: baton-secrets
                  key: OPS_KEY
                  optional: false
            ports:
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            resources:
              requests:
                cpu: 6
                memory: '128Gi'
                nvidia.com/gpu: 1
                rdma/ib: 1
              limits:
                cpu: 6
                memory: '128Gi'
                nvidia.com/gpu: 1
                rdma/ib: 1
            startupProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            securityContext:
              capabilities:
                add:
                - IPC_LOCK
            readinessProbe:
              httpGet:
                path: /-/healthz
                port: 8000
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
            volumeMounts:
            - name: shared-mem
              mountPath: /dev/shm
            - name: claim-0
              mountPath: /hub
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
          - name: claim-0
            persistentVolumeClaim:
              claimName: hub-cache
          imagePullSecrets:
          - name: registry-login
          terminationGracePeriodSeconds: 630
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: nvidia.com/gpu.product
                    operator: In
                    values:
                    - NVIDIA-H200
                    - NVIDIA-H200-NVL
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton
  namespace: baton
spec:
  podSelector:
    matchLabels:
      baton/cluster: baton
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          baton/cluster: baton
  - ports:
    - protocol: TCP
      port: 8000
    from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: apps
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: kuberay-operator
      namespaceSelector: {}
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
      namespaceSelector: {}
    ports:
    - protocol: TCP
      port: 8265
    - protocol: TCP
      port: 8000
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - protocol: TCP
      port: 8000
    - protocol: TCP
      port: 8080
    - protocol: TCP
      port: 9470
      endPort: 9499
