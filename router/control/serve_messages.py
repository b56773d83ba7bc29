"""Makes one line of what Serve says about a deployment."""

import json
import re

_UNSCHEDULED = re.compile(
    r"has (\d+) replicas that have taken more than \S+ to be scheduled.*"
    r"required for each replica: (.*?), total resources available: .*?\}\."
    r" ?(.*?) ?Use `ray status`",
    re.DOTALL,
)


def problem_in(message: str, labels: dict[str, str] | None = None) -> str:
    """Empty if replicas are only on their way. Ray 2.55 leaves the `labels` that they need out."""
    if found := _UNSCHEDULED.search(message):
        count, resources, constraints = found.groups()
        if labels and not constraints:
            constraints = f"Required node labels: {json.dumps(labels)}."
        if resources == "{}" and not constraints:
            # Any node has room for a replica that needs nothing, so it is only slow to start.
            return ""
        needs = "" if resources == "{}" else f" needing {resources}"
        return f"no node has room for {count} replica(s){needs}. {constraints}".strip()
    if is_about_scheduling(message):
        return "no node has room for its replicas"
    if "failed to start" in message:
        return f"a replica failed to start: {last_line(message)}"
    return ""


def is_about_scheduling(message: str) -> bool:
    return "to be scheduled" in message


def last_line(text: str) -> str:
    """The end of a traceback, which is its cause, less the name of our own exception."""
    lines = text.strip().splitlines() or [""]
    return re.sub(r"protocol\.errors\.SetupError: |\x1b\[[0-9;]*m", "", lines[-1])
