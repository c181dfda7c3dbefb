"""Tests of the operators that read elements by index."""

import numpy as np
import pytest

from onnx_matrix.reference.indexing import gather
from onnx_matrix.reference.tensor import Tensor


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [1, [], [[2, -1], [0, 0]]])
def test_gather_from_a_transposed_table_equals_take(axis, indices):
    table, indices = np.arange(60.0).reshape(3, 4, 5).T, np.array(indices, np.int64)
    y = gather(Tensor.from_array(table), Tensor.from_array(indices), version=13, axis=axis)
    np.testing.assert_array_equal(y.array, table.take(indices, axis), strict=True)
