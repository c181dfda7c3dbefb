"""`onnx_matrix.backend`: a backend in its own environment, behind onnx's backend interface."""

import unittest

import numpy as np
import onnx.backend.base
import pytest
from sample_models import A, B, make_model
from support import get_fake_adapter

import onnx_matrix


def test_isolated_backend_runs_several_prepared_models():
    backend = onnx_matrix.backend("ort-cpu")
    subtract = backend.prepare(make_model())
    double = backend.prepare(
        make_model("(float[1, 2] x) => (float[1, 2] y) { y = Add(x, x) }"), "CPU"
    )

    assert issubclass(backend, onnx.backend.base.Backend)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    np.testing.assert_equal(subtract.run({"b": B, "a": A})["y"], B - A)
    np.testing.assert_equal(double.run(A)[0], 2 * A)
    with pytest.raises(onnx_matrix.BackendError, match="error at run"):
        subtract.run([A.astype(int), B])
    np.testing.assert_equal(subtract.run([A, B])[0], B - A)
    for inputs in ({"a": A}, {"a": A, "b": B, "weight": A}):
        with pytest.raises(ValueError, match=r"must have the names \['a', 'b'\]"):
            subtract.run(inputs)
    with pytest.raises(unittest.SkipTest):
        backend.prepare(make_model(opset=99))


def test_crash_raises_backend_error_and_restarts_worker():
    prepared = onnx_matrix.backend(get_fake_adapter("Segfaults")).prepare(make_model())
    for _ in range(2):
        with pytest.raises(onnx_matrix.BackendError, match="SIGSEGV"):
            prepared.run([A, B])


@pytest.mark.longest
@pytest.mark.slow
def test_isolated_backend_passes_onnx_backend_test():
    import onnx.backend.test

    suite = onnx.backend.test.BackendTest(onnx_matrix.backend("onnx-tf"))
    test_result = unittest.TestResult()
    suite.include("^test_(abs|clip_example|acos)_cpu$").test_suite.run(test_result)
    assert test_result.wasSuccessful() and test_result.testsRun - len(test_result.skipped) == 2
