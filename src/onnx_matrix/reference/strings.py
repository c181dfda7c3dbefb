"""Operators on strings and tokens."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from .conditions import leave_open, require
from .regex_syntax import compile_re2
from .registry import operator
from .simulation import FLOAT32_ROUNDOFF, ROUNDING_DEVIATION, compute_once, get_simulation
from .tensor import Tensor, make_rounded_tensor

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "LOWER": str.lower,
    "UPPER": str.upper,
    "NONE": str,
}
_SPECIAL_LOCALE = re.compile(r"(tr|az|lt|C|POSIX)(?![A-Za-z])")  # These have other case rules.
_NON_ASCII_SPACE = re.compile(r"[^\S \t-\r]")


def _get_texts(x: Tensor) -> list[str]:
    """Return the elements of the string tensor `x`."""
    require(x.dtype == object)
    return list(x.data.ravel())


@operator("StringConcat")
def string_concat(a: Tensor, b: Tensor) -> Tensor:
    return Tensor.from_array(a.data + b.data, object)


@operator("RegexFullMatch")
def regex_full_match(x: Tensor, pattern: str) -> Tensor:
    matches = [bool(compile_re2(pattern).fullmatch(text)) for text in _get_texts(x)]
    return Tensor.from_array(np.reshape(matches, x.shape), bool)


@operator("StringSplit")
def string_split(x: Tensor, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    texts = _get_texts(x)
    if delimiter:
        reason = "ONNX does not say whether StringSplit finds one substring in an empty string."
        keeps_empty = leave_open("" in texts, reason, 2)
        rows = [text.split(delimiter, maxsplit) if text or keeps_empty else [] for text in texts]
    else:
        leave_open(
            any(map(_NON_ASCII_SPACE.search, texts)),
            "ONNX does not say which characters are whitespace in StringSplit.",
        )
        rows = [text.strip().split(None, maxsplit) for text in texts]
    counts = list(map(len, rows))
    parts = np.full((len(rows), max(counts, default=0)), "", object)
    for padded, row in zip(parts, rows, strict=True):
        padded[: len(row)] = row
    return [
        Tensor.from_array(parts.reshape(*x.shape, parts.shape[1])),
        Tensor.from_array(np.reshape(counts, x.shape), np.int64),
    ]


@operator("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: Sequence[str] = (),
) -> Tensor:
    def change_case(text: str, action: str) -> str:
        """Return `text` with each character mapped to one character, as C's towupper does."""
        function = _CASE_CHANGES[action]
        changed = "".join(new if len(new := function(old)) == 1 else old for old in text)
        leave_open(
            changed != function(text) or (changed != text and _SPECIAL_LOCALE.match(locale)),
            "ONNX leaves the case rules of StringNormalizer to the platform's locale.",
        )
        return changed

    require(x.rank == 1 or (x.rank == 2 and x.shape[0] == 1))
    folding = "LOWER" if stopwords and not is_case_sensitive else "NONE"
    removed = {change_case(word, folding) for word in stopwords}
    kept = [
        change_case(text, case_change_action)
        for text in _get_texts(x)
        if change_case(text, folding) not in removed
    ]
    return Tensor.from_array(np.array(kept or [""], object).reshape(*x.shape[:-1], -1))


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    require(x.rank in (1, 2) and mode in ("TF", "IDF", "TFIDF"))
    require(1 <= min_gram_length <= max_gram_length and not (pool_int64s and pool_strings))
    pool = tuple(pool_strings or pool_int64s)
    gram_indices = compute_once(_index_grams, pool, tuple(ngram_counts))
    rows = np.atleast_2d(x.data).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1))
    for row_counts, tokens in zip(counts, rows, strict=True):
        for length in range(min_gram_length, min(max_gram_length, len(tokens)) + 1):
            max_stride = min(max_skip_count + 1, len(tokens)) if length > 1 else 1
            for stride in range(1, max_stride + 1):
                for gram in zip(*(tokens[n * stride :] for n in range(length)), strict=False):
                    if (index := gram_indices.get(gram)) is not None:
                        row_counts[ngram_indexes[index]] += 1
    y = Tensor(np.minimum(counts, 1) if mode == "IDF" else counts, np.dtype(np.float32))
    if mode != "TF" and weights:
        column_weights = np.zeros(counts.shape[1], np.float32)
        column_weights[ngram_indexes] = weights
        y *= (factors := Tensor.from_array(column_weights))
        if simulation := get_simulation():
            # A runtime may add the weight for each occurrence, and round each sum the same way.
            sum_counts = np.maximum(counts - 1, 0) * (mode == "TFIDF")
            deviations = ROUNDING_DEVIATION * np.sqrt(sum_counts) + sum_counts / 8
            data = simulation.add_error(y.data, 0, FLOAT32_ROUNDOFF * deviations * y.data)
            y = Tensor(data, y.dtype, 0, False)
        else:
            # Each partial sum is a multiple of a weight, and so may be finer than the total.
            max_count = counts.max(initial=0)
            y = make_rounded_tensor(y.data, y.dtype, y.error, factors.granularity, max_count)
    return y.reshape(*x.shape[:-1], counts.shape[1])


def _index_grams(pool: tuple[object, ...], starts: tuple[int, ...]) -> dict[object, int]:
    """Return the position of each n-gram in `pool`. Those of length n begin at `starts[n - 1]`."""
    sections = enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1)
    grams = (
        pool[n : n + length] for length, (low, high) in sections for n in range(low, high, length)
    )
    return {gram: index for index, gram in enumerate(grams)}
