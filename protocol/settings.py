"""The base of every package's settings type."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
# The upper bound keeps out infinity.
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e15)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A section of the configuration file. Raise ValueError in `__post_init__` to refuse one."""
