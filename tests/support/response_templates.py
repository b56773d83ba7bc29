"""Descriptions of made-up formats, as a `response_template` gives them."""

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def described(**calls):
    fields = {
        "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": {"repeats": True, "transform": _CALL} | calls,
        "content": {"close_pattern": r"<\|im_end\|>|$"},
    }
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


_USE = {"open_pattern": r'\s*<use tool="(?P<name>[^"]+)">', "close": "</use>"}
_PAIR = r"<(?P<key>\w+)>(?P<value>.*?)</\1>"
_LAX = {"unquoted_keys": True, "string_delims": [["«", "»"]]}
_BLOCK = {"open": "<use>", "close": ["</use>", "<done>"], "transform_each": True, "repeats": False}
_EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
# Each with a call of f(text="12", days=2).
DESCRIBED = {
    "json": (described(**_USE, content="json"), '<use tool="f">{"text": "12", "days": 2}</use>'),
    "lax json": (
        described(**_USE, content="json", content_args=_LAX),
        '<use tool="f">{text:«12»,days:2}</use>',
    ),
    "xml-inline": (
        described(**_USE, content="xml-inline", content_args={"tag_pattern": _PAIR}),
        '<use tool="f"><text>12</text> <days>2</days></use>',
    ),
    "kv-lines": (
        described(**_USE, content="kv-lines"),
        '<use tool="f">\ntext: 12\ndays: 2\n</use>',
    ),
    "python-call-list": (
        described(**_BLOCK, content="python-call-list", transform=_EACH),
        "<use>[f(text='12', days=2)]<done>",
    ),
}
