"""As little of vLLM as the adapter's own logic needs. The real library is tested on a GPU."""

import asyncio
import itertools
import zlib
from types import SimpleNamespace as Fields

import msgspec

from worker.engines.vllm.library import VllmLibrary


class EngineGenerateError(Exception):
    pass


class Arguments(Fields):
    def create_model_config(self):
        return Fields(runner_type="generate", is_hybrid=False, is_attention_free=False)


def output(token_ids, finish_reason=None, logprobs=None, **fields):
    defaults = {"kv_transfer_params": None, "prompt_logprobs": None, "metrics": None}
    completion = Fields(token_ids=token_ids, finish_reason=finish_reason, logprobs=logprobs)
    return Fields(outputs=[completion], **{"num_cached_tokens": 0} | defaults | fields)


class FakeLlm:
    """Each token is a checksum of those before it."""

    def __init__(self, args, stats, engines):
        self.args, self.errored, self.is_shut_down = args, False, False
        cache = Fields(num_gpu_blocks=513, block_size=args.block_size, kv_cache_size_tokens=None)
        self.vllm_config = Fields(cache_config=cache)
        self.events = asyncio.Queue()
        self.requests, self.held, self.running = [], set(), set()
        self.adapters = {}
        # A test clears this to keep reads of KV from finishing.
        self.may_read = asyncio.Event()
        self.may_read.set()
        self.stats, self._engines = stats, engines
        self._numbers, self._cached = itertools.count(), set()

    async def generate(self, prompt, params, request_id, **options):
        self.requests.append(Fields(id=request_id, params=params, **prompt, **options))
        tokens = list(prompt["tokens"])
        transfer = getattr(params, "extra_args", {}).get("kv_transfer_params", {})
        self.running.add(request_id)
        try:
            if transfer.get("do_remote_prefill"):
                await self.may_read.wait()
                holder = self._engines[transfer["remote_engine_id"]]
                if transfer["remote_request_id"] not in holder.held:
                    yield output([], "error")
                    return
            cached = self._cache(tokens, prompt["cache_salt"])
            for drawn in range(1, params.max_tokens + 1):
                await asyncio.sleep(0)
                if self.errored:
                    raise RuntimeError("the core is dead")
                tokens.append(self._draw(tokens, params, drawn))
                is_last = drawn == params.max_tokens or tokens[-1] in params.stop_token_ids
                state = self._hold(request_id, tokens) if transfer.get("do_remote_decode") else None
                yield output(tokens[-1:], num_cached_tokens=cached, kv_transfer_params=state)
                if is_last:
                    return
        finally:
            self.running.discard(request_id)

    async def collective_rpc(self, _method, args):
        self.held -= set(args[0])
        return [[]]

    async def add_lora(self, adapter):
        """vLLM reads the files only for a new number, and keeps them even if they do not fit."""
        is_new = adapter.number not in self.adapters
        self.adapters.setdefault(adapter.number, adapter.name)
        if is_new and adapter.name.startswith("misshapen"):
            raise RuntimeError("bad shape")
        return True

    async def remove_lora(self, number):
        return self.adapters.pop(number, None) is not None

    async def reset_prefix_cache(self, reset_running_requests):
        self._cached.clear()
        self._publish({"type": "AllBlocksCleared"})
        return True

    def shutdown(self):
        self.is_shut_down = True

    def _draw(self, tokens, params, drawn):
        banned = params.stop_token_ids if drawn <= getattr(params, "min_tokens", 0) else ()
        token = zlib.crc32(repr((tokens, getattr(params, "seed", None))).encode()) % 500
        return next(each for each in itertools.count(token) if each not in banned)

    def _hold(self, request_id, tokens):
        self.held.add(request_id)
        return {
            "do_remote_prefill": True,
            "remote_block_ids": [[1]],
            "remote_engine_id": self.args.kv_events_config.endpoint,
            "remote_request_id": request_id,
            "remote_host": "127.0.0.1",
            "remote_port": 1,
            "remote_num_tokens": len(tokens) - 1,
        }

    def _cache(self, tokens, salt):
        size, cached_tokens, parent = self.args.block_size, 0, None
        for end in range(size, len(tokens), size):
            block_hash = hash((salt, *tokens[:end]))
            if block_hash in self._cached:
                cached_tokens = end
            else:
                self._cached.add(block_hash)
                self._publish(
                    {
                        "type": "BlockStored",
                        "block_hashes": [block_hash],
                        "parent_block_hash": parent,
                        "token_ids": tokens[end - size : end],
                        "block_size": size,
                        "extra_keys": [None if parent else [salt]],
                    }
                )
            parent = block_hash
        return cached_tokens

    def _publish(self, event):
        self.events.put_nowait((next(self._numbers), msgspec.msgpack.encode([0.0, [event]])))


def fake_library(llm_class=FakeLlm):
    engines = {}

    def from_engine_args(args, stat_loggers):
        llm = llm_class(args, stat_loggers[0](None, 0), engines)
        engines[args.kv_events_config.endpoint] = llm
        return llm

    async def subscribe(address):
        while True:
            yield await engines[address].events.get()

    return VllmLibrary(
        version="0.26.0",
        fails_hybrid_reads=False,
        request_errors=(ValueError,),
        AsyncLLM=Fields(from_engine_args=from_engine_args),
        AsyncEngineArgs=Arguments,
        EngineGenerateError=EngineGenerateError,
        KVEventsConfig=Fields,
        KVTransferConfig=Fields,
        LoRARequest=lambda name, number, path: Fields(name=name, number=number, path=path),
        RequestOutputKind=Fields(DELTA="delta"),
        SamplingParams=lambda **values: Fields(**{"stop_token_ids": []} | values),
        StructuredOutputsConfig=Fields,
        StructuredOutputsParams=Fields,
        enable_envs_cache=lambda: None,
        tokens_input=lambda tokens, cache_salt: {"tokens": tokens, "cache_salt": cache_salt},
        subscribe=subscribe,
    )


def llm_of(worker):
    return worker.server.engine._runtime._llm
