"""Tests of matching an export's inputs and outputs to those of its source."""

import collections
import inspect

import pytest

from onnx_matrix.worker.source_mapping import match_parameters, select_outputs
from onnx_matrix.worker.user_code import UserCodeError


def encode(input_ids=None, attention_mask=None, token_type_ids=None, **kwargs):
    """Has the signature of a transformer."""


@pytest.mark.parametrize(
    ("names", "function", "is_by_name"),
    [
        (["token_type_ids", "input_ids"], encode, True),
        (["ids"], encode, False),
        (["ids", "mask", "types"], encode, False),
        (["a", "second"], lambda a, b, scale=1: 0, False),
        (["x", "past.0.key"], lambda x, **cache: 0, True),
        (["a", "b"], lambda *arguments, **keywords: 0, False),
    ],
)
def test_inputs_match_by_name_or_else_by_order(names, function, is_by_name):
    assert match_parameters(names, inspect.signature(function)) == (names if is_by_name else None)


@pytest.mark.parametrize(
    ("names", "function"),
    [
        (["ids", "types"], encode),
        (["input_ids", "mask"], encode),
        (["b", "other"], lambda a, b: 0),
        (["a"], lambda a, b: 0),
        (["a", "b"], lambda a: 0),
    ],
)
def test_ambiguous_inputs_are_an_error(names, function):
    with pytest.raises(UserCodeError, match="neither by name nor by order"):
        match_parameters(names, inspect.signature(function))


@pytest.mark.parametrize(
    ("names", "result", "expected"),
    [
        (["b", "a"], {"a": 1, "b": 2, "c": 3}, [2, 1]),
        (["p", "q", "r"], (1, None, [2, {"k": 3}]), [1, 2, 3]),
        (["present.1", "y"], {"y": 1, "present": (2, 3)}, [3, 1]),
        (["b"], [collections.namedtuple("Pair", "a b")(1, 2)], [2]),
        (["1", "0"], (1, 2), [1, 2]),
    ],
)
def test_nested_outputs_match_by_name_or_else_by_order(names, result, expected):
    assert select_outputs(names, (), result) == expected


@pytest.mark.parametrize(
    ("names", "result"), [(["y"], (1, 2)), (["b", "z"], {"a": 1, "b": 2}), (["y"], None)]
)
def test_ambiguous_outputs_are_an_error(names, result):
    with pytest.raises(UserCodeError, match="neither by name nor by order"):
        select_outputs(names, (), result)
