"""vLLM's NixlConnector, with the changes that let a request go on from another worker's tokens.

Only vLLM imports this module, in its core process and its ranks. It finds the class by its name,
and some of its checks go by that name too, so the name is the same as the original's.
"""

import copy
import os
import socket
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from worker.engines.vllm.hand_off_state import (
    GRAMMAR_BROKEN,
    PENALISED_TOKENS,
    REPLY_TOKENS,
    SIDE_CHANNEL_HOST,
)


class NixlConnector(nixl.NixlConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if role == KVConnectorRole.SCHEDULER:
            # The port is chosen here, a moment before vLLM binds it, and not minutes earlier.
            host = vllm_config.kv_transfer_config.kv_connector_extra_config[SIDE_CHANNEL_HOST]
            os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host
            os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_free_port(host))
        super().__init__(vllm_config, role, kv_cache_config)

    def get_num_new_matched_tokens(self, request: Any, local_tokens: int) -> tuple[int, bool]:
        """The scheduler calls this before a request's first step, once its grammar is compiled."""
        params = request.kv_transfer_params or {}
        if reply_tokens := params.pop(REPLY_TOKENS, 0):
            _follow_reply(request, reply_tokens)
        is_reading = params.get("do_remote_prefill")
        if is_reading and params["remote_num_tokens"] <= local_tokens:
            _forget_remote_kv(params)
        tokens, is_async = super().get_num_new_matched_tokens(request, local_tokens)
        if is_reading and tokens:
            # The prompt ends with the token that the prefill worker drew, which has no KV yet.
            tokens = min(tokens, params["remote_num_tokens"] - local_tokens)
        return tokens, is_async

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        """The scheduler calls this last, before it passes a step to the model runner."""
        for new_request in scheduler_output.scheduled_new_reqs:
            count_reply_as_output(new_request)
        return super().build_connector_meta(scheduler_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            _forget_remote_kv(params)
        holds_blocks, reply = super().request_finished_all_groups(request, block_ids)
        return holds_blocks, {GRAMMAR_BROKEN: True} if params.get(GRAMMAR_BROKEN) else reply


def count_reply_as_output(new_request: Any) -> None:
    """Presence and frequency penalties leave out the prompt, which to vLLM has the reply so far.

    The V2 model runner is given the tokens to compute apart from the prompt, so that it can resume
    a preempted request. A shorter prompt therefore changes only what counts as output.
    """
    params = new_request.sampling_params
    reply_tokens = (params.extra_args or {}).get(PENALISED_TOKENS) if params else 0
    if reply_tokens and new_request.prefill_token_ids is not None:
        new_request.prompt_token_ids = new_request.prompt_token_ids[:-reply_tokens]
        # The runner counts both limits from the prompt's end. The scheduler keeps the original.
        new_request.sampling_params = params = copy.copy(params)
        params.max_tokens += reply_tokens
        if params.min_tokens:
            params.min_tokens += reply_tokens


def _follow_reply(request: Any, reply_tokens: int) -> None:
    """To vLLM the reply so far is part of the prompt, so its grammar would start again."""
    grammar = request.structured_output_request.grammar
    if not grammar.accept_tokens(request.request_id, request.prompt_token_ids[-reply_tokens:]):
        request.kv_transfer_params[GRAMMAR_BROKEN] = True
        request.max_tokens = 1


def _forget_remote_kv(params: dict[str, Any]) -> None:
    """For a request that will read nothing. The holder frees its blocks when their lease ends.

    vLLM would send the holder a message instead, for a request that it no longer tracks.
    """
    params["do_remote_prefill"] = False


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return int(probe.getsockname()[1])
