import json
import random

import pytest

from protocol.errors import RequestError
from router.text.chat_template import ChatTemplate, Conversation
from router.text.message_fitter import MessageFitter
from router.text.outline import Outline
from tests.support.conversations import TOOLS, random_conversation

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_TURN = "{{ m.role }}: {{ m.content }}"
_CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"


def each_message(body, refuses="false"):
    check = "{% if " + refuses + " %}{{ raise_exception('refused') }}{% endif %}"
    return "{% for m in messages %}" + check + body + "; {% endfor %}"


TEMPLATES = {
    "easy": _TOOLS + each_message(_TURN + _CALLS),
    "first_system": (
        "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
        "{{ m.role }}: {{ m.content }}; {% endif %}{% endfor %}"
    ),
    "last_system": (
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}; {% endfor %}"
    ),
    "one_system": _TOOLS + each_message(_TURN + _CALLS, "m.role == 'system' and not loop.first"),
    "no_system": each_message(_TURN, "m.role == 'system'"),
    "alternating": each_message(_TURN, "(m.role == 'user') != (loop.index0 % 2 == 0)"),
    "parts": each_message(
        "{{ m.role }}: {% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    ),
    "thinking_key": _TOOLS
    + each_message(
        "{% if m.thinking %}({{ m.thinking }}){% endif %}" + _TURN + _CALLS,
        "m.thinking and m.content and m.tool_calls",
    ),
    "thinking_part": each_message(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(' + p.thinking + ')' if p.thinking else p.text }}{% endfor %}{% endif %}"
    ),
    "object_arguments": _TOOLS
    + each_message(
        _TURN + "{% for c in m.tool_calls %}{% for k, v in c.function.arguments | items %}"
        "<{{ k }}>{{ v }}{% endfor %}{% endfor %}"
    ),
    "json_arguments": _TOOLS
    + each_message(
        "{% if m.content is none %}{% for c in m.tool_calls %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}{% else %}" + _TURN + "{% endif %}"
    ),
    "one_call": _TOOLS
    + each_message(
        "{% if m.tool_calls %}" + _CALLS + "{% else %}" + _TURN + "{% endif %}",
        "m.tool_calls | length > 1",
    ),
    "ids_only": _TOOLS
    + each_message(
        _TURN + "{{ m.tool_call_id }}{% for c in m.tool_calls %}"
        "{{ c.id }} {{ c.function.arguments }}{% endfor %}"
    ),
    "no_calls": _TOOLS + each_message("{% if m.role != 'tool' %}" + _TURN + "{% endif %}"),
    "described_tools": (
        "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
        + each_message(_TURN + _CALLS + "{{ m.name + '' if m.role == 'tool' }}")
    ),
}


@pytest.fixture
def prompt_from(tmp_path):
    def with_template(source):
        config = {"chat_template": TEMPLATES.get(source, source)}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        template = ChatTemplate(tmp_path)
        fitter = MessageFitter(template)
        return lambda conversation: template.render(fitter.fit(conversation))

    return with_template


def said(*turns, **options):
    """Each turn is a message, or a role's first letter and a text."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    messages = [
        {"role": roles[each[0]], "content": each[2:]} if isinstance(each, str) else each
        for each in turns
    ]
    return Conversation(messages, **options)


def calling(*arguments, **fields):
    calls = [
        {"id": f"c{at}", "function": {"name": "tide", "arguments": each}}
        for at, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def result(at, text):
    return {"role": "tool", "content": text, "tool_call_id": f"c{at}"}


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_is_lost_whatever_the_template(prompt_from, name):
    render, rng = prompt_from(name), random.Random(name)
    for _ in range(12):
        conversation, texts = random_conversation(rng, oddness=0.2)
        prompt = render(conversation)
        assert [text for text in texts if text not in prompt] == []


def test_a_conversation_that_the_template_renders_in_full_is_left_alone(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES["easy"])
    fitter, rng = MessageFitter(ChatTemplate(tmp_path)), random.Random(0)
    for _ in range(20):
        conversation, _ = random_conversation(rng, oddness=0.3)
        assert fitter.fit(conversation) is conversation


@pytest.mark.parametrize("name", ["first_system", "one_system"])
def test_system_messages_at_the_start_are_joined(prompt_from, name):
    prompt = prompt_from(name)(said("s Be brief.", "s Use metric.", "u Go"))
    assert prompt == "system: Be brief.\n\nUse metric.; user: Go; "


def test_a_later_system_message_stays_in_place_so_that_the_prefix_is_kept(prompt_from):
    render = prompt_from("one_system")
    start = ("s Be brief.", "u Go", "a Gone.")
    assert render(said(*start, "s Use metric.", "u Again")) == (
        render(said(*start)) + "user: Use metric.\n\nAgain; "
    )


def test_a_system_message_does_not_part_a_call_from_its_result(prompt_from):
    prompt = prompt_from("one_system")(said("u Go", calling({}), "s Hurry.", result(0, "high")))
    assert prompt.endswith("tool: high; user: Hurry.; ")


def test_only_the_repairs_that_are_needed_are_made(prompt_from):
    prompt = prompt_from("no_system")(said("s Be brief.", "u Go", "u on", "a ", "u now"))
    assert prompt == "user: Be brief.\n\nGo; user: on; assistant: ; user: now; "


def test_the_routers_own_tool_prompt_suits_a_template_that_wants_turns(prompt_from):
    turns = ("u Go", calling({}, {}), result(0, "high"), result(1, "low"))
    prompt = prompt_from("alternating")(said(*turns, tools=TOOLS))
    assert prompt.startswith("user: These functions are available")
    assert prompt.endswith(
        "user: <tool_response>high</tool_response>\n\n<tool_response>low</tool_response>; "
    )


@pytest.mark.parametrize("name", ["thinking_key", "thinking_part"])
def test_past_reasoning_goes_where_the_template_looks_for_it(prompt_from, name):
    reply = {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."}
    assert "(A greeting.)" in prompt_from(name)(said("u Hi", reply, "u Go"))


def test_a_template_that_has_no_place_for_reasoning_is_not_given_a_list_to_print(prompt_from):
    reply = {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."}
    assert prompt_from("easy")(said("u Hi", reply)) == "user: Hi; assistant: Hello.; "


def test_a_message_of_parts_can_be_continued(prompt_from):
    conversation = said("u Name a river.", "a The", continue_final_message=True)
    assert prompt_from("parts")(conversation) == "user: Name a river.; assistant: The"


@pytest.mark.parametrize(("arguments", "shown"), [('{"port": "Co', '{"port": "Co'), ([1], "[1]")])
def test_arguments_that_are_no_object_are_shown_as_they_were_written(prompt_from, arguments, shown):
    prompt = prompt_from("object_arguments")(said("u Go", calling(arguments), result(0, "Bad.")))
    assert prompt == f"user: Go; assistant: <invalid_json>{shown}; tool: Bad.; "


def test_each_of_several_calls_is_followed_by_its_own_result(prompt_from):
    calls = calling({"port": "Cork"}, {"port": "Oslo"})
    prompt = prompt_from("one_call")(said("u Go", calls, result(1, "low"), result(0, "high")))
    assert sorted(["low", "Oslo", "high", "Cork"], key=prompt.index) == [
        *("Cork", "high", "Oslo", "low")
    ]


def test_a_template_that_writes_only_a_calls_id_gets_one_that_names_the_function(prompt_from):
    prompt = prompt_from("ids_only")(said("u Go", calling({}), result(0, "high")))
    assert prompt.count("functions.tide:0") == 2


def test_a_result_with_an_unknown_id_survives_a_template_that_looks_results_up(prompt_from):
    known = "m.role != 'tool' or m.tool_call_id == loop.previtem.tool_calls[0].id"
    render = prompt_from(_TOOLS + each_message(f"{{% if {known} %}}{_TURN}{_CALLS}{{% endif %}}"))
    assert render(said("u Go", calling({}), result(0, "high"))).endswith("tool: high; ")
    assert "high" in render(said("u Go", calling({}), result(7, "high")))


def test_a_text_that_no_repair_can_save_is_refused(prompt_from):
    render = prompt_from("{{ messages[-1].content }}")
    assert render(said("s Be brief.", "u Go")) == "Be brief.\n\nGo"
    with pytest.raises(RequestError, match="would leave a message with the role user out"):
        render(said("u Go", "a Gone.", "u Again"))


def test_a_template_that_needs_a_variable_still_works_and_says_so(prompt_from):
    render = prompt_from(each_message(_TURN, "not style or m.role == 'system'"))
    assert render(said("s Be brief.", "u Go", variables={"style": 1})) == "user: Be brief.\n\nGo; "
    with pytest.raises(RequestError, match="refused"):
        render(said("u Go"))


def test_a_long_conversation_has_the_outline_of_a_short_one():
    def agent(steps):
        turn = ["u Go", *[calling({}), result(0, "high")] * steps, "a Done."]
        return Outline.of(said("s Be brief.", *turn * steps, "u Again"))

    assert agent(100) == agent(6)
    assert len(agent(100).kinds) < 40
