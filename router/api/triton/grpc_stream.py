"""One call of ModelStreamInfer, on which a client may have many requests under way at once."""

import asyncio
from typing import cast

from starlette.types import ASGIApp

from protocol.errors import RequestError
from router.api.triton.grpc_infer import stream_error
from router.grpc.call import Call
from router.grpc.exchange import GrpcExchange

# More than a worker runs at once. Beyond it the stream is not read, which holds its client back.
MAX_OPEN_REQUESTS = 1024
_CLIENT_FAULTS = (408, 499)


class InferStream:
    def __init__(self, call: Call, endpoint: ASGIApp) -> None:
        self._call = call
        self._endpoint = endpoint
        # As in Triton, an error ends only its own request, unless the client asks otherwise.
        self._errors_end_call = call.metadata.get("triton_grpc_error", "").lower() == "true"
        self._room = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._open_requests = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def run(self) -> None:
        """Returns once the client has sent its last request, and each has been answered."""
        try:
            async with asyncio.TaskGroup() as tasks:
                draining = tasks.create_task(self._end_when_drained())
                while await self._room.acquire() and (data := await self._call.read()) is not None:
                    self._open_requests += 1
                    self._idle.clear()
                    tasks.create_task(self._answer(data))
                    del data
                draining.cancel()
        except* RequestError as errors:
            self._call.fail(cast(RequestError, errors.exceptions[0]))

    async def _answer(self, request: bytes) -> None:
        """Raises RequestError to end the whole call."""

        async def read_request() -> bytes:
            return request

        error: RequestError | None = _going_away()
        if not self._call.draining.is_set():
            error = await GrpcExchange(self._call, read_request).run(self._endpoint)
        if error is not None:
            if self._errors_end_call or error.status in _CLIENT_FAULTS:
                raise error
            # A refused request is in no budget, so it is dropped before the client is waited for.
            response, request = stream_error(request, error), b""
            await self._call.write(response)
        self._room.release()
        self._open_requests -= 1
        if not self._open_requests:
            self._idle.set()

    async def _end_when_drained(self) -> None:
        """A client may keep its stream open for ever, and the router could then never stop."""
        await self._call.draining.wait()
        await self._idle.wait()
        raise _going_away()


def _going_away() -> RequestError:
    message = (
        "the router of this stream is being removed; open a new stream, and send again each "
        "request that has had no reply"
    )
    return RequestError(message, status=503, code="shutting_down", retry_after_s=0)
