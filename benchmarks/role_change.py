"""How long a `builtin` worker takes to change role under load, on a live cluster on the CPU.

The time runs from the policy's decision until every router shows the new role. Long prompts start
and stop to make the policy decide. It fails on a wrong or broken stream.
"""

import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.figures import argument_parser, save
from tests.support.auto_roles import auto_pool

ROLES = ("prefill", "decode")


def main() -> None:
    output = argument_parser("role_change", __doc__).parse_args().output
    timed = []
    with tempfile.TemporaryDirectory() as folder, auto_pool(Path(folder)) as pool, pool.streaming():
        for earlier, role in enumerate(ROLES):
            with pool.sending_long_prompts() if role == "prefill" else nullcontext():
                change = pool.next_change(earlier)
                timed.append((change, time.time() - change["unix_time_s"]))
        load_average = os.getloadavg()[0]
    changes = [
        {
            "to_role": each["to_role"],
            "took_s": round(took_s, 2),
            "streams": pool.streams_during(each),
        }
        for each, took_s in timed
    ]
    figures = {"changes": changes, "correct streams": len(pool.streams)}
    save(figures | {"load average of the host": round(load_average)}, output)


if __name__ == "__main__":
    main()
