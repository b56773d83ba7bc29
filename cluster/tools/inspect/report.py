"""Gathers what `baton inspect` shows, and writes it for a terminal."""

import asyncio
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from cluster.config.blueprint import served_context_tokens
from cluster.config.file import read_text
from cluster.config.model_files import resolve_configured_model
from cluster.config.schema import Config
from cluster.config.template_file import read_chat_template
from cluster.tools.inspect.offline_router import OfflineRouter
from protocol.errors import RequestError, SetupError
from protocol.model import ModelLimits
from router.api.openai.bodies import ChatBody
from router.generation.messages import Message
from router.generation.options import Json
from router.settings import RouterSpec
from router.text.bounded_json import MAX_BODY_BYTES, JsonGauge, parse_body
from worker.engines.definition import EngineDefinition
from worker.engines.registry import all_engines

# A model's files and a saved reply are other people's text, and must not drive the terminal.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Inspection:
    # For each engine, True or the reason why it cannot run the model.
    engines: dict[str, bool | str]
    tool_format: str | None
    reasoning_format: str | None
    prompt: str | None
    message: Json | None


def inspect_model(config: Config, request_file: Path | None, reply_file: Path | None) -> Inspection:
    """Raises SetupError, which for a request that the API would refuse has the API's message."""
    request = read_text(request_file, MAX_BODY_BYTES, "a request") if request_file else None
    reply = read_text(reply_file, MAX_BODY_BYTES, "a reply") if reply_file else None
    spec = _router_spec(config)
    router = OfflineRouter(spec)
    prompt = message = None
    if request is not None or reply is not None:
        try:
            prompt, message = asyncio.run(router.answer(_body(request), reply or ""))
        except RequestError as error:
            raise SetupError(str(error)) from None
    return Inspection(
        {engine.name: _verdict(engine, spec.model.folder()) for engine in all_engines()},
        router.chat_prompts.tool_format_name,
        router.chat_prompts.reasoning_format_name,
        prompt,
        None if reply is None else message,
    )


def describe(inspection: Inspection) -> str:
    lines = ["Engines:"]
    for name, verdict in inspection.engines.items():
        lines.append(f"  {name}: {'yes' if verdict is True else f'no ({verdict})'}")
    lines += [
        f"Tool-call format: {inspection.tool_format or 'none, so tool_choice: auto is refused'}",
        f"Reasoning format: {inspection.reasoning_format or 'none'}",
    ]
    if inspection.prompt is not None:
        lines += ["", "Prompt:", inspection.prompt]
    if inspection.message is not None:
        lines += ["", "Message:", json.dumps(inspection.message, indent=2, ensure_ascii=False)]
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], "\n".join(lines))


def _router_spec(config: Config) -> RouterSpec:
    model = resolve_configured_model(config)
    limits = ModelLimits.read(model.folder())
    has_limit = config.max_context_tokens or limits.max_context_tokens
    return RouterSpec(
        model,
        config.served_name or config.model,
        served_context_tokens(config, limits) if has_limit else sys.maxsize,
        config.block_tokens,
        config.router,
        api=config.api,
        chat_template=read_chat_template(config.chat_template),
    )


def _verdict(engine: EngineDefinition, folder: Path) -> bool | str:
    try:
        engine.check_model(folder)
        engine.check_installed()
    except SetupError as error:
        return str(error)
    return True


def _body(request: str | None) -> ChatBody:
    if request is None:
        return ChatBody(messages=[Message("user", "Hello")])
    JsonGauge().feed(data := request.encode())
    return parse_body(data, ChatBody)
