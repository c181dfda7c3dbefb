"""Matching of stored data to a model's inputs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from sample_models import A, B, make_model

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases


@pytest.mark.parametrize("is_external", [False, True])
def test_input_overrides_large_or_external_weight(tmp_path, is_external):
    weight = np.ones(1_100_000, np.float32)
    proto = make_model("(float[n] w, float[1] x) => (float[n] y) { y = Add(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "net.onnx", save_as_external_data=is_external, location="w.bin")
    for value, override_names in ((weight, []), (-weight, ["w", "x"])):
        np.savez(tmp_path / "net.npz", w=value, x=weight[:1])
        (case,) = select_cases(Selection(cases=(str(tmp_path),))).cases
        with open_case(case) as (_, content):
            assert list(content.data_sets[0].overrides or ()) == override_names


def test_numbers_start_at_zero_beside_a_named_input(tmp_path):
    onnx.save(make_model(), tmp_path / "net.onnx")
    np.savez(tmp_path / "net.npz", b=B, input_2=A)
    (case,) = select_cases(Selection(cases=(str(tmp_path),))).cases
    with pytest.raises(BrokenCaseError, match="numbered"), open_case(case):
        pass
