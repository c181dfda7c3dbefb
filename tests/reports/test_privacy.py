"""Tests that a result without values quotes none, and still says what is wrong."""

import msgspec
import numpy as np
import pytest
from output_comparison import compare_data_set
from sample_failures import make_tensor_map
from sample_records import make_result

from onnx_matrix.cases.content import DataSet
from onnx_matrix.records.evidence import TOLERANCE_LEVEL
from onnx_matrix.reports.messages import format_difference
from onnx_matrix.reports.privacy import hide_map_values, hide_values

PRIVATE_TEXT = "7123, expected 7123 (must be equal)\n7123"


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        (7127.0, 7119.0, "actual (hidden), expected (hidden) (off by 1.12 times the tolerance)"),
        (0.0, 7123.0, "actual 0.0, expected (hidden) (off by 1e+03 times the tolerance)"),
        (np.nan, 7123.0, "actual nan, expected (hidden) (must be equal)"),
        (7123, 7121, "actual (hidden), expected (hidden) (must be equal)"),
        (7123j, 7123 + 0j, "actual (hidden), expected (hidden) (off by 1.41e+03 times the"),
        (PRIVATE_TEXT, f"{PRIVATE_TEXT}.", "actual (hidden), expected (hidden) (must be equal)"),
    ],
)
def test_message_difference_and_map_quote_no_value(actual, expected, text):
    actual, expected = (
        np.full(4, x, object if type(x) is str else None) for x in (actual, expected)
    )
    (difference,) = compare_data_set([actual], DataSet([], [expected], {}), ["y"]).differences
    fields = {"differences": (difference,), "error_maps": (make_tensor_map(actual, expected),)}
    result = hide_values(make_result("a", "mismatch", format_difference(difference), **fields))
    assert f"4 of 4 values differ\nworst at [0]: {text}" in result.message
    assert format_difference(*result.differences) == result.message
    assert not any(x in msgspec.json.encode(result) for x in (b"7119", b"7121", b"7123", b"7127"))
    assert hide_values(result) == result


def test_impossible_draw_is_not_quoted():
    result = make_result("a", "mismatch", "1 of 4 values cannot be drawn\nfirst at [2]: actual 7.5")
    assert hide_values(result).message.endswith("first at [2]: actual (hidden)")


def test_levels_keep_which_cells_are_wrong_but_not_the_expected_magnitudes():
    expected = np.random.default_rng(0).uniform(20, 99, (8, 8)).astype(np.float32)
    actual = np.where(np.eye(8, dtype=bool), expected * 1.0001, 1000).astype(np.float32)
    error_map = make_tensor_map(actual, expected)
    levels = np.frombuffer(hide_map_values(error_map).levels, np.uint8).reshape(8, 8)
    assert ((levels <= TOLERANCE_LEVEL) == np.eye(8)).all()
    assert len(set(error_map.levels)) > 8 and len(np.unique(levels)) == 2
    assert levels.max() == max(error_map.levels)
