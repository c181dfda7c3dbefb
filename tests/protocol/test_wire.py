"""Any ONNX value is unchanged by a round trip to a real worker."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import DTYPES, make_comparable, tensors, values
from support import FAKES_DIRECTORY

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.session import Session
from onnx_matrix.protocol import wire

WORKER_REQUIREMENTS = {"host": (), "old": ("onnx==1.14.1", "numpy==1.26.4")}


@pytest.fixture(scope="module", params=WORKER_REQUIREMENTS)
def round_trip(request):
    """A function that sends values to an echo worker and returns its reply."""
    requirements = WORKER_REQUIREMENTS[request.param]
    worker = Worker(
        Backend(
            name="echo",
            adapter=str(FAKES_DIRECTORY / "echo.py"),
            requirements=requirements,
        )
    )
    packages = worker.wait_until_ready().packages
    assert all(packages[pin.split("==")[0]] == pin.split("==")[1] for pin in requirements)

    session = Session(worker, Case(id="", suite=""), b"")
    session.prepare_model()
    yield session.run_model
    worker.stop_process()


@given(st.lists(values, max_size=3))
def test_any_value_survives_round_trip(round_trip, inputs):
    assert make_comparable(round_trip(inputs)) == make_comparable(inputs)


@settings(max_examples=5)
@given(st.tuples(*(tensors(dtype, min_side=1) for dtype in DTYPES)).map(list))
def test_every_element_type_survives_round_trip(round_trip, inputs):
    assert make_comparable(round_trip(inputs)) == make_comparable(inputs)


def test_tensor_larger_than_pipe_buffer_survives_round_trip(round_trip):
    inputs = [np.arange(3_000_000).reshape(1000, -1).T]
    assert make_comparable(round_trip(inputs)) == make_comparable(inputs)


@given(values, values)
def test_values_are_identical_if_their_frames_are(value, other):
    assert wire.is_identical(value, wire.decode(wire.encode(None, value))[1])
    assert wire.is_identical(value, other) == (wire.encode(None, value) == wire.encode(None, other))


def test_large_tensors_differ_in_any_bit_and_not_by_their_layout():
    x = np.zeros((300, 301), np.float32)
    assert wire.is_identical(x, np.asfortranarray(x)) and not wire.is_identical(x, x.T)
    for index in (0, x.size // 2, x.size - 1):
        other = x.copy()
        other.flat[index] = -0.0
        assert not wire.is_identical(x, other)
