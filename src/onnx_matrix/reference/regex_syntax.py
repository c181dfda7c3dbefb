"""Translates the RE2 syntax of regular expressions into Python's."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable

from .conditions import UndefinedError, require

_ASCII_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": "\0-\x7f",
    "blank": "\t ",
    "cntrl": "\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": "\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
    "d": "0-9",
    "s": "\t\n\f\r ",
    "w": "0-9A-Za-z_",
}
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\.|\[:\^?[a-z]+:\]|\[\^?\]?|\(\?<(?![=!])|\{,|.",
    re.DOTALL,
)
_REPLACEMENTS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "(?<": "(?P<", "{,": r"\{,"}


@functools.cache
def compile_re2(pattern: str) -> re.Pattern[str]:
    """Return the compiled `pattern`. Raise UndefinedError for syntax that Python cannot express."""
    parts, is_in_class = [], False
    for token in _TOKEN.findall(pattern):
        if (ranges := _translate_class(token, is_in_class)) is not None:
            parts.append(ranges if is_in_class else f"[{ranges}]")
        elif token.startswith(r"\Q"):
            parts.append(re.escape(token[2:].removesuffix(r"\E")))
        elif token.startswith(r"\x{"):
            parts.append(re.escape(chr(int(token[3:-1], 16))))
        elif not is_in_class:
            parts.append(_REPLACEMENTS.get(token, token))
            is_in_class = token[0] == "[" and not token.endswith(":]")
        else:
            parts.append("\\" + token if token[0] in "[&~|" else token)
            is_in_class = token[0] == "\\" or token[-1] != "]"
    try:
        return re.compile("".join(parts))
    except re.PatternError as error:
        raise UndefinedError(f"the pattern {pattern!r} is not supported: {error}") from error


def _translate_class(token: str, is_in_class: bool) -> str | None:
    """Return the character ranges of the named class `token`, or None if it is not one."""
    if re.fullmatch(r"\\[dswDSW]", token):
        return _list_ascii_ranges(token[1].lower(), token[1].isupper())
    if token.startswith("[:") and is_in_class:
        return _list_ascii_ranges(token.strip("[:^]"), "^" in token)
    if token.startswith((r"\p", r"\P")):
        return _list_category_ranges(token[2:].strip("{^}"), (token[1] == "P") != ("^" in token))
    return None


@functools.cache
def _list_ascii_ranges(name: str, is_negated: bool) -> str:
    if not is_negated:
        return _ASCII_CLASSES[name]
    member = re.compile(f"[{_ASCII_CLASSES[name]}]")
    return _list_ranges(lambda character: not member.match(character), 127) + "\x80-\U0010ffff"


@functools.cache
def _list_category_ranges(name: str, is_negated: bool) -> str:
    require(len(name) <= 2 and name != "Yi")  # Python has no table of scripts.

    def is_member(character: str) -> bool:
        category = unicodedata.category(character)
        return (category.startswith(name) and category != "Cn") != is_negated

    return _list_ranges(is_member, sys.maxunicode)


def _list_ranges(is_member: Callable[[str], bool], max_code_point: int) -> str:
    """Return the inside of a character class for the members up to `max_code_point`."""
    groups = itertools.groupby(map(chr, range(max_code_point + 1)), is_member)
    runs = (list(characters) for is_included, characters in groups if is_included)
    return "".join(f"{re.escape(run[0])}-{re.escape(run[-1])}" for run in runs)
