"""Generated inputs: their values, shapes and memory use."""

import sys

import pytest
from sample_models import generate_inputs, make_model

from onnx_matrix.cases.models.inputs import InputGenerator
from onnx_matrix.protocol import wire

PEAK_MEMORY_SOURCE = """
import re, sys
from onnx_matrix.cli import main
main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_chunked_sampling_matches_stored_digests():
    """Records of 0.5.0, which drew each tensor in one call, hold digests of these values."""
    inputs = "float[2, 3, 120, 101] x, uint8[70001] b, int64[3, 9] mask, string[3] s"
    model = make_model(f"({inputs}) => (float y) {{ y = Neg(x) }}")
    digests = [
        wire.hash_frame(None, data_sets).hexdigest()[:6]
        for data_sets, *_ in InputGenerator(model, {}, {}).iterate_candidates()
    ]
    assert digests[:4] == ["d00804", "bce7a1", "87d4ed", "de6c1b"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("element", ["float", "uint8"])
def test_host_memory_is_near_the_size_of_generated_inputs(project, element):
    input_kilobytes = 40_000

    def measure_peak_kilobytes(kilobytes):
        shape = [kilobytes, 1024 // (4 if element == "float" else 1)]
        signature = f"({element}{shape} x) => ({element}[1, ?] y)"
        graph = signature + " <int64[1] i = {0}> { y = Gather(x, i) }"
        project.write("net.onnx", make_model(graph).SerializeToString())
        command = [sys.executable, "-c", PEAK_MEMORY_SOURCE]
        output = project("run", "ort-cpu", "--cases=net.onnx", command=command).text
        assert project.read_outcomes() == {"net": "pass"}
        return int(output.split()[-1])

    # Three data sets, the copy of one that is being sent, and two of floats in float64.
    max_factor = 8.5 if element == "float" else 4.5
    assert (
        measure_peak_kilobytes(input_kilobytes) - measure_peak_kilobytes(1)
        < max_factor * input_kilobytes
    )


def test_decoder_inputs_include_single_token_step_and_keep_zero_size():
    model = make_model("""(int64[batch, sequence] ids, int64[batch, kv] attention_mask,
        float[batch, 2, past_sequence, 4] past_key, float[0] nothing)
        => (float[0] y) { y = Neg(nothing) }""")
    data_sets = generate_inputs(model).input_sets
    for ids, mask, past, empty_input in data_sets:
        assert mask.shape[1] == ids.shape[1] + past.shape[2] and empty_input.shape == (0,)
    assert data_sets[-1][0].shape == (1, 1) and data_sets[-1][2].shape[2] > 1


@pytest.mark.slow
def test_model_that_takes_only_a_batch_of_one_runs_on_that(project):
    graph = "(float[b, 8] x) => (float[b, 8] y) <int64[2] s = {1, 8}> { y = Reshape(x, s) }"
    project.write("net.onnx", make_model(graph).SerializeToString())
    text = project("run", "ort-cpu", "--cases=net.onnx", status=0).text
    assert "not covered: b=2 (the model rejects it)" in text
    project("run", "ort-cpu", "--cases=net.onnx", "--shape=b=2", status=1)
