"""Small tokenisers and templates that frame turns, tools and reasoning as three families do.

They keep what matters of the real ones: which markers are special tokens, how spaces are encoded,
and what the template demands of a message.
"""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.word_model import VOCAB_SIZE, save_weightless_model

_WORDS = "about air book city day earth food good hand idea land man name open river sun"

_HERMES = """\
{% if tools %}<|im_start|>system
Call these inside <tool_call></tool_call> tags:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>
{%- else %}
{% if m.reasoning_content is defined %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content.split('</think>')[-1] }}{% endif %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thought %}<think>
{% endif %}{% endif %}"""

_LLAMA3 = """\
{{ bos_token }}{% if tools is not none %}<|start_header_id|>system<|end_header_id|>
{{ tools | tojson(indent=4) }}<|eot_id|>{% endif %}
{% for m in messages %}
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>
{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set call = m.tool_calls[0].function %}
{{ {'name': call.name, 'parameters': call.arguments} | tojson }}
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>
{% endif %}"""

_MISTRAL = """\
{% macro checked(id) %}
{% if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}{{ id }}
{%- endmacro %}
{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages %}
{% if m.tool_calls is defined %}[TOOL_CALLS]
{%- for call in m.tool_calls %} {{ call.function | tojson }} {{ checked(call.id) }}{% endfor %}</s>
{%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }} {{ checked(m.tool_call_id) }}
{%- elif m.role == 'assistant' %} {{ m.content }}</s>
{%- else %}[INST] {{ m.content }}[/INST]{% endif %}
{% endfor %}"""

# The template, the special tokens (unknown, first, last, others), and other added tokens.
_FAMILIES = {
    "hermes": (
        _HERMES,
        "<|endoftext|> <|im_start|> <|im_end|>",
        "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
    ),
    "llama3": (
        _LLAMA3,
        "<|end_of_text|> <|begin_of_text|> <|eot_id|> <|start_header_id|> <|end_header_id|> "
        "<|python_tag|>",
        "",
    ),
    "mistral": (
        _MISTRAL,
        "<unk> <s> </s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] "
        "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]",
        "",
    ),
}
DIALECTS = tuple(_FAMILIES)


@pytest.fixture(scope="session")
def dialect_models(tmp_path_factory):
    return {each: save_dialect_model(tmp_path_factory.mktemp(each), each) for each in DIALECTS}


def save_dialect_model(folder, dialect):
    """Without weights. Mistral's tokeniser is SentencePiece-style, and the others byte-level."""
    save_weightless_model(folder)
    template, special, added = _FAMILIES[dialect]
    special = special.split()
    tokenizer = _sentencepiece(special) if dialect == "mistral" else _byte_level(special)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added.split()])
    if dialect != "hermes":
        first = special[1]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{first} $A", special_tokens=[(first, 1)]
        )
    assert tokenizer.get_vocab_size() < VOCAB_SIZE, "some ids are to have no token"
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": template,
        "bos_token": special[1],
        "eos_token": special[2],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _bpe(alphabet, space, **options):
    merges = dict.fromkeys(
        (space + word[:at], word[at]) for word in _WORDS.split() for at in range(len(word))
    )
    pieces = [*alphabet, *map("".join, merges)]
    return Tokenizer(models.BPE({p: at for at, p in enumerate(pieces)}, list(merges), **options))


def _byte_level(special):
    tokenizer = _bpe([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(special):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é", *map(chr, range(33, 127))]
    tokenizer = _bpe([*special, *pieces], "▁", byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer
