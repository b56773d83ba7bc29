# prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each Baton cluster, with a name that starts with "baton".
  - job_name: baton
    http_sd_configs:
      # The API's address. It lists every router's own port.
      - url: http://127.0.0.1:8000/metrics/targets
        refresh_interval: 15s
        # With tenants, an admin's key. Prometheus 2.42 sends no type here unless it is given one.
        # authorization: {type: Bearer, credentials_file: /etc/prometheus/baton-key}
    # With api.metrics_need_admin, here too:
    # authorization: {type: Bearer, credentials_file: /etc/prometheus/baton-key}
