"""Redact secrets in text, at the point where it is received from another program."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REDACTED = "(hidden)"
# A Unicode noncharacter. It preserves a secret's length until the text has been truncated.
_MASK = "\ufdd0"
# Redacting every "1" or "true" would make messages unreadable, and protect nothing.
_MIN_SECRET_LENGTH, _BOOLEAN_VALUES = 4, {"true", "false"}
# The non-secret values of a variable such as USE_AUTH or AUTH_MODE.
_MODE_VALUE = re.compile(
    r"(?i)true|false|yes|no|on|off|none|null|auto|default|enabled?|disabled?|always|never|basic"
)
_SECRET_KEYWORDS = (
    r"token(?!i[sz]|_type)|secret|passw|passphrase|pwd|credential|auth(?!or(?!i[sz]))|cookie"
    r"|signature|(?:api|access|private|account|license|subscription).?key"
)
_SECRET_NAME = re.compile(
    rf"(?i:{_SECRET_KEYWORDS}|(?:^|[\W_])(?:key|sig|pass|pat|sas|jwt)$)|[a-z]Key$"
)
_TOKEN_COUNT_NAME = re.compile(r"(?i)(max|min|num|n)_\w*tokens")
_CREDENTIAL_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A URL's user and password. The password runs to the last "@", and may hold "/".
        r"://([^\s/:@]*:[^\s\"`]{0,1000}|[^\s/@\"`]+|[^\s/.@\"`]+/[^\s@\"`]*)@",
        r"(?<![^\s'\"=])[\w.-]{1,100}:(?!//)([^\s'\"`]{1,200})@(?!\d+\.\d+\])[\w.-]+",
        rf"[?&;](?:[\w.-]{{0,40}}(?:{_SECRET_KEYWORDS})[\w.-]{{0,40}}|key|sig|code|jwt)=([^\s&#'\"`]+)",
        r"\bBearer\s+([\w.~+/=:-]{6,})",
        # A header's value runs to the end of its line, and may begin with any scheme.
        r"(?:authorization|cookie|\w-key|-token|password)['\"]?\s*[:=]\s*['\"]?([^\n'\"`]+)",
        rf"(?:{_SECRET_KEYWORDS})[\w.-]{{0,40}}(?:=['\"]?|['\"]\s*:\s*['\"])([^\s&;,'\"`]{{4,}})",
        rf"--[\w-]{{0,40}}(?:{_SECRET_KEYWORDS})[\w-]{{0,40}} +([^\s'\"`]+)",
    )
]
# Most messages contain none of these, and this search is faster than the credential patterns.
_PREFILTER = re.compile("@|key|token|secret|pass|pwd|cred|auth|cookie|sig|bearer|jwt|code=")
_DIRECTORIES = r"/\S*/(?=[^/\s'\"`)])"  # A path without its last component.
# A URL's host, and its path without a final file name, in JSON.
_URL_PATH = re.compile(
    r'://(?:[^\s/"]*@)?([^\s/"@]+)/(?![\w.+-]+\.[a-z]\w{0,7}["?#])([^\s\'"\\?#]+?)'
    r"""(?:/[\w.+-]+\.[a-z]\w{0,7})?(?=[\s'"\\?#])"""
)
_PATH_TOKEN = re.compile(r"(?=[\w-]*\d)[\w-]{16,}")  # A client may quote a path without its host.
# A part of a longer value, such as one field of a connection string.
_FIELD = re.compile(r"[^\s;,&=:@/'\"{}\[\]]{8,}(?=$|[\s;,&@/'\"}\]]|=+(?:$|;))")


def shorten_urls(text: str) -> str:
    """Return `text` with only the host and the last component of each URL's path.

    Private indexes put tokens in paths, where no pattern can find them.
    """
    return re.sub(rf"(\w://[^/\s]*){_DIRECTORIES}", r"\1/.../", text)


def shorten_locations(text: str) -> str:
    """Return `shorten_urls(text)`, with only the last component of each absolute path too."""
    return re.sub(rf"(?<![\w:/.]){_DIRECTORIES}", "/.../", shorten_urls(text))


class Secrets:
    """Redacts known secret values, and any text that matches a credential pattern."""

    def __init__(
        self, env: Mapping[str, str] | None = None, settings: Any = None, url_settings: Any = None
    ) -> None:
        """Collect the secret values of `env`, `settings` and `os.environ`.

        Every value of `env` is secret. In the other two, a value is secret if its key or preceding
        flag is a secret's name, or if it matches a credential pattern. The path of each URL in
        `url_settings` is secret too, except for a final file name.
        """
        env = env or {}
        urls = _URL_PATH.findall(json.dumps(url_settings, default=str, ensure_ascii=False))
        self._path_patterns = [
            re.compile(f"{re.escape(host)}/({re.escape(path)})") for host, path in urls
        ]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if len(value) >= 8 and not value.startswith("/") and not _MODE_VALUE.fullmatch(value)
        }
        # These are not split into fields. A variable such as PWD contains a path, not a secret.
        unsplit_values = {
            value
            for name, value in os.environ.items()
            if name not in inherited and _is_secret_name(name) and not _MODE_VALUE.fullmatch(value)
            if not (value.startswith("/") and os.path.lexists(value))
        }
        # A short word or number may also be a part of another, as "test" is of "test_abs".
        words = {value for value in unsplit_values if value.isalpha() or value.isdecimal()}
        detected_values = {
            *_find_secrets([env, settings]),
            *_find_secrets(inherited),
            *(unsplit_values - words),
            *(token for _, path in urls for token in _PATH_TOKEN.findall(path)),
        }
        fields = {
            field for value in env.values() if value[:1] != "/" for field in _FIELD.findall(value)
        }
        encodings = {
            text
            for value in detected_values.union(env.values(), fields)
            for text in _list_encodings(value)
        }
        long_values = {
            text for text in encodings if len(text) >= _MIN_SECRET_LENGTH
        } - _BOOLEAN_VALUES
        self._long_values = sorted(long_values, key=len, reverse=True)
        short_values = sorted(
            text
            for text in words.union(detected_values - long_values)
            if len(text) >= (_MIN_SECRET_LENGTH if text.isdecimal() else 2)
            and text not in _BOOLEAN_VALUES
        )
        self._patterns = [
            *_CREDENTIAL_PATTERNS,
            *(re.compile(rf"(?<!\w)({re.escape(text)})(?!\w)") for text in short_values),
            *(
                re.compile(rf"\b{re.escape(name)}['\"]?\s*[:=]\s*['\"]?({re.escape(value)})")
                for name, value in env.items()
                if value and value not in long_values
            ),
        ]
        self._has_value_patterns = len(self._patterns) > len(_CREDENTIAL_PATTERNS)

    def redact(self, text: str, head_length: int = 0, tail_length: int = 0) -> str:
        """Return `text` with each secret replaced by "(hidden)".

        With `head_length` or `tail_length`, keep only that many characters from the start and the
        end. A secret that spans a truncation point is still redacted.
        """
        # These are masked last, since a path may overlap a password that has "/" in it.
        path_spans = [x.span(1) for pattern in self._path_patterns for x in pattern.finditer(text)]
        for value in self._long_values:
            text = text.replace(value, _MASK * len(value))
        for pattern in (
            self._patterns if self._has_value_patterns or _PREFILTER.search(text.lower()) else ()
        ):
            text = pattern.sub(_mask_match, text)
        for start, end in path_spans:
            text = text[:start] + _MASK * (end - start) + text[end:]
        if 0 < head_length + tail_length < len(text):
            text = " [...] ".join(
                filter(None, [text[:head_length], text[len(text) - tail_length :]])
            )
        return re.sub(f"{_MASK}+", REDACTED, text)

    def redact_settings(self, value: Any, name: str = "") -> Any:
        """Return a copy of the nested `value`, such as a backend's options, with secrets redacted.

        `name` is its key. If that is a secret's name, the entire value is redacted.
        """
        if _is_secret_name(name):
            return REDACTED
        if isinstance(value, dict):
            return {
                self.redact(key): self.redact_settings(item, key) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.redact_settings(item, flag) for flag, item in _pair_with_flags(value)]
        return self.redact(value) if isinstance(value, str) else value


def _is_secret_name(name: str) -> bool:
    """Return whether a variable, key or flag called `name` is likely to have a secret value."""
    return bool(_SECRET_NAME.search(name)) and not _TOKEN_COUNT_NAME.fullmatch(name)


def _mask_match(match: re.Match[str]) -> str:
    """Return the text of `match`, with each character of its first group masked."""
    start, end = (index - match.start() for index in match.span(1))
    return match[0][:start] + _MASK * (end - start) + match[0][end:]


def _find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the secrets in the nested `value`. With `is_secret`, yield each string and integer."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_secrets(item, is_secret or _is_secret_name(key))
    elif isinstance(value, list | tuple):
        for flag, item in _pair_with_flags(value):
            yield from _find_secrets(item, is_secret or _is_secret_name(flag))
    elif isinstance(value, str):
        for pattern in _CREDENTIAL_PATTERNS if _PREFILTER.search(value.lower()) else ():
            for credential in pattern.findall(value):
                yield from (credential, credential.partition(":")[2], *_FIELD.findall(credential))
        if is_secret:
            yield from (value, *_FIELD.findall(value))
    elif is_secret and type(value) is int:
        yield str(value)


def _pair_with_flags(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each item after the preceding flag that may name it, as in `["--token", "abc"]`.

    The flag is an empty string if there is none.
    """
    flag = ""
    for item in items:
        yield flag, item
        is_name = isinstance(item, str) and re.fullmatch(r"[A-Za-z_-]+", item)
        flag = item if is_name and not _is_secret_name(flag) else ""


def _list_encodings(value: str) -> set[str]:
    """Return the escaped and encoded forms in which a program may print `value`."""
    quoted = {repr(value)[1:-1], json.dumps(value)[1:-1], repr(os.fsencode(value))[2:-1]}
    raw = os.fsencode(value)
    url_encoded = {quote(raw), quote(raw, safe=""), quote_plus(raw), unquote(value)}
    base64_encoded = {base64.b64encode(raw).decode().rstrip("=")} if len(value) >= 8 else set()
    return {value, *map(str.strip, value.splitlines()), *quoted, *url_encoded, *base64_encoded}
