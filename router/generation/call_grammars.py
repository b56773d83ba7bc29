"""Grammars that hold tool calls to their schemas, in the format that the model was trained on."""

import re
from collections.abc import Mapping, Sequence

from protocol.worker_pb2 import Grammar
from router.generation.argument_grammars import ArgumentRules
from router.generation.grammars import check_size
from router.generation.lark import ANY_TEXT, Lark, string
from router.generation.tools import Function, ToolUse
from router.text.dialects import ThoughtFormat, ToolFormat
from router.text.replies.calls import json_keys
from router.text.replies.patterns import filled
from router.text.replies.writing import around_calls, head_of

# A call that has no opener and does not name its function first could not be told from text.
_UNNAMED_CALL = r'/\s*\[?\s*\{\s*"(arguments|parameters|function|id)"/'


class CallGrammar:
    def __init__(
        self,
        use: ToolUse,
        thought: ThoughtFormat | None,
        marker_tokens: Mapping[str, int],
        *,
        starts_in_thought: bool,
    ) -> None:
        self._use = use
        self._thought = thought
        self._is_open = starts_in_thought
        self._lark = Lark(marker_tokens)
        self._arguments = ArgumentRules(self._lark, holds_all=use.required)

    def forced(self, form: ToolFormat) -> Grammar:
        """The reply is one call or more, after any reasoning."""
        lead = self._lark.before_answer(self._thought, is_open=self._is_open)
        return self._grammar(f"{lead} {self._calls(form, around_calls(form)[0])}", "tool_choice")

    def when_called(self, forms: Sequence[ToolFormat]) -> Grammar:
        """The model writes freely until it opens a call, in any way that the parser knows."""
        lark = self._lark
        bare = [each for form in forms if form.bare for each in self._bare_calls(form)]
        text = lark.terminal(ANY_TEXT)
        if bare:
            starts = [*(start for start, _ in bare), _UNNAMED_CALL]
            starts += [string(self._thought.opener)] if self._thought else []
            text = lark.terminal(f"{ANY_TEXT} & ~(({' | '.join(starts)}) {ANY_TEXT})")
        openers = [form.opener.rstrip() for form in forms if form.opener.strip()]
        endings = [calls for _, calls in bare]
        for form in forms:
            opening, head = around_calls(form)[0], form.head.partition("$")[0]
            if form.opener.strip():
                # The lexer stops at the first trigger, so none may begin with another.
                trigger = min(filter(opening.startswith, openers), key=len)
                endings.append(self._calls_after(text, trigger, form, opening))
            if head.startswith("<") and head != "<":
                endings.append(self._calls_after(text, head, form, ""))
        lead = ""
        if thought := self._thought:
            framing = lark.rule(
                lark.thought(thought, is_open=False), *self._framing(thought, forms)
            )
            lead = lark.thought(thought, is_open=True) if self._is_open else ""
            lead += f" ({text}? {framing})*"
        # No text may directly follow another, or the two could spell a call between them.
        return self._grammar(f"{lead} {lark.rule(text, *endings)}?", "tools")

    def _framing(self, thought: ThoughtFormat, forms: Sequence[ToolFormat]) -> list[str]:
        """Without the pieces from which the model could put together a call of its own."""
        spellings = (thought.closer, thought.answer_opener, thought.answer_closer, *thought.framing)
        return [
            self._lark.spelled(each)
            for each in spellings
            if not any(each in form.head for form in forms)
        ]

    def _calls_after(self, text: str, trigger: str, form: ToolFormat, opening: str) -> str:
        lark = self._lark
        leads = lark.rule(lark.up_to(text, trigger), lark.lazily_up_to(text, trigger))
        return f"{leads} {self._calls(form, opening, skipped_chars=len(trigger))}"

    def _calls(self, form: ToolFormat, opening: str, skipped_chars: int = 0) -> str:
        """The opening is joined to each head, so that the lexer sees them as one word."""
        first = (
            self._call(form, function, (opening + head_of(form, function.name))[skipped_chars:])
            for function in self._use.callable
        )
        return f"{self._lark.rule(*first)} {self._after_first_call(form)}"

    def _bare_calls(self, form: ToolFormat) -> list[tuple[str, str]]:
        """For each function: the text that begins a call of it, and the whole reply from there."""
        before_name, _, after_name = filled(form.head).partition("$name")
        lead = r" /\s*/ ".join(map(string, re.findall(r'"\w*"?|[^\s"]+', before_name)))
        if json_keys(form):
            lead = lead.replace('"{"', r'"{" /\s*"type":\s*"function",/?', 1)
        bracket = r"/\s*\[\s*/" if form.listed and not json_keys(form) else r"/\s*\[?\s*/"
        calls, rest = [], self._lark.rule(self._after_first_call(form, is_bare=True) or '""')
        for function in self._use.callable:
            start = self._lark.terminal(f"{bracket} {lead} {string(function.name)}")
            plain, from_token = self._lark.split_at_token(after_name)
            head = self._lark.terminal(f"{start} {string(plain)}")
            call = self._call(form, function, from_token)
            calls.append((f"{start} {string(after_name[:1] or '(')}", f"{head} {call} {rest}"))
        return calls

    def _after_first_call(self, form: ToolFormat, *, is_bare: bool = False) -> str:
        lark, (_, between, after) = self._lark, around_calls(form)
        closing = '"]"?' if is_bare and (form.listed or json_keys(form)) else lark.spelled(after)
        if self._use.one_call or not form.parallel:
            return closing
        calls = (self._call(form, f, head_of(form, f.name)) for f in self._use.callable)
        return f"({lark.spelled(between)} {lark.rule(*calls)})* {closing}"

    def _call(self, form: ToolFormat, function: Function, head: str) -> str:
        arguments = self._arguments.of(form, function)
        check_size(self._lark.size_chars, "tools")
        return f"{self._lark.spelled(head)} {arguments} {self._lark.spelled(form.tail)}"

    def _grammar(self, start: str, param: str) -> Grammar:
        text = self._lark.grammar(start)
        check_size(len(text.encode()), param)
        return Grammar(lark=text)
