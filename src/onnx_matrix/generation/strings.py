"""Operator generators for the operators on strings and tokens."""

import itertools
from typing import Any

import numpy as np

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.registry import register_generator
from onnx_matrix.generation.values import INT32, INT64, STRING, WORDS

_PATTERNS = (r"[a-c]+", r"(?i)cat", r".*", r"\w \w", r"\d|a.*s", r"...", r"", r"[^a]*")
_SENTENCES = ("a,b", "a,,b,", " x  y ", "one", "a b,c d e", "é,ü ñ", ", a long first part of it,z")


@register_generator("StringConcat")
def _generate_concatenation(builder: Builder, op: str) -> None:
    """Add a StringConcat node, whose inputs broadcast."""
    x = builder.draw_operand(op)
    builder.add_node(op, x, builder.draw_value_like(x, builder.draw_broadcast_shape(x.shape)))


register_generator("RegexFullMatch")(
    lambda builder, op: builder.add_node(
        op, builder.draw_operand(op), pattern=builder.choose(*_PATTERNS)
    )
)


@register_generator("StringSplit")
def _generate_string_split(builder: Builder, op: str) -> None:
    """Add a StringSplit node, at a delimiter or at whitespace."""
    shape = builder.choose((1,), (3,), (2, 2), (5,))
    texts = np.resize(builder.random.sample(_SENTENCES, 5), shape)
    builder.add_node(
        op,
        builder.make_value(texts, STRING, 0.1),
        delimiter=builder.choose(None, ",", " ", ",,"),
        maxsplit=builder.draw_optional(builder.draw_int(1, 2), 0.4),
        outputs=2,
    )


@register_generator("StringNormalizer")
def _generate_string_normalizer(builder: Builder, op: str) -> None:
    """Add a StringNormalizer node, at random with stop words."""
    shape = [*[1] * builder.draw_bool(0.4), builder.draw_int(1, 6)]
    stopwords = builder.random.sample([word for word in WORDS if word], builder.draw_int(1, 4))
    builder.add_node(
        op, builder.make_input(shape, STRING), stopwords=builder.draw_optional(stopwords)
    )


@register_generator("TfIdfVectorizer")
def _generate_tf_idf(builder: Builder, op: str) -> None:
    """Add a TfIdfVectorizer node, with a pool of n-grams of one to three tokens."""
    dtype = builder.preferred_dtype or builder.choose(STRING, INT64, INT32)
    tokens: list[Any] = ["a", "cat", "naïve"] if dtype == STRING else [2, 3, 5]
    max_length = builder.draw_int(1, 3)
    sections = [
        builder.random.sample(list(itertools.product(tokens, repeat=length)), 1 + length)
        for length in range(1, max_length + 1)
    ]
    pools = [[token for gram in grams for token in gram] for grams in sections]
    gram_count, shape = sum(map(len, sections)), builder.choose((7,), (1, 9), (3, 6))
    # The specification does not say whether `weights` follows the pool or the output's columns.
    weights = builder.draw_optional([builder.choose(0.5, 2.0, 0.3) for _ in range(gram_count)])
    columns = list(range(gram_count))
    builder.add_node(
        op,
        builder.make_value(np.resize(builder.random.choices(tokens, k=18), shape), dtype, 0.1),
        mode=builder.choose("TF", "IDF", "TFIDF"),
        min_gram_length=builder.draw_int(1, max_length),
        max_gram_length=max_length,
        max_skip_count=builder.draw_int(0, 2),
        ngram_counts=[0, *itertools.accumulate(map(len, pools[:-1]))],
        ngram_indexes=columns if weights else builder.random.sample(columns, gram_count),
        weights=weights,
        **{"pool_strings" if dtype == STRING else "pool_int64s": [*itertools.chain(*pools)]},
    )
