"""Makes a process's `sim` workers say what a test has scripted. See scripted_cluster.py."""

import json

from protocol.model import load_tokenizer
from protocol.tokens import order_tokens
from worker.engines.paged.engine import PagedEngine
from worker.engines.sim.model import SimModel


def follow_script(model):
    tokenizer, script = load_tokenizer(model), json.loads((model / "script.json").read_text())
    submit = PagedEngine.submit
    # By the request's seed, which both of its workers are given: its prompt's length and its reply.
    replies = {}

    def choose_reply(engine, order):
        tokens = order_tokens(order)[: order.prompt_tokens].tolist()
        prompt = tokenizer.decode(tokens, skip_special_tokens=False)
        reply = next((reply for cue, reply in reversed(script) if cue in prompt), "No cue was met.")
        replies[order.sampling.seed] = len(tokens), tokenizer.encode(f"{reply}<|im_end|>").ids
        submit(engine, order)

    def draw(_model, chunk):
        prompt_tokens, reply = replies[chunk.sampling.seed]
        return reply[min(chunk.start + len(chunk.tokens) - prompt_tokens, len(reply) - 1)]

    PagedEngine.submit, SimModel._draw = choose_reply, draw
