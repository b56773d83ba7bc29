"""Checks on a folder of chat templates that no text of a conversation is lost.

    python -m benchmarks.template_messages FOLDER

Every `.jinja` file under the folder is given the same seeded conversations, as they were sent and
as the router adapts them. It exits with 1 if an adapted conversation is refused or loses a text,
or if the prompt changes for a conversation that the template had already rendered in full.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from protocol.errors import RequestError, SetupError
from router.text.chat_template import ChatTemplate, Conversation
from router.text.message_fields import MessageFields
from router.text.message_fitter import MessageFitter
from router.text.tool_prompt import with_tools_as_text
from tests.support.conversations import random_conversation

_FAULTS = ("refused", "lost text", "changed needlessly")


def load_template(file: Path) -> ChatTemplate:
    with tempfile.TemporaryDirectory() as name:
        config = {"bos_token": "<s>", "eos_token": "</s>"}
        config["chat_template"] = file.read_text(encoding="utf-8-sig")
        (Path(name) / "tokenizer_config.json").write_text(json.dumps(config))
        return ChatTemplate(Path(name))


def check(template: ChatTemplate, conversations: list[tuple[Conversation, list[str]]]) -> Counter:
    def as_sent(conversation: Conversation) -> Conversation:
        if not template.takes_tools:
            return with_tools_as_text(conversation)
        is_mistral = "[TOOL_CALLS]" in template.source
        return MessageFields(call_ids="nine_characters" if is_mistral else "as_sent").write(
            conversation
        )

    def render(adapt: Callable[[Conversation], Conversation], given: Conversation) -> str | None:
        try:
            return template.render(adapt(given))
        except RequestError:
            return None

    fitter, outcomes = MessageFitter(template), Counter[str]()
    for conversation, texts in conversations:
        plain, fitted = render(as_sent, conversation), render(fitter.fit, conversation)
        if fitted is None:
            outcomes["refused"] += 1
        elif not all(text in fitted for text in texts):
            outcomes["lost text"] += 1
        elif plain == fitted:
            outcomes["unchanged"] += 1
        elif plain is None or not all(text in plain for text in texts):
            outcomes["repaired"] += 1
        elif any(fitted.count(word) > plain.count(word) for word in ("thought", "tide")):
            outcomes["regained reasoning or a function's name"] += 1
        else:
            outcomes["changed needlessly"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversations", type=int, default=60, help="for each template")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    conversations = [
        random_conversation(rng, oddness=(0, 0.1, 0.3)[at % 3])
        for at in range(arguments.conversations)
    ]
    total = Counter[str]()
    files = sorted(arguments.folder.rglob("*.jinja"))
    for file in files:
        try:
            outcomes = check(load_template(file), conversations)
        except SetupError as error:
            print(f"{file.name}: {error}")
            outcomes = Counter(refused=len(conversations))
        total += outcomes
        print(f"{file.name}: {dict(outcomes)}", flush=True)
    print(f"{len(files)} templates: {dict(total)}")
    sys.exit(not files or any(total[fault] for fault in _FAULTS))


if __name__ == "__main__":
    main()
