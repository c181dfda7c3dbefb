"""Tests of the rule that tells a fault from rounding, given samples of that rounding."""

import numpy as np
import pytest
from output_comparison import get_model_outcome
from sample_models import make_model

from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.comparison.noise_estimation import Quantization

SHAPES = [(), (2,), (1, 10), (50, 3), (3, 7, 384), (2, 8, 9, 9)]


def draw_outputs(seed, shape, add_error):
    """Return an exact tensor, a correct answer, and samples, each from `add_error(exact, rng)`."""
    rng = np.random.default_rng(seed)
    exact = 3 + rng.standard_normal(shape)
    actual, *samples = (np.asarray(add_error(exact, rng)) for _ in range(9))
    return np.asarray(exact, np.float32), actual, samples


def add_independent_error(exact, rng, size=1e-5):
    return exact + size * rng.standard_normal(np.shape(exact))


def add_shared_error(exact, rng):
    return exact * (1 + 1e-5 * rng.standard_normal())


def add_uneven_error(exact, rng):
    """Return `exact` with errors whose size varies by element, and not by row or column."""
    return add_independent_error(exact, rng, 1e-5 * np.exp(2 * np.sin(1000 * exact)))


@pytest.mark.parametrize("add_error", [add_independent_error, add_shared_error, add_uneven_error])
@pytest.mark.parametrize("shape", SHAPES)
def test_errors_like_the_samples_never_mismatch_and_nearly_always_pass(shape, add_error):
    trials = (draw_outputs(seed, shape, add_error) for seed in range(40))
    outcomes = [get_model_outcome(actual, exact, samples) for exact, actual, samples in trials]
    assert "mismatch" not in outcomes and outcomes.count("pass") >= 36


@pytest.mark.parametrize("size", [100, 10_000, 1_000_000])
def test_verdicts_do_not_depend_on_the_amount_of_data(size):
    exact, actual, samples = draw_outputs(0, (size,), add_independent_error)
    outcomes = [get_model_outcome(exact + n * (actual - exact), exact, samples) for n in (1, 3, 9)]
    assert outcomes == ["pass", "unverified", "mismatch"]


@pytest.mark.parametrize("index", [np.s_[1, 2, 3], np.s_[..., 5], np.s_[:, -1]])
def test_one_wrong_element_or_slice_is_a_mismatch(index):
    exact, actual, samples = draw_outputs(0, (8, 30, 384), add_independent_error)
    actual[index] += 1e-3 if np.ndim(actual[index]) == 0 else 1e-4
    assert get_model_outcome(actual, exact, samples) == "mismatch"


@pytest.mark.parametrize("mask_value", [-100, -1e4, -3e38])
def test_large_mask_values_do_not_widen_the_tolerance(mask_value):
    pass_count = 0
    for seed, masked_fraction in enumerate([0.1, 0.5, 0.95] * 20):
        rng = np.random.default_rng(seed)
        logits, is_masked = rng.standard_normal((4, 100)), rng.random((4, 100)) < masked_fraction
        exact = (logits + mask_value * is_masked).astype(np.float32)
        actual, *samples = (exact + 1e-6 * rng.standard_normal(exact.shape) for _ in range(9))
        pass_count += get_model_outcome(actual, exact, samples) == "pass"
        assert get_model_outcome(actual + 1e-3 * logits, exact, samples) == "mismatch"
    assert pass_count >= 57  # The false-alarm rate of the pass limit is 1%.


@pytest.mark.parametrize("shape", SHAPES[2:])
def test_value_that_relu_zeroes_in_every_sample_may_be_slightly_positive(shape):
    for seed in range(30):
        exact, actual, samples = draw_outputs(seed, shape, add_independent_error)
        threshold = np.sort(exact, None)[exact.size // 2] + 1.5e-5
        exact, actual, *samples = (np.maximum(x - threshold, 0) for x in (exact, actual, *samples))
        assert get_model_outcome(actual, exact, samples) != "mismatch"


@pytest.mark.parametrize(
    ("gain", "bias", "outcome"), [(1, 0, "pass"), (1.1, 0, "mismatch"), (1, 0.1, "mismatch")]
)
def test_gain_or_bias_below_the_quantization_noise_is_a_mismatch(gain, bias, outcome):
    exact, actual, samples = draw_outputs(
        0, (200, 100), lambda x, rng: add_independent_error(x, rng, 0.1)
    )
    actual = gain * (actual - 3) + 3 + bias
    assert get_model_outcome(actual, exact, samples, Quantization.PROPAGATED) == outcome


def test_first_quantization_may_differ_only_near_ties():
    rng = np.random.default_rng(0)
    steps = rng.uniform(10, 200, 1000)
    exact = np.rint(steps).astype(np.uint8)
    samples = [np.rint(steps + (rng.permutation(2)[0] - 0.5) / 4) for _ in range(8)]
    answers = (np.rint(steps + rng.uniform(-0.01, 0.01, 1000)), np.floor(steps))
    outcomes = [get_model_outcome(y, exact, samples, Quantization.FIRST) for y in answers]
    assert outcomes == ["pass", "mismatch"]


def test_output_that_is_all_noise_is_unverified():
    exact, actual, samples = draw_outputs(
        0, (100,), lambda x, rng: add_independent_error(x, rng, 2)
    )
    assert get_model_outcome(actual, exact, samples) == "unverified"


def test_label_may_differ_only_where_a_sample_does():
    exact = np.arange(10)
    samples = [exact] * 7 + [np.where(exact == 4, 5, exact)]
    for index, label, outcome in ((4, 5, "pass"), (4, 9, "unverified"), (3, 5, "mismatch")):
        assert get_model_outcome(np.where(exact == index, label, exact), exact, samples) == outcome


def test_value_that_overflows_in_the_samples_passes_only_if_it_is_right():
    exact, actual, samples = draw_outputs(0, (100,), add_independent_error)
    samples[0][7] = np.inf
    assert get_model_outcome(actual, exact, samples) == "pass"
    actual[7] = np.nan
    assert get_model_outcome(actual, exact, samples) == "unverified"


def test_float64_output_gets_its_own_precision_at_any_magnitude():
    exact = np.repeat([1e200, 1.0, 1e-200], 50) * np.tile(np.linspace(1, 2, 50), 3)
    assert get_model_outcome(exact * (1 + 1e-16), exact, []) == "pass"
    for index in (0, 50, 100):
        actual = exact * (1 + 1e-12 * (np.arange(150) == index))
        assert get_model_outcome(actual, exact, []) == "mismatch"


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-6), ("float16", 2e-3)])
def test_assumed_noise_accepts_rounding_and_rejects_a_gain(precision, error):
    exact, actual, _ = draw_outputs(0, (1000,), lambda x, rng: add_independent_error(x, rng, error))
    assert get_model_outcome(actual, exact, precision=precision) == "pass"
    assert get_model_outcome(exact * (1 + 200 * error), exact, precision=precision) == "mismatch"


@pytest.mark.parametrize(
    ("nodes", "precision", "is_quantized"),
    [
        ("y = Neg(x)", "float32", False),
        ("a = Relu(x) h = Cast<to = 10>(a) y = Cast<to = 1>(h)", "float16", False),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "float32", True),
        ("q, s, z = DynamicQuantizeLinear(x) y = Neg(x)", "float32", False),
    ],
)
def test_output_precision_depends_only_on_upstream_nodes(nodes, precision, is_quantized):
    rule = infer_output_rules(make_model(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))["y"]
    assert (rule.precision, rule.is_quantized) == (precision, is_quantized)
