"""The steps that speculation saves SmolLM2 on the CPU, in float32, when it repeats or edits."""

import asyncio

from benchmarks.figures import argument_parser, save
from benchmarks.local_engine import Run, local_engine
from cluster.config.model_files import resolve_model
from protocol.model import ModelLimits, load_tokenizer
from tests.support.smollm import SMOLLM
from tests.support.workers import worker_spec
from worker.settings import Batching, SpeculationSettings

TEXT = (
    "The ferry leaves the north pier at seven, crosses the bay in forty minutes, and waits at the "
    "island until the mail has been unloaded. In winter it runs twice a day, and in summer every "
    "hour. Bicycles travel free, but cars must be booked a week ahead. If the wind is too strong, "
    "a red flag is raised at the harbour office and no boat sails until it is lowered."
)
REQUESTS = {
    "repeat": f"Repeat this text exactly.\n\n{TEXT}",
    "edit": f"Correct the spelling in this text.\n\n{TEXT.replace('minutes', 'minuts')}",
}
CASES = {
    "135M, ngram": (SMOLLM, SpeculationSettings("ngram", 4)),
    "360M, drafted by the 135M": (
        SMOLLM.replace("135M", "360M"),
        SpeculationSettings("draft", 4, SMOLLM),
    ),
}


async def replies(model: str, speculation: SpeculationSettings | None) -> dict[str, Run]:
    folder = resolve_model(model, None).folder(weights=True)
    tokenizer, stops = load_tokenizer(folder), ModelLimits.read(folder).eos_token_ids
    pool = {"speculation": speculation}
    spec = worker_spec(folder, "decode", "builtin", pool=pool, batching=Batching(512, 64))
    runs = {}
    async with local_engine(spec.engine) as local:
        for name, request in REQUESTS.items():
            text = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"
            prompt = tokenizer.encode(text).ids
            runs[name] = await local.run([prompt], max_tokens=100, stop_token_ids=stops)
            print(model, name, repr(tokenizer.decode(runs[name].tokens)))
    return runs


def main() -> None:
    output = argument_parser("speculation", __doc__).parse_args().output
    figures = {}
    for case, (model, speculation) in CASES.items():
        plain, drafted = (asyncio.run(replies(model, each)) for each in (None, speculation))
        for name in REQUESTS:
            figures[f"{case}: {name}"] = {
                "same_tokens": drafted[name].tokens == plain[name].tokens,
                "plain_steps": len(plain[name].steps),
                "steps": len(drafted[name].steps),
                "speed_up": round(drafted[name].tokens_per_s() / plain[name].tokens_per_s(), 2),
            }
    save(figures, output)


if __name__ == "__main__":
    main()
