"""What NVIDIA's data sheets say about each GPU, and how a user adds another."""

from pathlib import Path
from typing import Annotated

import msgspec

from cluster.config.file import convert, read_yaml
from protocol.errors import SetupError
from protocol.settings import Settings

# The bounds keep out figures in the wrong unit, such as bytes in place of GiB.
_Figure = Annotated[float, msgspec.Meta(ge=1, le=1e5)]


class DataSheet(Settings, frozen=True):
    # As Ray names the accelerator, so that a pool's `accelerator` can be set to it.
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][\w.-]{0,62}\Z")]
    # What CUDA can allocate, which is a little less than the figure in the product's name.
    memory_gib: _Figure
    memory_gb_per_s: _Figure
    # Without sparsity, which data sheets count as twice as much.
    bf16_tflops: _Figure
    fp8_tflops: _Figure | None = None
    # To the other GPUs of its host, in one direction. None stands for PCIe.
    nvlink_gb_per_s: _Figure | None = None
    # Not from the data sheet: an assumption, which --price replaces.
    usd_per_hour: Annotated[float, msgspec.Meta(gt=0, le=1e5)] | None = None
    pcie_gb_per_s: _Figure = 32


# The A100 is the 80 GB model. It and the H100, H200 and B200 are the SXM modules of HGX hosts.
DATA_SHEETS = {
    sheet.name: sheet
    for sheet in (
        DataSheet("A100", 79.2, 2039, 312, None, 300, 1.8),
        DataSheet("L4", 22.0, 300, 121, 242, None, 0.7),
        DataSheet("L40S", 44.4, 864, 362, 733, None, 1.4),
        DataSheet("H100", 79.2, 3350, 989, 1979, 450, 3.0),
        DataSheet("H200", 139.8, 4800, 989, 1979, 450, 3.75),
        DataSheet("B200", 178.4, 7700, 2250, 4500, 900, 6.0),
    )
}


def read_data_sheet(name: str) -> DataSheet:
    """`name` is that of a known GPU, in any case, or the path of a YAML or JSON file."""
    if sheet := DATA_SHEETS.get(name.upper()):
        return sheet
    path = Path(name).expanduser()
    if not path.is_file():
        raise SetupError(
            f"the GPU {name!r} is unknown. The known GPUs are {', '.join(DATA_SHEETS)}. To add "
            "another, pass --gpu a YAML file with its name, memory_gib, memory_gb_per_s and "
            "bf16_tflops and, if it has them, its fp8_tflops and nvlink_gb_per_s"
        )
    document = read_yaml(path)
    try:
        return convert(document, DataSheet)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
