"""Tests of error maps and of the patterns that they state."""

import math

import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sample_failures import make_tensor_map

from onnx_matrix.comparison.error_maps import MAX_CELL_COUNT
from onnx_matrix.records.evidence import TOLERANCE_LEVEL, ErrorMap

DTYPES = [np.float32, np.float16, np.complex64, np.int64, np.uint8, bool, object]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


def make_pair(shape, index, change=lambda x: x + 5):
    """Return random values of `shape` after and before `change` is applied at `index`."""
    expected = np.random.default_rng(0).standard_normal(shape, np.float32)
    actual = expected.copy()
    actual[index] = change(actual[index])
    return actual, expected


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 200), max_size=5).filter(lambda shape: math.prod(shape) < 50_000),
    st.sampled_from(DTYPES),
    st.data(),
)
def test_one_wrong_value_marks_exactly_its_cell_of_a_bounded_map(shape, dtype, data):
    index = tuple(data.draw(st.integers(0, length - 1)) for length in shape)
    expected = np.full(shape, "a", object) if dtype is object else np.zeros(shape, dtype)
    actual = expected.copy()
    actual[index] = "b" if dtype is object else 1
    error_map = make_tensor_map(actual, expected)
    counts = [math.ceil(length / step) for length, step in zip(shape, error_map.steps, strict=True)]
    levels = np.frombuffer(error_map.levels, np.uint8).reshape(counts)
    cell = [at // step for at, step in zip(index, error_map.steps, strict=True)]
    assert np.argwhere(levels > TOLERANCE_LEVEL).tolist() == [cell]
    window = error_map.window
    pairs = zip(np.ravel(window.actual), np.ravel(window.expected), strict=True)
    assert [a != b for a, b in pairs] == [level > TOLERANCE_LEVEL for level in window.levels]
    encoded = msgspec.json.encode(error_map)
    assert msgspec.json.decode(encoded, type=ErrorMap) == error_map
    assert levels.size <= MAX_CELL_COUNT and len(encoded) < 8000


@pytest.mark.parametrize(
    ("shape", "index", "expected"),
    [
        ((1, 64, 56, 56), np.s_[:, 37], "On axis 1, of length 64, only index 37"),
        ((3, 1003), np.s_[:, 1000:], "only the last 3 indices, 1000 to 1002, are wrong"),
        ((5, 7), np.arange(35).reshape(5, 7) > 24, "the last 10 of 35 values in row-major order"),
        ((4, 16), np.s_[:, 1::4], "indices 1 to 13 in steps of 4"),
        (
            (2, 9, 9, 3),
            np.s_[:, np.pad(np.zeros((7, 7), bool), 1, constant_values=1)],
            "axes 1 and 2",
        ),
        ((9, 9), np.pad(np.zeros((8, 8), bool), (0, 1), constant_values=1), "to a depth of 1"),
    ],
)
def test_location_of_the_wrong_values_is_described(shape, index, expected):
    (sentence,) = make_tensor_map(*make_pair(shape, index)).location_patterns
    assert expected in sentence


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x: x * 1.004, "Each wrong value is about 1.004 times the expected one."),
        (lambda x: x - 0.5, "Each wrong value is about 0.5 too low."),
        (lambda x: x * np.nan, "Every wrong value is nan."),
        (lambda x: x[::-1], "The wrong values are the expected ones, in another order."),
    ],
)
def test_relation_to_the_expected_values_is_described(change, expected):
    assert make_tensor_map(*make_pair((4, 16), 2, change)).value_patterns == (expected,)


@settings(max_examples=150)
@given(st.data())
def test_any_two_different_tensors_have_a_map(data):
    def draw_tensor():
        shape, dtype = data.draw(array_shapes(min_dims=0, min_side=0)), data.draw(dtypes)
        with np.errstate(all="ignore"):
            values = data.draw(arrays(np.float32, shape))
            return values.astype(str).astype(object) if dtype is object else values.astype(dtype)

    dtypes = st.sampled_from(DTYPES)
    actual, expected = draw_tensor(), draw_tensor()
    assume((actual.dtype, actual.shape) != (expected.dtype, expected.shape))
    error_map = make_tensor_map(actual, expected)
    assert error_map.actual_type != error_map.expected_type
    assert bool(error_map.window) == bool(actual.size and expected.size)


def test_scattered_errors_have_no_pattern():
    is_wrong = np.random.default_rng(1).random((8, 30, 30)) < 0.002
    error_map = make_tensor_map(*make_pair(is_wrong.shape, is_wrong, np.exp))
    assert not error_map.location_patterns and not error_map.value_patterns


def test_value_patterns_that_hold_only_beside_huge_values_are_not_stated():
    scores, noise = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    mask = np.triu(np.full((8, 8), -1e9, np.float32), 1)
    integers = 2**57 * np.arange(1, 9)
    for actual, expected in [
        (scores + mask.T, scores + mask),
        (noise + mask.T, scores + mask),
        (noise * 1e-6, scores + 5),
        (integers + 1, integers),
        (2**60 + np.arange(1, 9), 2**60 + np.arange(8)),
    ]:
        assert not make_tensor_map(actual, expected).value_patterns
    (sentence,) = make_tensor_map((scores + mask).T, scores + mask).value_patterns
    assert "transposed" in sentence


@pytest.mark.parametrize(
    ("shape", "plane"),
    [
        ((1, 48, 64, 3), (1, 2)),
        ((1, 48, 64, 16), (1, 2)),
        ((1, 14, 20, 256), (1, 2)),
        ((1, 16, 48, 64), (2, 3)),
        ((1, 256, 14, 20), (2, 3)),
    ],
)
def test_image_is_drawn_in_either_layout_and_no_axis_is_called_a_channel(shape, plane):
    error_map = make_tensor_map(*make_pair(shape, np.s_[:, 2]))
    (sentence,) = error_map.location_patterns
    assert sentence == f"On axis 1, of length {shape[1]}, only index 2 is wrong."
    assert error_map.plane == plane


def test_edge_of_an_overlap_and_scattered_errors_are_not_called_a_border():
    actual, expected = make_pair((12, 12), (np.indices((12, 12)) == 7).any(0))
    assert not make_tensor_map(actual[:8, :8], expected).location_patterns
    scattered = [0, 0, 1, 2, 3, 3], [1, 3, 0, 3, 0, 2]
    assert not make_tensor_map(*make_pair((4, 4), scattered)).location_patterns
