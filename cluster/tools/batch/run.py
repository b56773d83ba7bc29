"""One run of `baton batch`: reads the input, skips what the output already has, sends the rest."""

import asyncio
from pathlib import Path

from cluster.console import note
from cluster.tools.batch.backlog import Backlog, temporary_backlog
from cluster.tools.batch.client import Client, connect
from cluster.tools.batch.input_file import Row, read_rows
from cluster.tools.batch.output_file import Json, OutputFile, open_output
from cluster.tools.batch.progress import Progress
from cluster.tools.batch.sender import Sender
from cluster.tools.batch.window import Window
from protocol.errors import SetupError
from protocol.text_file import line_error
from router.http.open_files import raise_open_files_limit

# For the files and sockets that are not requests.
_SPARE_OPEN_FILES = 64


async def run_batch(
    input_path: Path,
    output_path: Path,
    url: str,
    api_key: str = "",
    *,
    model: str | None = None,
    max_concurrency: int,
) -> Progress:
    """Returns once every row has a result. Raises SetupError if the run cannot start or go on."""
    window = Window(max(1, min(max_concurrency, raise_open_files_limit() - _SPARE_OPEN_FILES)))
    with temporary_backlog() as backlog:
        await _load(input_path, model, backlog)
        async with connect(url, api_key) as client:
            models = await client.list_models()
            _check_model(input_path, backlog, models)
            with open_output(output_path) as output:
                progress = _resume(input_path, output_path, backlog, output)
                await _send(client, window, backlog, output, progress)
    return progress


async def _load(path: Path, model: str | None, backlog: Backlog) -> None:
    for row in read_rows(path, model):
        backlog.add(row)
        # Ctrl-C cancels this task, which can happen only where it waits.
        await asyncio.sleep(0)
    if backlog.sendable_rows:
        return
    if (broken := backlog.first_broken) is None:
        raise SetupError(f"{path} has no rows")
    cause = f"{broken.problem}. No row of this file is in OpenAI's batch format"
    raise line_error(path, broken.line, cause)


def _check_model(path: Path, backlog: Backlog, served: list[str]) -> None:
    """A file that was written for another provider would otherwise give an error for each row."""
    if not any(map(backlog.names_model, ["", *served])):
        raise SetupError(
            f"no row of {path} names a model that the cluster serves ({', '.join(served)}); "
            "use --model to replace the model of every row"
        )


def _resume(input_path: Path, output_path: Path, backlog: Backlog, output: OutputFile) -> Progress:
    progress = Progress(backlog.total_rows)
    for result in output.earlier_results():
        if backlog.has(result.row_id):
            if backlog.mark_answered(result.row_id):
                progress.count_earlier(has_failed=result.has_failed)
        # A row that failed may have been corrected since, and is then a new request.
        elif not result.has_failed:
            cause = f"this is the result of a request that {input_path} does not have"
            raise line_error(output_path, result.line, f"{cause}; choose another output file")
    if progress.done_rows:
        note(f"Resuming: {output_path} has {progress.done_rows:,} of {progress.total_rows:,} rows.")
    return progress


async def _send(
    client: Client, window: Window, backlog: Backlog, output: OutputFile, progress: Progress
) -> None:
    def record(row: Row, response: Json | None, error: Json | None) -> None:
        output.write(row, response, error)
        progress.count(response, error)

    def activity() -> str:
        backing_off = f", backing off: {sender.obstacle}" if sender.obstacle else ""
        return f"{sender.in_flight} in flight{backing_off}"

    sender = Sender(client, window, record)
    showing = asyncio.create_task(progress.show(activity))
    try:
        await sender.send_all(backlog.unanswered())
    finally:
        showing.cancel()
        await asyncio.wait([showing])
