"""OpenTelemetry spans. Nothing here is imported unless `telemetry.otlp_endpoint` is set."""
