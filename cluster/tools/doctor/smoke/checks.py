"""The checks of a smoke test, made through the API of a running cluster.

Each request is first served by a decode worker alone. The router is then made to split every
request, and the replies are compared.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from cluster.config.schema import Config
from cluster.tools.doctor.smoke.client import CheckFailed, Client, Reply, Unsupported
from cluster.tools.doctor.smoke.comparison import compare
from cluster.tools.doctor.smoke.prompts import recall_prompts
from router.generation.options import Json
from worker.engines.finding import Finding

# Well within a lease, so that KV which is only freed by its expiry counts as leaked.
SETTLE_S = 20.0
_POLL_S = 0.1
_PROMPTS = 4
_PROMPT_TOKENS = 256
_REPLY_TOKENS = 16
_GUIDED_TOKENS = 96
# So many that a reply which was not cancelled is still running after SETTLE_S.
_ABANDONED_TOKENS = 16_384
_TOP_LOGPROBS = 5
_CANCELLATIONS = 8
_PORTS = ["Cork", "Lima", "Oslo"]
_SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": _PORTS}},
    "required": ["port"],
    "additionalProperties": False,
}
_HELD = ("active_requests", "leases", "used_blocks")

# Returns what it saw, or raises CheckFailed.
_Check = Callable[[], Awaitable[str]]


@dataclass(frozen=True)
class _Case:
    """Some requests, and the replies that a decode worker gave by itself."""

    requests: Sequence[Json]
    local: Sequence[Reply]


class Checks:
    def __init__(
        self, client: Client, config: Config, split_always: Callable[[], Awaitable[None]]
    ) -> None:
        """`config` is that of the cluster, which has one model and does not split requests yet."""
        self._client = client
        self._model = config.main_name
        self._config = config
        self._split_always = split_always
        self._can_split = len({pool.role for pool in config.pools.values()}) > 1
        self._has_logprobs = True

    async def run(self) -> AsyncIterator[Finding]:
        try:
            requests = await self._plain_requests()
            self._plain = await self._local(requests)
            workers = await self._workers()
        except CheckFailed as error:
            yield Finding("fail", "local reply", str(error), error.remedy)
            return
        sizes = f"{len(requests)} prompts of {len(requests[0]['prompt'])} tokens"
        yield Finding("pass", "local reply", f"{sizes} were answered without a hand-off")
        self._worker_ids = {each["id"] for each in workers}

        checks: dict[str, _Check] = {
            "hand-off": self._check_hand_off,
            "cancellation": self._check_cancellation,
            "cache hit": self._check_cache_hit,
        }
        guided = {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False}
        guided["max_tokens"] = min(_GUIDED_TOKENS, self._room_tokens)
        checks["guided output"] = await self._prepare(self._check_guided, requests, guided)
        pools = self._config.pools.values()
        for name in dict.fromkeys(name for pool in pools for name in pool.adapters):
            check = await self._prepare(self._check_adapter, requests, {"model": name})
            checks[f"adapter {name}"] = check
        try:
            await self._start_splitting()
        except CheckFailed as error:
            yield Finding("fail", "hand-off", str(error), error.remedy)
            return
        for topic, check in checks.items():
            yield await _finding(topic, check)
        used = {each["pool"] for each in workers if each["id"] in self._client.worker_ids}
        for pool in sorted(self._config.pools.keys() - used):
            remedy = "to try it, run again with the other pools of its role left out"
            yield Finding("warn", f"pools.{pool}", "it started, but served no reply", remedy)

    # ---- Before requests are split ----

    async def _plain_requests(self) -> list[Json]:
        config = self._config
        answer = await self._client.ask("/v1/models")
        limits = [each["max_model_len"] for each in answer["data"] if each["id"] == self._model]
        for pool in config.pools.values():
            limits += filter(None, (pool.max_context_tokens, pool.kv_cache_tokens))
        tokens = min(max(_PROMPT_TOKENS, 3 * config.block_tokens), min(limits) // 2)
        self._room_tokens = min(limits) - tokens
        prompts = await recall_prompts(self._client, self._model, _PROMPTS, tokens)
        options = {"max_tokens": min(_REPLY_TOKENS, self._room_tokens), "ignore_eos": True}
        return [{"model": self._model, "prompt": prompt} | options for prompt in prompts]

    async def _local(self, requests: Sequence[Json]) -> _Case:
        """Only these ask for logprobs, with which some engines would not transfer the KV."""
        if self._has_logprobs:
            scored = [each | {"logprobs": _TOP_LOGPROBS} for each in requests]
            with suppress(Unsupported):
                return _Case(requests, await self._complete(scored))
        replies = await self._complete(requests)
        self._has_logprobs = False
        return _Case(requests, replies)

    async def _prepare(
        self, check: Callable[[_Case], Awaitable[str]], requests: Sequence[Json], options: Json
    ) -> _Check:
        """Gets a check's local replies. If that fails, the check fails when its turn comes."""
        try:
            return partial(check, await self._local([each | options for each in requests]))
        except CheckFailed as error:
            return partial(_raise, error)

    async def _start_splitting(self) -> None:
        if not self._can_split:
            return
        old_routers = await self._router_ids()
        await self._split_always()
        # The old router takes requests for a moment more, and the new one has to find the workers.
        # If a worker is gone, the checks will say so.
        deadline_s = time.monotonic() + SETTLE_S
        while time.monotonic() < deadline_s:
            with suppress(CheckFailed):
                is_new = old_routers.isdisjoint(await self._router_ids())
                if is_new and self._worker_ids <= {each["id"] for each in await self._workers()}:
                    return
            await asyncio.sleep(_POLL_S)

    # ---- The checks ----

    async def _check_hand_off(self) -> str:
        self._require_both_roles()
        replies = await self._complete(self._plain.requests)
        _require_hand_offs(replies)
        agreement = await self._compare(self._plain, replies)
        trace = replies[-1].trace
        return (
            f"{agreement}; the last transfer took {trace['transfer_ms']:.1f} ms "
            f"for {trace['transferred_tokens']} tokens over {trace['transport']}"
        )

    async def _check_cancellation(self) -> str:
        """The first token comes from the prefill worker, so its KV has yet to be transferred."""
        self._require_both_roles()
        request = self._plain.requests[0]
        transfer_s = (await self._client.complete(request)).trace["transfer_ms"] / 1e3
        endless = request | {"max_tokens": min(_ABANDONED_TOKENS, self._room_tokens)}
        for number in range(_CANCELLATIONS):
            await self._client.abandon(endless, after_s=transfer_s * number / _CANCELLATIONS)
        await self._wait_until_idle()
        replies = await self._complete(self._plain.requests)
        _require_hand_offs(replies)
        agreement = await self._compare(self._plain, replies)
        return (
            f"{_CANCELLATIONS} clients left within {transfer_s * 1e3:.1f} ms of the first token, "
            f"which is what a transfer takes. Nothing stayed held, and then {agreement}"
        )

    async def _check_cache_hit(self) -> str:
        salt = {"cache_salt": secrets.token_hex(8)}
        requests = [each | salt for each in self._plain.requests]
        prompt_tokens, block_tokens = len(requests[0]["prompt"]), self._config.block_tokens
        if prompt_tokens <= block_tokens:
            raise Unsupported("half of the context is no longer than one block")
        replies = []
        for request in requests:
            await self._client.complete(request)
            # Routers hear of new blocks a little after the reply's end.
            await asyncio.sleep(2 * _POLL_S)
            replies.append(await self._client.complete(request))
        if not (cached_tokens := min(each.cached_tokens for each in replies)):
            raise CheckFailed(
                "a prompt that was sent twice was computed twice",
                "this is expected only if the model or engine_args turn the prefix cache off",
            )
        if not any(each["cached_blocks"] for each in await self._workers()):
            raise CheckFailed("the engine reuses its KV, but reports no blocks to the router")
        agreement = await self._compare(self._plain, replies)
        return f"{cached_tokens} of {prompt_tokens} prompt tokens were cached, and {agreement}"

    async def _check_guided(self, case: _Case) -> str:
        replies = await self._complete(case.requests)
        for reply in (*case.local, *replies):
            if not _fits_schema(reply.text):
                raise CheckFailed(f"the reply {reply.text!r} does not fit its JSON schema")
        agreement = await self._compare(case, replies)
        return f"every reply fits its JSON schema; {_count_hand_offs(replies)}, and {agreement}"

    async def _check_adapter(self, case: _Case) -> str:
        replies = await self._complete(case.requests)
        agreement = await self._compare(case, replies)
        seen = f"{_count_hand_offs(replies)}, and {agreement}"
        pairs = zip(case.local, self._plain.local, strict=True)
        if any((a.tokens, a.logprobs) != (b.tokens, b.logprobs) for a, b in pairs):
            return f"it changes the model's output; {seen}"
        if case.local[0].logprobs is None:
            return f"with no logprobs, it is not known whether it changes the output; {seen}"
        raise CheckFailed("its tokens and logprobs are those of the model without it")

    # ---- What they share ----

    def _require_both_roles(self) -> None:
        if not self._can_split:
            raise Unsupported("the configuration does not have both a prefill and a decode pool")

    async def _complete(self, requests: Sequence[Json]) -> list[Reply]:
        """One at a time, since the rest of a batch changes the rounding."""
        replies = [await self._client.complete(each) for each in requests]
        if any(each.trace["migrations"] for each in replies):
            raise CheckFailed("a worker failed a request, which another then had to finish")
        return replies

    async def _compare(self, case: _Case, replies: Sequence[Reply]) -> str:
        pairs = list(zip(case.local, replies, strict=True))
        return await compare(self._client, self._model, pairs)

    async def _workers(self) -> list[Json]:
        workers: list[Json] = (await self._client.ask("/v1/cluster"))["workers"]
        return workers

    async def _router_ids(self) -> set[str]:
        return {each["id"] for each in (await self._client.ask("/v1/cluster"))["routers"]}

    async def _wait_until_idle(self) -> None:
        deadline_s = time.monotonic() + SETTLE_S
        while True:
            await asyncio.sleep(_POLL_S)
            workers = await self._workers()
            ready = {each["id"] for each in workers if each["state"] == "ready"}
            faults = [f"{each} is gone or not ready" for each in sorted(self._worker_ids - ready)]
            faults += [f"{w['id']} has {key} {w[key]}" for w in workers for key in _HELD if w[key]]
            if not faults:
                return
            if time.monotonic() > deadline_s:
                raise CheckFailed(f"{SETTLE_S:g} s after the clients left, {', '.join(faults)}")


async def _finding(topic: str, check: _Check) -> Finding:
    try:
        return Finding("pass", topic, await check())
    except Unsupported as error:
        return Finding("skip", topic, str(error))
    except CheckFailed as error:
        return Finding("fail", topic, str(error), error.remedy)


async def _raise(error: CheckFailed) -> str:
    raise error


def _is_handed_off(reply: Reply) -> bool:
    return bool(reply.trace["prefill_worker"] and reply.trace["transferred_tokens"])


def _count_hand_offs(replies: Sequence[Reply]) -> str:
    return f"{sum(map(_is_handed_off, replies))} of {len(replies)} were handed off"


def _require_hand_offs(replies: Sequence[Reply]) -> None:
    """A failed transfer is only a cache miss, so the reply itself would not show it."""
    if not all(each.trace["prefill_worker"] for each in replies):
        raise CheckFailed(
            f"only {_count_hand_offs(replies)}, as the router had no pair of workers for the rest",
            "look for a failed transfer, a silent worker or unlike pools in the report's log",
        )
    if not all(map(_is_handed_off, replies)):
        raise CheckFailed(
            f"only {_count_hand_offs(replies)}, and the decode worker computed the other prompts",
            "look for the failed transfer in the report's log",
        )


def _fits_schema(text: str) -> bool:
    try:
        return json.loads(text) in [{"port": each} for each in _PORTS]
    except ValueError:
        return False
