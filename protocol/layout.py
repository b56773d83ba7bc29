"""Whether two workers can use each other's KV."""

from protocol.worker_pb2 import KvLayout


def layout_mismatch(ours: KvLayout, theirs: KvLayout) -> str | None:
    """The first field that differs, with both values; None if the workers can pair."""
    our_fields, their_fields = _flatten(ours), _flatten(theirs)
    for name in our_fields | their_fields:
        if our_fields.get(name) != their_fields.get(name):
            return f"{name} differs: {our_fields.get(name)!r} and {their_fields.get(name)!r}"
    return None


def _flatten(layout: KvLayout) -> dict[str, object]:
    fields = {field.name: getattr(layout, field.name) for field in layout.DESCRIPTOR.fields}
    details = fields.pop("details")
    return fields | dict(sorted(details.items()))
