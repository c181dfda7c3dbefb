"""Tests of the confidence interval of a ratio."""

import math
import random

from onnx_matrix.performance.intervals import estimate_ratio


def test_confidence_interval_covers_the_true_ratio():
    rng = random.Random(0)
    samples = (
        [1.1 * math.exp(rng.gauss(0, 0.03)) for _ in range(rng.randint(3, 9))] for _ in range(2000)
    )
    assert (
        sum(
            not ratio.low <= 1.1 <= ratio.high
            for ratio in (estimate_ratio(item, 0) for item in samples)
        )
        < 35
    )
