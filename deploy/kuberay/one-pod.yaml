# From deploy/examples/kubernetes-one-pod.yaml.
# Made by `baton render kuberay`, for `kubectl apply -f FILE` with KubeRay 1.5.1 or later.
# Change Baton's configuration, and not this file.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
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
        model: Qwen/Qwen3-8B
        engine: builtin
        router:
          host: '0.0.0.0'
          labels:
            baton/pool: '!in(decode)'
        pools:
          prefill:
            role: prefill
            labels:
              baton/pool: decode
            gpus_per_worker: 1
          decode:
            role: decode
            accelerator: H100
            labels:
              baton/pool: decode
            gpus_per_worker: 1
      deployments:
      - name: router
        autoscaling_config:
          min_replicas: 1
          max_replicas: 1
          upscale_delay_s: 0
          downscale_delay_s: 0
        max_surge_percent: 25
        user_config:
          max_gpus: null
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
          min_replicas: 1
          max_replicas: 4
          upscale_delay_s: 0
          downscale_delay_s: 0
        max_surge_percent: 25
      autoscaling_policy:
        policy_function: cluster.autoscaling.serve_policy:ServePolicy
        policy_kwargs:
          telemetry: {}
  rayClusterConfig:
    rayVersion: '2.55.1'
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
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
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
    workerGroupSpecs:
    - groupName: decode
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      labels:
        baton/pool: decode
      rayStartParams:
        object-store-memory: '268435456'
        num-gpus: '8'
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
            ports:
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            resources:
              requests:
                cpu: 48
                memory: '384Gi'
                nvidia.com/gpu: 8
              limits:
                cpu: 48
                memory: '384Gi'
                nvidia.com/gpu: 8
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
          volumes:
          - name: shared-mem
            emptyDir:
              medium: Memory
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
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton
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
