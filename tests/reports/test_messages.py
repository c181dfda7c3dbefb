"""Tests of the messages that describe a result."""

import numpy as np
from output_comparison import compare_data_set

from onnx_matrix.cases.content import DataSet
from onnx_matrix.reports.messages import format_difference


def test_mismatch_message_gives_the_index_and_size_of_the_worst_error():
    expected = np.ones((2, 3), np.float32)
    actual = expected + np.float32([[0, 0.5, 0], [0, 0, 1]])
    assert format_difference(
        *compare_data_set([actual], DataSet([], [expected], {}), ["y"]).differences
    ) == (
        "output y, float32[2,3]: 2 of 6 values differ\n"
        "worst at [1,2]: actual 2.0, expected 1.0 (off by 1e+03 times the allowed 0.001)"
    )
