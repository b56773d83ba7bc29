import json

import pytest
from transformers import AutoTokenizer

from protocol.errors import RequestError, SetupError
from router.text.codec import Codec
from tests.support.smollm import smollm_folder
from tests.support.word_model import save_weightless_model

HELLO = [{"role": "user", "content": "<é>"}]


async def test_a_conversation_gets_the_ids_that_transformers_gives_it():
    codec = Codec(smollm_folder())
    messages = [
        *HELLO,
        {"role": "assistant", "content": "Hi 😀"},
        {"role": "user", "content": "x " * 2000},
    ]
    expected = AutoTokenizer.from_pretrained(smollm_folder()).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )
    text = codec.chat_template.render(messages)
    assert await codec.encode(text, add_special_tokens=False) == expected["input_ids"]


def with_template(folder, template):
    save_weightless_model(folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<s>"}}))
    return Codec(folder)


def test_a_template_has_what_transformers_gives_it(tmp_path):
    template = (
        "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}"
    )
    codec = with_template(tmp_path, template)
    assert codec.chat_template.render(HELLO) == '"<é>"<s>'
    assert codec.eos_token_ids == (2, 1)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("", "no chat template"),
    ],
)
def test_what_a_template_refuses_is_the_requests_fault(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause):
        with_template(tmp_path, template).chat_template.render(HELLO)


def test_a_broken_template_is_the_operators_to_mend(tmp_path):
    with pytest.raises(SetupError, match="line 2"):
        with_template(tmp_path, "fine\n{% if %}")
