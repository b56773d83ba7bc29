"""Choosing formats, from made-up templates that write as the families' own do."""

import pytest

from router.settings import ApiSettings
from router.text.chat_template import ChatTemplate
from router.text.dialects import family
from router.text.replies.proof import choose_formats
from router.text.replies.response_template import ResponseTemplate
from router.text.replies.writing import write_calls
from router.text.reply_parser import ReplyShape
from tests.support.replies import TOOLS, read
from tests.support.response_templates import DESCRIBED, described

JSON = "{{ c.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
CALLS = [("f", {"text": "12", "days": 2, "list": ["a"]}), ("g", {})]


def each_argument(text):
    return "{% for k, v in c.arguments | items %}" + text + "{% endfor %}"


def template_of(folder, call="", *, around=("", ""), between="", thought="", instructions=""):
    source = (
        "{{ tools | tojson }}" + instructions + "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought.replace("...", "{{ m.reasoning_content }}")
        + "{% endif %}{{ m.content }}{% if m.tool_calls %}" + around[0]
        + "{% for call in m.tool_calls %}{% set c = call.function %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + around[1]
        + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )  # fmt: skip
    return ChatTemplate(folder, source)


def written_by(template, calls):
    from_call = [{"id": "c", "function": {"name": n, "arguments": a}} for n, a in calls]
    text = template._default.render(
        messages=[{"role": "assistant", "content": "", "tool_calls": from_call}], tools=[]
    )
    return text.partition("assistant\n")[2].removesuffix("<|stop|>")


XML = each_argument("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
INVOKE = '<invoke name="{{ c.name }}">' + each_argument(
    '<parameter name="{{ k }}">' + VALUE + "</parameter>"
)
PYTHON = "{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}")
KEYED = each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")


@pytest.mark.parametrize(
    ("name", "call", "options"),
    [
        ("hermes", "<tool_call>{{ c | tojson }}</tool_call>", {}),
        ("qwen_xml", "<tool_call><function={{ c.name }}>" + XML + "</function></tool_call>", {}),
        ("glm", "<tool_call>{{ c.name }}" + KEYED + "</tool_call>", {}),
        ("functionary", "<function={{ c.name }}>" + JSON + "</function>", {}),
        ("pythonic", PYTHON + ")", {"around": "[]", "between": ", "}),
        (
            "minimax_m2",
            INVOKE + "</invoke>",
            {"around": ("<minimax:tool_call>", "</minimax:tool_call>")},
        ),
        ("inferred", "<|use|>{{ c | tojson }}<|done|>", {}),
        ("inferred", '<tool_call>{"tool": "{{ c.name }}", "input": ' + JSON + "}</tool_call>", {}),
        ("inferred", "{{ c | tojson }}", {"around": ("functools[", "]"), "between": ", "}),
        ("inferred", "<do>{{ c.name }}<with>" + JSON + "</do>", {"around": ("<all>", "</all>")}),
        ("inferred", INVOKE + "</invoke>", {"around": ("<calls>", "</calls>")}),
        ("inferred", "<tool_call>{{ c.name }}<tool_sep>" + KEYED + "</tool_call>", {}),
        ("inferred", "```tool_code\n" + PYTHON + ")\n```", {"between": "{{ '\\n' }}"}),
    ],
)
def test_the_format_is_the_one_that_reads_back_what_the_template_writes(
    tmp_path, name, call, options
):
    # What a template only mentions proves nothing.
    template = template_of(tmp_path, call, instructions="<tool_call> [TOOL_CALLS]", **options)
    forms = choose_formats(template).tools
    assert forms[0].name == name
    shape = ReplyShape(tool_formats=forms, tools=TOOLS)
    assert read(shape, written_by(template, CALLS)) == CALLS
    assert read(shape, write_calls(forms[0], CALLS)) == CALLS


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>{{ c.name }}: " + each_argument("{{ v }} ") + "</tool_call>",
        # Strings are read back, and the other types are lost.
        "<tool_call><function={{ c.name }}>" + XML.replace("v | tojson", "'?'") + "</function>",
        "",
    ],
)
def test_a_template_whose_calls_cannot_be_read_back_has_no_format_until_one_is_named(
    tmp_path, call
):
    template = template_of(tmp_path, call, instructions="<tool_call> <|start_header_id|>")
    assert choose_formats(template).tools == ()
    assert choose_formats(template, tool_format="mistral").tools == family("mistral")


@pytest.mark.parametrize(
    ("instructions", "name"),
    [
        ("Call as <tool_call><function=NAME>...", "qwen_xml"),
        ("Call as <function=NAME>{json}</function>.", "functionary"),
        ('<tool_call>{"name": <function-name>, "arguments": <args>}</tool_call>', "hermes"),
        ("Answer with <|tool_call|> followed by a JSON list.", "granite"),
    ],
)
def test_a_template_that_writes_no_calls_is_taken_at_its_example(tmp_path, instructions, name):
    assert choose_formats(template_of(tmp_path, instructions=instructions)).tools[0].name == name


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("think", "<think>...</think>"),
        ("seed_oss", "<seed:think>...</seed:think>"),
        ("harmony", "<|channel|>analysis<|message|>...<|end|><|message|>"),
        ("inferred", "<plan>\n...\n</plan>"),
        ("inferred", "<|to|>self<|sep|>...<|eom|><|to|>user<|sep|>"),
    ],
)
def test_the_thought_format_is_the_one_that_reads_back_a_thought(tmp_path, name, thought):
    template = template_of(tmp_path, thought=thought, instructions="Never write [THINK].")
    form = choose_formats(template).thought
    assert form.name == name
    text = thought.replace("...", "Hm.") + "Hi."
    assert read(ReplyShape(form), text) == [("reasoning", "Hm."), ("content", "Hi.")]
    assert choose_formats(template, reasoning="none").thought is None
    assert choose_formats(template, reasoning="think").thought.name == "think"


@pytest.mark.parametrize(
    ("source", "opener"),
    [
        (
            "{{ messages[0].content }}{{ '<thought>' if enable_thinking }}{# </thought> #}",
            "<thought>",
        ),
        ("{% for m in messages %}{{ m.content.split('◁/think▷')[-1] }}{% endfor %}", "◁think▷"),
        ("{{ messages[0].content }}{# <reason></reason> #}", None),
    ],
)
def test_a_template_that_only_opens_or_removes_thoughts_shows_their_tags(tmp_path, source, opener):
    assert getattr(choose_formats(ChatTemplate(tmp_path, source)).thought, "opener", None) == opener


def test_a_thought_may_be_written_only_beside_calls(tmp_path):
    thought = "{% if m.tool_calls %}<|begin_thought|>...<|end_thought|>{% endif %}"
    template = template_of(tmp_path, "<tool_call>{{ c | tojson }}</tool_call>", thought=thought)
    form = choose_formats(template).thought
    assert (form.opener, form.closer) == ("<|begin_thought|>", "<|end_thought|>")


def test_a_response_template_gives_way_only_to_a_format_that_reads_alike(tmp_path):
    template = template_of(tmp_path, "<tool_call>{{ c | tojson }}</tool_call>")
    transform = {"function": "{content}"}
    alike = described(open="<tool_call>", close="</tool_call>", content="json", transform=transform)
    with_thought = ResponseTemplate(alike)
    del alike["fields"]["thinking"]
    given = (ResponseTemplate(alike), with_thought, ResponseTemplate(DESCRIBED["json"][0]))
    chosen = [choose_formats(template, response_template=each) for each in given]
    assert [each.agree_with_template for each in chosen] == [True, False, False]


@pytest.mark.parametrize("key", ["tool_format", "reasoning"])
def test_an_unknown_name_is_refused_with_the_known_ones(key):
    with pytest.raises(ValueError, match=f"{key} is 'qwen', and must be one of auto, .*harmony"):
        ApiSettings(**{key: "qwen"})
