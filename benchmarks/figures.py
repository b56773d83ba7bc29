"""Where a benchmark's figures go."""

import argparse
import json
import platform
import re
from pathlib import Path
from typing import Any


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    default = Path(__file__).parent / "results" / f"{name}.json"
    parser.add_argument("--output", type=Path, default=default, help="where the figures go")
    return parser


def processor_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def save(figures: dict[str, Any], output: Path) -> None:
    text = json.dumps(figures, indent=2)
    print(text)
    output.write_text(text + "\n")
