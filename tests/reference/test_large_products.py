"""Tests that a product in blocks has the values and the noise of a whole one."""

import tracemalloc

import numpy as np
import onnx
import pytest

from onnx_matrix.reference import large_products
from onnx_matrix.reference.interpreter import Interpreter, Run
from onnx_matrix.reference.simulation import SAMPLE_COUNT, Simulation

RNG = np.random.default_rng(0)


def make_interpreter(nodes, **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[] x) => (float[] y) {{ {nodes} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, y) for y, x in constants.items())
    return Interpreter(model)


def sample_output(interpreter, x):
    runs = [Run(Simulation(index)) for index in (None, *range(SAMPLE_COUNT))]
    return interpreter.evaluate_runs([{"x": x}], runs)["y"].items


def lower_limits(monkeypatch, block_elements=64 * 70):
    monkeypatch.setattr(large_products, "_MAX_CONVERTED_ELEMENTS", 1000)
    monkeypatch.setattr(large_products, "_BLOCK_ELEMENTS", block_elements)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("nodes", "x_shape", "w_shape", "c_shape"),
    [
        ("y = MatMul(x, w)", (2, 3, 64), (64, 300), ()),
        ("y = MatMul(x, w)", (64,), (64, 300), ()),
        ("y = Gemm<alpha = 0.3>(x, w, c)", (6, 64), (64, 300), (300,)),
        ("y = Gemm<transA = 1, transB = 1>(x, w, c)", (64, 6), (300, 64), (6, 300)),
        ("y = Gemm<transB = 1>(x, w, c)", (6, 64), (300, 64), (6, 1)),
        ('y = Gemm(x, w, "")', (6, 64), (64, 300), ()),
    ],
)
def test_blocks_give_the_values_and_noise_of_one_product(
    monkeypatch, dtype, nodes, x_shape, w_shape, c_shape
):
    x, w, c = (RNG.standard_normal(shape).astype(dtype) for shape in (x_shape, w_shape, c_shape))
    interpreter = make_interpreter(nodes, w=w, c=c)
    whole = np.array([item.data for item in sample_output(interpreter, x)])
    lower_limits(monkeypatch)
    blocked = np.array([item.data for item in sample_output(interpreter, x)])
    np.testing.assert_allclose(blocked[0], whole[0], rtol=0, atol=1e-12)
    assert not np.array_equal(blocked, whole)
    assert np.std(blocked[1:] - whole[0]) == pytest.approx(np.std(whole[1:] - whole[0]), rel=0.15)


def test_exact_product_stays_exact_and_shared(monkeypatch):
    lower_limits(monkeypatch)
    x, w = (RNG.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 64), (64, 300)))
    exact, *samples = sample_output(make_interpreter("y = MatMul(x, w)", w=w), x)
    assert exact.is_exact and all(sample is exact for sample in samples)
    np.testing.assert_array_equal(exact.data, x @ w)


def test_matrix_is_not_converted_whole(monkeypatch):
    lower_limits(monkeypatch, 1 << 16)
    x, w = (RNG.standard_normal(shape, np.float32) for shape in ((1, 1000), (1000, 1000)))
    interpreter = make_interpreter("y = MatMul(x, w)", w=w)
    tracemalloc.start()
    sample_output(interpreter, x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * w.nbytes
