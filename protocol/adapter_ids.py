"""An adapter's id is its name and a digest of its contents. KV is cached under the id, so an
adapter that has changed never reuses the KV of the one before it."""

from protocol.worker_pb2 import Hello


def adapter_id(name: str, digest: str) -> str:
    return f"{name}@{digest}"


def name_in(adapter_id: str) -> str:
    """A worker of the first release has only names, which are returned as they are."""
    return adapter_id.rpartition("@")[0] or adapter_id


def current_id(hello: Hello, name: str) -> str:
    """What new orders call the worker's adapter of that name."""
    return next((each for each in hello.adapter_ids if name_in(each) == name), name)
