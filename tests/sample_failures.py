"""Models on each of which fakes/faulty_kernels.py fails in another way."""

import dataclasses

import numpy as np
from onnx import numpy_helper
from sample_decoders import make_plain_decoder
from sample_models import make_model, make_weighted_model
from support import FAKES_DIRECTORY

from onnx_matrix.comparison.error_maps import make_error_map
from onnx_matrix.comparison.tensors import ComparisonOptions
from onnx_matrix.comparison.tolerance import Tolerance
from onnx_matrix.comparison.values import compare_output

_IMAGE = "(float[1, 3, 20, 24] x) => (float[1, 8, 20, 24] y)"
_CONV = "c = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x, w, b)"
_RESIZE = """(float[1, 3, 8, 8] x) => (float[1, 3, 16, 16] y) <int64[4] sizes = {1, 3, 16, 16}>
    { r = Relu(x) [upsample] u = Resize<mode = "cubic">(r, , , sizes) y = Add(u, u) }"""


def make_quantized_network(layer_count=12):
    """Return a chain of QDQ layers. Only the sixth has Tanh."""
    rng, weights, nodes = np.random.default_rng(0), {}, []
    for index in range(layer_count):
        weights[f"w{index}"] = rng.integers(-60, 61, (32, 32)).astype(np.int8)
        nodes.append(
            f"d{index} = DequantizeLinear(q{index}, s, z) v{index} = DequantizeLinear(w{index}, t) "
            f"m{index} = MatMul(d{index}, v{index}) "
            f"r{index} = {'LeakyRelu<alpha = 0.5>' if index != 5 else 'Tanh'}(m{index}) "
            f"q{index + 1} = QuantizeLinear(r{index}, s, z)"
        )
    model = make_model(
        "(float[n, 32] x) => (float[n, 32] y)"
        "<float s = {0.03}, uint8 z = {128}, float t = {0.0065}>"
        f"{{ q0 = QuantizeLinear(x, s, z) {' '.join(nodes)} "
        f"y = DequantizeLinear(q{layer_count}, s, z) }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def _make_convolution(last_node):
    graph = f"{_IMAGE} {{ {_CONV} y = {last_node}(c) }}"
    return make_weighted_model(graph, w=(8, 3, 3, 3), b=(8,))


def make_failing_models():
    """Return the models, by the name of the fault that each one triggers."""
    dense = "(float[4, 16] x) => (float[4, 35] y) { m = MatMul(x, w) y = Add(m, b) }"
    models = {
        "border": _make_convolution("AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"),
        "channel": _make_convolution("LeakyRelu<alpha = 0.1>"),
        "layout": _make_convolution("Sigmoid"),
        "crash": _make_convolution("HardSwish"),
        "tail": make_weighted_model(dense, w=(16, 35), b=(35,)),
        "error": make_weighted_model(_RESIZE),
        "segment": make_quantized_network(),
        "decoder": make_plain_decoder(position_count=40),
    }
    for name, model in models.items():
        model.graph.name = name
    return models


def write_failing_models(project):
    """Write the models to `models/`, and declare the backend `faulty` that fails on them."""
    for name, model in make_failing_models().items():
        project.write(f"models/{name}.onnx", model.SerializeToString())
    adapter = str(FAKES_DIRECTORY / "faulty_kernels.py")
    project.configure_backend("faulty", extends="ort-cpu", adapter=adapter)


def make_tensor_map(actual, expected):
    """Return the error map of the output y, which differs from `expected`."""
    (tensors,) = compare_output(actual, expected, ComparisonOptions(Tolerance(1e-3, 1e-7))).tensors
    return make_error_map(dataclasses.replace(tensors, output="y"), str)
