"""The environment variables that Ray must be started with for Serve to stream responses well."""

# HAProxy takes its timeouts as 32-bit milliseconds, so "never" is a day.
_DAY_S = 24 * 3600
_MOST_CONNECTIONS = 100_000


def serve_environment(open_files_limit: int) -> dict[str, str]:
    # A connection has a socket on each side, and a share of the pipes that splice them.
    connections = min(_MOST_CONNECTIONS, (open_files_limit - 200) // 3)
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "cluster.ray.serve_controller.prepare",
        # Serve gives up on a proxy that fails three readiness checks, as on a busy machine.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        # Serve replaces a dead HAProxy manager after three checks, by default 10 s apart.
        "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
        "RAY_SERVE_HAPROXY_MAXCONN": str(connections),
        # HAProxy is reloaded when routers change, and the old process cut off after this long.
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(_DAY_S),
        # This follows the limit above unless set, and a day of it would use up the routers' ports.
        "RAY_SERVE_PORT_QUARANTINE_S": "150",
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(_DAY_S),
    }
