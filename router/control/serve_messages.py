"""Reduces Serve's status message about a deployment to one line."""

import json
import re

# Among the deployments' messages, the key of the reason why the application could not be built.
BUILD = ""
_UNSCHEDULED = re.compile(
    r"has (\d+) replicas that have taken more than \S+ to be scheduled.*"
    r"required for each replica: (.*?), total resources available: .*?\}\."
    r" ?(.*?) ?Use `ray status`",
    re.DOTALL,
)


def problem_in(message: str, labels: dict[str, str] | None = None) -> str:
    """Why replicas cannot start, or an empty string if they are only slow to.

    `labels` are the node labels that the replicas require, which Ray 2.55's message leaves out.
    """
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
    if is_start_failure(message):
        return f"a replica failed to start: {last_line(message)}"
    return ""


def is_start_failure(message: str) -> bool:
    return "failed to start" in message


def is_about_scheduling(message: str) -> bool:
    return "to be scheduled" in message


def last_line(text: str) -> str:
    """The last line of a traceback, which gives the cause, without the `SetupError` prefix."""
    lines = text.strip().splitlines() or [""]
    return re.sub(r"protocol\.errors\.SetupError: |\x1b\[[0-9;]*m", "", lines[-1])
