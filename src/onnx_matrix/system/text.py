"""Escape untrusted text for printing and storing, and format counts and sizes."""

import re
import sys

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# CI services obey a log line that starts with "::", or that has "##[" or "##vso[" anywhere.
_LOG_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|#(?=#(?:vso|teamcity)?\[)", re.MULTILINE | re.I)


def escape_control_characters(text: str) -> str:
    """Return `text` without ANSI colours, with control characters and CI log commands escaped."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], _ANSI_COLOUR.sub("", text))
    return _LOG_COMMAND.sub(r"\g<0> ", text) if "::" in text or "##" in text else text


def escape_surrogates(text: str) -> str:
    """Return `text` with lone surrogates escaped, since UTF-8 cannot encode them.

    They result from undecodable bytes.
    """
    return text.encode(errors="backslashreplace").decode()


def print_notice(message: str) -> None:
    """Print `message` to stderr, with control characters escaped."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1, as in "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(names: list[str], max_count: int) -> str:
    """Join the first `max_count` of `names` and count the rest, as in "a, b and 3 more"."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_byte_size(size: float) -> str:
    """Return `size`, in bytes, with three significant digits and a decimal unit: "1.25 MB"."""
    unit_index = min(4, (len(str(int(size))) - 1) // 3)
    mantissa = f"{size / 1000**unit_index:.3g}".replace("1e+03", "1000")
    return f"{mantissa} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit_index]}"
