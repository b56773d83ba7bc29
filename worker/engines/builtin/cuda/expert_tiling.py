"""The shapes in which the experts' matrix multiplications are launched."""

from typing import NamedTuple


class Tile(NamedTuple):
    # How many of one expert's rows a program takes, and how many of the expert's outputs.
    rows: int
    outputs: int
    # How much of a row is multiplied at a time.
    depth_bytes: int
    warps: int
    stages: int
    tma: bool = True
    swap: bool = True


# By the most rows that an expert has on average: the tiles for `gate_up` and for `down`.
# Measured on an H100 with the shape of Qwen3-30B-A3B in FP8.
_TILES = {
    0.125: (Tile(16, 64, 256, 4, 3), Tile(16, 64, 256, 4, 4)),
    10: (Tile(16, 64, 256, 4, 3), Tile(16, 64, 128, 4, 4)),
    24: (Tile(32, 64, 256, 4, 3), Tile(32, 64, 128, 4, 4)),
    48: (Tile(64, 64, 256, 4, 3), Tile(64, 128, 128, 4, 3)),
    112: (Tile(128, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
    float("inf"): (Tile(128, 128, 128, 8, 3, swap=False), Tile(128, 128, 128, 8, 3, swap=False)),
}
# Tensor cores do not multiply float32 exactly, and without them a large tile spills registers.
_FLOAT32_TILE = Tile(16, 64, 128, 4, 2)


def choose_tiles(rows_per_expert: float, value_bytes: int) -> tuple[Tile, Tile]:
    if value_bytes > 2:
        return _FLOAT32_TILE, _FLOAT32_TILE
    return next(tiles for most, tiles in _TILES.items() if rows_per_expert <= most)
