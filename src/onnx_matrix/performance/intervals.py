"""Confidence intervals for a ratio, from repeated measurements."""

import math
import statistics
from collections.abc import Sequence

from onnx_matrix.records.result import Ratio

# Student's t for 99%, two-sided, by the degrees of freedom from 1.
_T_QUANTILES = (
    63.7,
    9.92,
    5.84,
    4.6,
    4.03,
    3.71,
    3.5,
    3.36,
    3.25,
    3.17,
    3.11,
    3.05,
    3.01,
    2.98,
    2.95,
)


def estimate_ratio(ratios: Sequence[float], bias: float) -> Ratio:
    """Return the geometric mean of `ratios` with its 99% confidence interval.

    `bias` widens the interval. It is a relative error that all the samples may share, which their
    variance cannot show.
    """
    logs = [math.log(ratio) for ratio in ratios]
    centre, half_width = statistics.fmean(logs), bias
    if len(logs) > 1:
        half_width += (
            _T_QUANTILES[min(len(logs) - 1, len(_T_QUANTILES)) - 1]
            * statistics.stdev(logs)
            / math.sqrt(len(logs))
        )
    return Ratio(
        *(
            float(f"{math.exp(min(50, centre + offset)):.4g}")
            for offset in (0, -half_width, half_width)
        )
    )


def is_conclusive(ratio: Ratio, limit: float | None, max_width: float) -> bool:
    """Return whether the interval of `ratio` excludes `limit`.

    Without a `limit`, return whether its relative width is at most `max_width`.
    """
    return (
        not ratio.low <= limit < ratio.high if limit else ratio.high <= ratio.low * (1 + max_width)
    )
