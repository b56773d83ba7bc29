"""What one loaded `LLM` really does. The library accepts many options that it then ignores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from protocol import worker_pb2 as pb
from worker.engines.external.sampling import is_greedy
from worker.engines.trtllm.library import Library
from worker.engines.trtllm.releases import uses_cpp_transceiver
from worker.settings import PoolSettings


@dataclass(frozen=True)
class Abilities:
    features: frozenset[pb.Feature]
    # False where speculation makes every request greedy.
    samples: bool
    # False where speculation draws inside the model, where nothing can hold a stop token back.
    takes_min_tokens: bool
    # Whether log probabilities include a drawn token that is not among the likeliest.
    scores_drawn_token: bool
    transfers_kv: bool
    # 1.2 shuts down if it gets a context-only request while its overlap scheduler is on.
    sends_kv: bool
    # Without the first token's log probabilities, a generation-only request fails an assertion.
    transfers_logprobs: bool
    # What the C++ transceiver's buffer holds. A longer transfer can wedge both workers.
    max_transfer_tokens: int | None

    @classmethod
    def of(
        cls, pool: PoolSettings, args: Mapping[str, Any], library: Library, *, has_lark: bool
    ) -> Self:
        # These methods draw inside the model, past the sampler and its options.
        own_sampler = pool.speculation is not None and pool.speculation.method != "ngram"
        cpp_sampler = bool(pool.engine_dir) or args.get("sampler_type") == "TRTLLMSampler"
        # Without this field, presence and frequency penalties would count the prompt.
        skips_prompt = "prompt_ignore_length" in library.sampling_fields
        penalises = skips_prompt and (cpp_sampler or library.applies_penalties)
        speculation = args.get("speculative_config")
        if own_sampler:
            is_tree = getattr(speculation, "use_dynamic_tree", False)
            penalises = getattr(speculation, "enable_penalty", False) and not is_tree
        transceiver = args.get("cache_transceiver_config")
        supported = {
            pb.FEATURE_GRAMMAR: args["guided_decoding_backend"] is not None,
            pb.FEATURE_LARK: has_lark,
            pb.FEATURE_LOCAL_ADAPTERS: bool(pool.adapters),
            pb.FEATURE_LOGIT_BIAS: not own_sampler,
            pb.FEATURE_LOGPROBS: not own_sampler and not cpp_sampler,
            pb.FEATURE_MIN_P: not own_sampler and (cpp_sampler or library.applies_min_p),
            pb.FEATURE_PENALTIES: penalises,
            pb.FEATURE_SEED: not own_sampler and (cpp_sampler or library.applies_seeds),
        }
        return cls(
            features=frozenset(feature for feature, has in supported.items() if has),
            samples=not own_sampler or _speculation_samples(pool, speculation),
            takes_min_tokens=not own_sampler,
            scores_drawn_token="logprobs_mode" in library.sampling_fields,
            transfers_kv=transceiver is not None,
            sends_kv=args.get("disable_overlap_scheduler", True),
            transfers_logprobs="first_gen_log_probs" in library.hand_off_fields,
            max_transfer_tokens=transceiver["max_tokens_in_buffer"]
            if transceiver and uses_cpp_transceiver(pool)
            else None,
        )

    def refusal(self, order: pb.WorkOrder) -> str | None:
        """Why the order cannot be honoured, where a feature flag is too coarse to say it."""
        if (
            order.sampling.min_tokens
            and order.sampling.stop_token_ids
            and not self.takes_min_tokens
        ):
            return "this worker's speculative decoding does not support min_tokens"
        if is_greedy(order.sampling):
            return None
        if not self.samples:
            return "this worker's speculative decoding supports only temperature 0"
        if order.sampling.HasField("top_logprobs") and not self.scores_drawn_token:
            return "this release of TensorRT-LLM supports logprobs only at temperature 0"
        return None

    def can_transfer(self, order: pb.WorkOrder, tokens: int) -> bool:
        # The library loads an adapter only for a request whose prompt it computes. A step of any
        # other request throws if the adapter is not in its cache, and that ends the worker.
        if order.adapter or not self.transfers_kv:
            return False
        if order.sampling.HasField("top_logprobs") and not self.transfers_logprobs:
            return False
        return tokens <= (self.max_transfer_tokens or tokens)


def _speculation_samples(pool: PoolSettings, config: Any) -> bool:
    if hasattr(config, "advanced_sampling_mode"):
        return True
    # Releases with neither field run a draft model apart, and sample as usual.
    drafts_apart = pool.speculation is not None and pool.speculation.method == "draft"
    return bool(getattr(config, "allow_advanced_sampling", drafts_apart))
