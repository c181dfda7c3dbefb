"""The generated suites detect faults that the official suites miss."""

import random

import numpy as np
import onnx
import pytest

import onnx_matrix
from onnx_matrix.cases.content import CaseData, ModelFile
from onnx_matrix.cases.pack import read_packed
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.comparison.outputs import compare_outputs
from onnx_matrix.protocol.operators import list_operator_versions
from onnx_matrix.runner.classifier import classify_comparison

pytestmark = pytest.mark.slow


def test_opsets_suite_covers_95_percent_of_operator_versions():
    cases = select_cases(Selection(suites=("opsets",))).cases
    tested = {(case.metadata.subject, case.metadata.ops[case.metadata.subject]) for case in cases}
    usable = {
        (f"{domain}.{op}".lstrip("."), version) for domain, op, version in list_operator_versions()
    }
    assert len(usable) == 607 and len(usable & tested) >= 0.95 * 607


def test_softmax_11_case_uses_opset_11_semantics():
    cases = select_cases(
        Selection(suites=("opsets",), include=("test_Softmax_11_softmax_axis_0",))
    ).cases
    (data_set,) = read_packed(cases[0].source).data_sets
    assert data_set.outputs[0].sum() == pytest.approx(1)


def test_symbolic_case_has_data_sets_of_two_sizes():
    (case,) = select_cases(Selection(suites=("forms",), include=("test_add_symbolic",))).cases
    assert [data_set.inputs[1].shape for data_set in read_packed(case.source).data_sets] == [
        (3, 4, 5),
        (4, 4, 5),
    ]


@pytest.mark.longest
@pytest.mark.parametrize(
    ("case", "affected_release", "fixed_release"),
    [
        ("fusions/test_transpose_01_gemm", "1.29.0", "1.30.0"),
        ("fusions/test_pad_zeros_average", "1.20.1", "1.21.0"),
        ("fusions/test_relu_then_clip_float64", "1.32.0", None),
        ("edges/test_Sign_int64_limits", "1.31.1", "1.32.0"),
        ("edges/test_MatMul_0x5_5", "1.31.1", "1.32.0"),
        ("edges/test_Pad_4_m4", "1.23.2", "1.24.1"),
    ],
)
def test_known_bug_fails_on_affected_release_and_passes_on_fixed(
    tmp_path, case, affected_release, fixed_release
):
    def run_release(release):
        suite = case.partition("/")[0]
        record = onnx_matrix.run(
            f"ort-cpu@{release}", suites=suite, include=f"^{case}$", out=tmp_path
        )
        return record.results[0].outcome

    assert run_release(affected_release) in ("mismatch", "error")
    assert not fixed_release or run_release(fixed_release) == "pass"


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "transformer"])
def test_network_output_depends_on_each_layer(name):
    (case,) = select_cases(Selection(suites=("networks",), include=(f"test_{name}$",))).cases
    source, output_names, (data_set, *_), _ = read_packed(case.source)
    model = (
        onnx.load(source.path) if isinstance(source, ModelFile) else onnx.load_from_string(source)
    )
    backend = onnx_matrix.backend("ort-cpu")

    def compute_outcome(actual=None):
        actual = actual or list(backend.run_model(model, data_set.inputs))
        return classify_comparison(
            compare_outputs([actual], case, CaseData(source, output_names, [data_set]))
        )

    assert compute_outcome() == "pass"
    assert (
        compute_outcome([np.full_like(data_set.outputs[0], data_set.outputs[0].mean())])
        == "mismatch"
    )
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    weight_names = [
        node.input[1] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")
    ]
    for weight_name in random.Random(0).sample(
        [name for name in weight_names if name in weights], 10
    ):
        original_bytes = weights[weight_name].raw_data
        weights[weight_name].raw_data = (
            np.frombuffer(original_bytes, np.float32) * np.float32(1.05)
        ).tobytes()
        assert compute_outcome() == "mismatch", weight_name
        weights[weight_name].raw_data = original_bytes


@pytest.mark.longest
@pytest.mark.parametrize(
    ("pattern", "affected_release", "fixed_release"),
    [
        ("^ml/test_TreeEnsembleClassifier_1[257]$", "1.26.0", "1.25.1"),
        ("^contrib/test_SkipSimplifiedLayerNormalization_float16", "1.20.0", "1.21.0"),
        ("^coverage/test_decoder_attention_repeat_step", "1.21.0", "1.26.0"),
        ("^coverage/test_qdq_Softmax_int8_calibrated", "1.26.0", "1.32.0"),
        ("^coverage/test_qdq_Resize_uint8_shared", "1.26.0", "1.32.0"),
        ("^coverage/test_qdq_Conv_int8_float_bias", "1.21.0", "1.26.0"),
        ("^coverage/test_SplitToSequence_string", "1.17.1", "1.20.0"),
    ],
)
def test_frozen_family_exposes_a_public_bug(tmp_path, pattern, affected_release, fixed_release):
    def run_release(release):
        record = onnx_matrix.run(f"ort-cpu@{release}", suites="all", include=pattern, out=tmp_path)
        return {result.outcome for result in record.results}

    assert run_release(affected_release) & {"mismatch", "error"}
    assert run_release(fixed_release) == {"pass"}


def test_contrib_suite_runs_only_on_a_backend_with_its_domain(tmp_path):
    def run_backend(name):
        record = onnx_matrix.run(name, suites="contrib", include="test_BiasGelu_0$", out=tmp_path)
        (result,) = record.results
        return result.outcome, result.surprise

    assert run_backend("ort-cpu") == ("pass", False)
    assert run_backend("reference") == ("skipped", False)
