"""Tests of the statistical checks on the outputs of random operators."""

import numpy as np
import pytest
from output_comparison import compare_graph_outputs
from support import configure_faulty_ort

from onnx_matrix.records.result import Outcome

SHAPE = (256, 512)
PROBABILITIES = np.resize(np.float32([0, 0.1, 0.4, 0.9, 1]), SHAPE)
RANDOM_NODES = {
    "normal": "RandomNormalLike<mean = 1.0, scale = 2.0>(x)",
    "uniform": "RandomUniformLike<low = -1.0, high = 3.0>(x)",
    "bernoulli": "Bernoulli(x)",
}
CORRECT_SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(1, 2, shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 3, shape),
    "bernoulli": lambda rng, shape: rng.random(shape) < np.resize(PROBABILITIES, shape),
}


def compare_sample(kind, sample, dtype=np.float32):
    """Return the outcome of `sample` as the output of the random operator `kind`."""
    declared = f"{'float16' if dtype is np.float16 else 'float'}{list(sample.shape)}"
    graph = f"({declared} x) => ({declared} y) {{ y = {RANDOM_NODES[kind]} }}"
    x = np.resize(PROBABILITIES, sample.shape).astype(dtype)
    return compare_graph_outputs(graph, [x], [x], [sample.astype(dtype)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", CORRECT_SAMPLERS)
def test_correct_sample_passes_if_large_and_is_unverified_if_small(kind, dtype):
    for seed in range(30):
        sample = CORRECT_SAMPLERS[kind](np.random.default_rng(seed), (1 + seed % 3, 3 * seed + 1))
        assert compare_sample(kind, sample, dtype) is Outcome.UNVERIFIED
    assert (
        compare_sample(kind, CORRECT_SAMPLERS[kind](np.random.default_rng(0), SHAPE), dtype)
        is Outcome.PASS
    )


@pytest.mark.parametrize(
    ("kind", "draw"),
    [
        ("normal", lambda rng: np.ones(SHAPE)),
        ("normal", lambda rng: rng.normal(1, 2.2, SHAPE)),
        ("normal", lambda rng: rng.uniform(-2.46, 4.46, SHAPE)),
        ("normal", lambda rng: np.tile(rng.normal(1, 2, (128, 512)), (2, 1))),
        ("normal", lambda rng: rng.normal(1, 2, (256, 256)).repeat(2, 1)),
        ("normal", lambda rng: np.resize(rng.normal(1, 2, 43691), SHAPE)),
        ("uniform", lambda rng: rng.uniform(-1, 3, (32768, 1, 2)).repeat(2, 1)),
        ("uniform", lambda rng: np.linspace(-1, 3, 256 * 512).reshape(SHAPE)),
        ("uniform", lambda rng: rng.uniform(0, 1, SHAPE)),
        ("bernoulli", lambda rng: PROBABILITIES > 0.5),
        ("bernoulli", lambda rng: rng.random(SHAPE) < PROBABILITIES**1.2),
    ],
)
def test_wrong_distribution_is_a_mismatch(kind, draw):
    assert compare_sample(kind, draw(np.random.default_rng(1))) is Outcome.MISMATCH


def test_bernoulli_inverted_as_in_its_function_body_is_unverified():
    sample = np.random.default_rng(2).random(SHAPE) > PROBABILITIES
    assert compare_sample("bernoulli", sample) is Outcome.UNVERIFIED


@pytest.mark.slow
def test_random_operators_that_return_zeros_do_not_qualify(project):
    configure_faulty_ort(project, zeros={"output": "0 * y"})
    selection = ["--suite=opsets", "--include=_(1|7|13|15)_distribution"]
    project("qualify", "--baseline=ort-cpu", "--candidate=zeros", *selection, status=1)
    outcomes = project.read_outcomes("ort-cpu", "reports/qualification")
    assert list(outcomes.values()).count("pass") >= 6
    assert set(project.read_outcomes("zeros", "reports/qualification").values()) == {"mismatch"}
