"""How each family of models writes tool calls and reasoning. One parser reads all of them.

A format is spelled as the model writes it, with the fields that `replies/patterns.py` describes.
Its whitespace is kept when Baton writes a call, and may be anything when Baton reads one.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments between tags. A string has no quotes there."""

    before_value: str
    after_value: str
    # If lists and objects are nested elements, and not JSON: the key of a list's elements.
    item: str = ""


@dataclass(frozen=True, slots=True)
class Literals:
    """Arguments between brackets, as in JSON or Python."""

    brackets: str = "{}"
    assignment: str = ": "
    separator: str = ", "
    # Around a string in which nothing is escaped.
    raw_quote: str = ""


JSON = Literals()
PYTHON = Literals("()", "=")


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """The calls of a reply are `opener head arguments tail separator head ... tail closer`."""

    name: str
    opener: str
    head: str
    arguments: Tags | Literals = JSON
    tail: str = ""
    closer: str = ""
    separator: str = ""
    # Each call has an opener and a closer of its own.
    wraps_each: bool = False
    # The calls are in square brackets.
    listed: bool = False
    # A reply may begin with a call that has no opener.
    bare: bool = False
    # Whether the family's templates can render two calls in one message.
    parallel: bool = True
    # A marker that may follow the closer, such as a token that ends only turns with calls.
    ending: str = ""
    # How a template that renders no calls asks for this format, if it shows no example.
    instruction: str = ""


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    """A reply is `opener reasoning closer next_message answer_opener content answer_closer`."""

    name: str
    opener: str
    closer: str
    answer_opener: str = ""
    answer_closer: str = ""
    # For a reply that is a series of messages, any of which may be a thought or a call.
    next_message: str = ""
    # Markers that are no part of the content, wherever they stand.
    framing: tuple[str, ...] = ()
    # Other spellings that open a thought, where no call begins.
    other_openers: tuple[str, ...] = ()


def _json_calls(name: str, opener: str, closer: str = "", *, listed: bool = False) -> ToolFormat:
    head, separator = '{"name": "$name", "arguments": ', ", " if listed else "\n"
    return ToolFormat(name, opener, head, JSON, "}", closer, separator, listed=listed)


def _invocations(name: str, block: str, namespace: str = "", attribute: str = "") -> ToolFormat:
    tags = Tags(f'<{namespace}parameter name="$key"{attribute}>', f"</{namespace}parameter>\n")
    head, tail = f'<{namespace}invoke name="$name">\n', f"</{namespace}invoke>\n"
    return ToolFormat(name, f"<{namespace}{block}>\n", head, tags, tail, f"</{namespace}{block}>")


def _deepseek(text: str) -> str:
    """DeepSeek spells its markers with a full-width bar and a low block."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


HERMES = replace(_json_calls("hermes", "<tool_call>", "</tool_call>"), wraps_each=True)
_HERMES_LINES = replace(HERMES, opener="<tool_call>\n", closer="\n</tool_call>")
QWEN_XML = replace(
    _HERMES_LINES,
    name="qwen_xml",
    head="<function=$name>\n",
    arguments=Tags("<parameter=$key>\n", "\n</parameter>\n"),
    tail="</function>",
)
_LLAMA3 = replace(
    _json_calls("llama3", ""),
    bare=True,
    parallel=False,
    head='{"name": "$name", "parameters": ',
    ending="<|eom_id|>",
)
_LLAMA4 = replace(
    _LLAMA3,
    name="llama4",
    opener="<|python_start|><|python_end|>",
    parallel=True,
    separator="",
    ending="<|eom|>",
)
MISTRAL = _json_calls("mistral", "[TOOL_CALLS]", listed=True)
_GRANITE = replace(_json_calls("granite", "<|tool_call|>", listed=True), bare=True)
_GLM = replace(
    HERMES,
    name="glm",
    head="$name\n",
    arguments=Tags("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
    tail="",
    ending="<|observation|>",
)
_HARMONY = ToolFormat(
    "harmony",
    "",
    "<|channel|>commentary to=functions.$name$( <|constrain|>json)<|message|>",
    parallel=False,
    ending="<|call|>",
)
_DEEPSEEK = ToolFormat(
    "deepseek_v31",
    _deepseek("<|tool_calls_begin|>"),
    _deepseek("<|tool_call_begin|>$name<|tool_sep|>"),
    tail=_deepseek("<|tool_call_end|>"),
    closer=_deepseek("<|tool_calls_end|>"),
)
_DSML = (_deepseek("|DSML|"), ' string="$is_string"')
_KIMI = ToolFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
)
_MINIMAX = "]<]minimax[>["
_PYTHONIC = ToolFormat("pythonic", "", "$name", PYTHON, separator=", ", listed=True, bare=True)
_COMMAND_R = replace(
    _json_calls("command_r", "<|START_ACTION|>", "<|END_ACTION|>", listed=True),
    head='{"tool_call_id": "$id", "tool_name": "$name", "parameters": ',
)
# What a JSON schema makes any model write.
PLAIN_JSON = replace(_json_calls("json", "", listed=True), bare=True)

# Formats with one name are a family. Its models are known to write any of them, so all are read.
TOOL_FORMATS = (
    _HERMES_LINES,
    HERMES,
    QWEN_XML,
    replace(_HERMES_LINES, name="qwen_xml"),
    _LLAMA3,
    replace(_LLAMA3, opener="<|python_tag|>"),
    MISTRAL,
    ToolFormat("mistral", "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]", wraps_each=True),
    ToolFormat("mistral", "[TOOL_CALLS]", "$name[ARGS]", wraps_each=True),
    _HARMONY,
    replace(_HARMONY, head=_HARMONY.head.replace("commentary", "analysis")),
    replace(
        _HARMONY, head=" to=functions.$name$(<|channel|>commentary json)<|message|>", bare=True
    ),
    replace(
        _DEEPSEEK,
        name="deepseek_v3",
        head=_deepseek("<|tool_call_begin|>function<|tool_sep|>$name\n```json\n"),
        tail="\n```" + _DEEPSEEK.tail,
        separator="\n",
    ),
    _DEEPSEEK,
    _invocations("deepseek_v32", "function_calls", *_DSML),
    _invocations("deepseek_v4", "tool_calls", *_DSML),
    _invocations("deepseek_v41", "calls", _DSML[0] + " ", _DSML[1]),
    _GLM,
    replace(
        _GLM,
        head="$name",
        arguments=Tags("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
        separator="",
    ),
    _KIMI,
    replace(_KIMI, head=_KIMI.head.replace("functions.", "")),
    ToolFormat(
        "kimi_k3",
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>',
        Tags('<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"),
        "<|close|>call<|sep|>",
        "<|close|>tools<|sep|>",
        ending="<|close|>message<|sep|>",
    ),
    _invocations("minimax_m2", "minimax:tool_call"),
    ToolFormat(
        "minimax_m3",
        f"{_MINIMAX}<tool_call>\n",
        f'{_MINIMAX}<invoke name="$name">',
        Tags(f"{_MINIMAX}<$key>", f"{_MINIMAX}</$key>", item="item"),
        f"{_MINIMAX}</invoke>\n",
        f"{_MINIMAX}</tool_call>",
    ),
    _json_calls("minimax_m1", "<tool_calls>\n", "\n</tool_calls>"),
    ToolFormat(
        "gemma4",
        "<|tool_call>",
        "call:$name",
        Literals("{}", ":", ",", raw_quote='<|"|>'),
        closer="<tool_call|>",
        wraps_each=True,
        ending="<|tool_response>",
    ),
    _PYTHONIC,
    replace(_PYTHONIC, opener="<|python_start|>", closer="<|python_end|>"),
    # Llama 4 writes Python or JSON, and its template puts earlier calls after an empty block.
    _LLAMA4,
    replace(_LLAMA4, opener="<|python_start|>", closer="<|python_end|>"),
    replace(_PYTHONIC, name="llama4"),
    replace(_PYTHONIC, name="llama4", opener="<|python_start|>", closer="<|python_end|>"),
    replace(
        _PYTHONIC, name="lfm2", opener="<|tool_call_start|>", closer="<|tool_call_end|>", bare=False
    ),
    replace(_GRANITE, instruction="<|tool_call|> followed by a JSON list"),
    # Granite 3.1 is asked for the token, and spells this out.
    replace(_GRANITE, opener="<tool_call>", ending="</tool_call>"),
    replace(
        QWEN_XML,
        name="seed_oss",
        opener="<seed:tool_call>\n",
        arguments=Tags("<parameter=$key>", "</parameter>\n"),
        closer="\n</seed:tool_call>",
    ),
    _COMMAND_R,
    replace(
        _COMMAND_R,
        name="command_r_plus",
        opener="Action:\n```json\n",
        head='{"tool_name": "$name", "parameters": ',
        closer="\n```",
    ),
    _json_calls("apriel", "<tool_calls>", "</tool_calls>", listed=True),
    replace(
        _json_calls("apertus", "<|tools_prefix|>", "<|tools_suffix|>", listed=True),
        head='{"$name": ',
    ),
    ToolFormat("functionary", "", "<function=$name>", tail="</function>", ending="<|eom_id|>"),
)

THINK = ThoughtFormat("think", "<think>", "</think>")
# Where one is a special case of another, it comes first.
THOUGHT_FORMATS = (
    ThoughtFormat("granite", "<think>", "</think>", "<response>", "</response>"),
    THINK,
    ThoughtFormat("mistral", "[THINK]", "[/THINK]"),
    ThoughtFormat(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer_opener="<|channel|>final<|message|>",
        next_message="<|start|>assistant",
        other_openers=("<|channel|>analysis$()<|message|>",),
        framing=(
            "<|start|>assistant",
            "<|channel|>final$()<|message|>",
            "<|channel|>commentary$()<|message|>",
            *("<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
        ),
    ),
    ThoughtFormat("gemma4", "<|channel>thought", "<channel|>"),
    ThoughtFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ThoughtFormat(
        "command_r",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ThoughtFormat("minimax_m3", "<mm:think>", "</mm:think>"),
    ThoughtFormat(
        "kimi_k3",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        framing=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ThoughtFormat("apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    ThoughtFormat(
        "apriel",
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        framing=("[END FINAL RESPONSE]",),
    ),
)

TOOL_FORMAT_NAMES = tuple(dict.fromkeys(each.name for each in TOOL_FORMATS))
THOUGHT_FORMAT_NAMES = tuple(each.name for each in THOUGHT_FORMATS)


def family(name: str) -> tuple[ToolFormat, ...]:
    return tuple(each for each in TOOL_FORMATS if each.name == name)
