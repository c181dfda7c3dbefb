"""Reading a model's graph without its weights."""

import numpy as np
import onnx
from onnx import numpy_helper
from sample_models import make_model

from onnx_matrix.cases.model_files import read_graph


def test_read_graph_omits_large_weights(tmp_path):
    large_model = make_model(
        "(float[2] x) => (float[2] y) <float[2] small = {1, 2}> { y = Add(x, small) }"
    )
    large_model.graph.initializer.append(
        numpy_helper.from_array(np.zeros((1500, 1000), np.float32), "big")
    )
    onnx.save(large_model, tmp_path / "large.onnx")

    stripped_model = read_graph(tmp_path / "large.onnx")
    assert stripped_model.ByteSize() < 1000 and stripped_model.graph.node == large_model.graph.node
    assert stripped_model.graph.initializer[0] == large_model.graph.initializer[0]
    assert list(stripped_model.graph.initializer[1].dims) == [1500, 1000]
    onnx.checker.check_model(stripped_model)
