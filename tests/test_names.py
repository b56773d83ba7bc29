"""A reader who follows a request must never meet two classes with one name."""

import re
from collections import defaultdict
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
ON_A_REQUESTS_PATH = ("router", "prefill", "decode", "worker", "kvtransfer", "protocol")


def test_no_two_public_classes_on_a_requests_path_share_a_name():
    files_of = defaultdict(list)
    for package in ON_A_REQUESTS_PATH:
        for path in (CHECKOUT / package).rglob("*.py"):
            if "_pb2" in path.name:  # generated
                continue
            for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text()):
                files_of[name].append(str(path.relative_to(CHECKOUT)))
    assert "ServedModel" in files_of
    assert {name: files for name, files in files_of.items() if len(files) > 1} == {}
