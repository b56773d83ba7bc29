"""Keeps a message that spells a control token from becoming that token, and forging a turn.

Before a conversation is rendered, each such spelling in it is broken by a separator. A tokeniser
looks for its added tokens first and normalises afterwards, so one whose normaliser removes the
separator finds the template's own control tokens, and reads the spellings as ordinary text.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from router.text.chat_template import Conversation

# Digits pass unchanged through `tojson`, `upper` and `trim`. Random, so that no text has it.
_SEPARATOR = str(10**19 + secrets.randbelow(9 * 10**19))
# A search holds the GIL.
_SLICE_CHARS = 1 << 16
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")""")
# Other added tokens are words or runs of spaces. DeepSeek's markers start with a wide bar, and
# some of Kimi's with a triangle.
_MARKER = re.compile(r"[<\[]|[^\w\s]+\w.*[^\w\s]$")
# A model writes these itself, and templates look for them in its earlier replies.
_IN_REPLIES = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
# The router writes these into messages for a template that knows no tools. Unless the template or
# the tokeniser marks them as control tokens, `disarm` leaves them, and they become tokens.
_ROUTERS_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class TooManySpellings(Exception):
    pass


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template_source: str, sample_prompt: str = "") -> None:
        """A template may build a marker from pieces, and then only `sample_prompt` spells it."""
        added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
        # Some models leave the tokens that frame turns and tool results unmarked.
        for tag in _ROUTERS_TAGS:
            sample_prompt = sample_prompt.replace(tag, "")
        written = f"{template_source}\n{sample_prompt}"
        spellings = {
            token.content
            for token in added
            if token.special or (token.content in written and _MARKER.match(token.content))
        }
        self._longest_chars = max(map(len, spellings), default=0)
        self._first_chars = {each[0] for each in spellings}
        self._any_first_char = re.compile("|".join(map(re.escape, self._first_chars)) or "(?!)")
        self._deleted = [each[1] for each in _DELETION.findall(template_source)]
        self._in_prompts = _first_chars(spellings)
        self._in_replies = _first_chars(spellings - _IN_REPLIES)
        # For text that `disarm` has changed. It shares the model, and so costs little memory.
        self.tokenizer = Tokenizer(tokenizer.model)
        steps = [normalizers.Replace(_SEPARATOR, ""), tokenizer.normalizer]
        self.tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self.tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        guarded = spellings.union(_ROUTERS_TAGS)
        self.tokenizer.add_tokens(
            [_unnormalized(token) if token.content in guarded else token for token in added]
        )

    def disarm(self, conversation: Conversation, most: int) -> Conversation | None:
        """None if it spells no control token. Raises TooManySpellings above `most`."""
        if self._is_plainly_harmless(conversation):
            return None
        found = 0

        def separate(text: str, pattern: re.Pattern[str]) -> str:
            nonlocal found
            cuts = [0]
            if self._spells_once_cut(text, pattern):
                pattern = self._any_first_char
            for start in range(0, len(text), _SLICE_CHARS):
                end = start + _SLICE_CHARS
                matches = pattern.finditer(text, start, end + self._longest_chars)
                cuts += [match.end() for match in matches if match.start() < end]
                if found + len(cuts) - 1 > most:
                    raise TooManySpellings
            if len(cuts) == 1:
                return text
            found += len(cuts) - 1
            return _SEPARATOR.join(text[a:b] for a, b in pairwise([*cuts, len(text)]))

        def walk(value: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(value, str):
                return separate(value, pattern)
            if isinstance(value, dict):
                return {separate(key, pattern): walk(v, pattern) for key, v in value.items()}
            return [walk(each, pattern) for each in value] if isinstance(value, list) else value

        messages = [
            walk(each, self._in_replies if each["role"] == "assistant" else self._in_prompts)
            for each in conversation.messages
        ]
        tools = walk(conversation.tools, self._in_prompts)
        variables = walk(conversation.variables, self._in_prompts)
        if not found:
            return None
        return replace(conversation, messages=messages, tools=tools, variables=variables)

    def _is_plainly_harmless(self, conversation: Conversation) -> bool:
        """Most are only texts, in which no spelling even begins. Their keys are our own."""
        if conversation.tools or conversation.variables:
            return False
        try:
            texts = "".join([text for each in conversation.messages for text in each.values()])
        except TypeError:
            return False
        return not any(map(texts.__contains__, self._first_chars))

    def _spells_once_cut(self, text: str, pattern: re.Pattern[str]) -> bool:
        """Some templates delete words such as /think, which joins what stood on either side."""
        cut_text = text
        for deleted in self._deleted * len(self._deleted):
            cut_text = cut_text.replace(deleted, "")
        return len(cut_text) < len(text) and pattern.search(cut_text) is not None


def disarm_routers_tags(text: str) -> str:
    """For a client's text, before the router puts tags of its own beside it."""
    for tag in _ROUTERS_TAGS:
        text = text.replace(tag, tag[0] + _SEPARATOR + tag[1:])
    return text


def has_separators(prompt_text: str) -> bool:
    return _SEPARATOR in prompt_text


def without_separators(prompt_text: str) -> str:
    """The text that the model reads, for a prompt that was rendered after `disarm`."""
    return prompt_text.replace(_SEPARATOR, "")


def _unnormalized(token: AddedToken) -> AddedToken:
    """A normalised token is looked for last, when the separator has gone."""
    options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, normalized=False, special=token.special, **options)


def _first_chars(spellings: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    branches = _by_first_char([each for each in spellings if len(each) > 1])
    choices = [f"{re.escape(char)}(?={_trie(rests)})" for char, rests in branches.items()]
    return re.compile("|".join(choices) or "(?!)")


def _trie(words: Collection[str]) -> str:
    """`re` tries alternatives one by one, and a model may have a thousand control tokens."""
    if "" in words:
        return ""
    choices = [re.escape(char) + _trie(rests) for char, rests in _by_first_char(words).items()]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def _by_first_char(words: Collection[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(word[1:])
    return rests
