"""Computes a model's `Timing`, and its ratios to a baseline, from the rounds that were measured."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.decoders.calls import Call
from onnx_matrix.performance.intervals import estimate_ratio
from onnx_matrix.protocol.messages import TimingSample
from onnx_matrix.records.result import Ratio, Timing

MIN_ROUNDS = 3  # With fewer, a ratio comes from the samples of the first round.
# The relative error, in time and in memory, of one pair of processes and of many pairs.
_SINGLE_ROUND_BIAS, _MULTI_ROUND_BIAS = 0.04, 0.005
_MIN_LEAK_BYTES = 1 << 15  # For each sample.


class Round(NamedTuple):
    """The measurements of one model in one worker process."""

    load_seconds: float
    first_call_seconds: float
    threads: int
    uses_gpu: bool
    samples: list[TimingSample]
    first_call: Call | None  # Of the timed sequence, if there is one.


def compute_timing(
    rounds: list[Round],
    baseline_rounds: list[Round],
    baseline_label: str,
    backends: Sequence[Backend],
) -> Timing:
    """Return the statistics of `rounds`, with ratios to `baseline_rounds` if there are any.

    `backends` are those of both sides.
    """
    samples = [sample for target_round in rounds for sample in target_round.samples]
    durations = np.concatenate([sample.durations for sample in samples])
    # An arena grows in a few steps and then stops. A leak grows in most samples.
    is_leak = (
        statistics.median(sample.resident_after - sample.resident_before for sample in samples)
        >= _MIN_LEAK_BYTES
    )
    timing = Timing(
        threads=rounds[0].threads,
        calls=durations.size,
        load=statistics.median(target_round.load_seconds for target_round in rounds),
        first_call=float(
            statistics.median(target_round.first_call_seconds for target_round in rounds)
        ),
        median=float(np.median(durations)),
        p95=float(np.percentile(durations, 95)),
        peak_memory=int(
            statistics.median(target_round.samples[-1].max_peak for target_round in rounds)
        ),
        leak=sum(sample.resident_after - sample.resident_before for sample in samples)
        // durations.size
        if is_leak
        else 0,
    )
    timing = _add_token_rates(timing, rounds[0].first_call, samples)
    if not baseline_rounds:
        return timing
    pairs = list(zip(rounds, baseline_rounds, strict=True))
    ratios_by_round = [
        [
            float(np.median(sample.durations) / np.median(baseline_sample.durations))
            for sample, baseline_sample in zip(
                target_round.samples, baseline_round.samples, strict=True
            )
        ]
        for target_round, baseline_round in pairs
    ]
    last_samples = [
        (target_round.samples[-1], baseline_round.samples[-1])
        for target_round, baseline_round in pairs
    ]
    if len(pairs) < MIN_ROUNDS:
        slowdown = estimate_ratio(ratios_by_round[0], _SINGLE_ROUND_BIAS)
        growth = _compute_memory_ratio(last_samples[:1], _SINGLE_ROUND_BIAS)
    else:
        slowdown = estimate_ratio([*map(statistics.median, ratios_by_round)], _MULTI_ROUND_BIAS)
        growth = _compute_memory_ratio(last_samples, _MULTI_ROUND_BIAS)
    # A GPU's memory is not resident, and a program's would be diluted by the worker's.
    is_unmeasured = any(
        target_round.uses_gpu for target_round in (*rounds, *baseline_rounds)
    ) or any(backend.command or backend.device != "CPU" for backend in backends)
    return replace(
        timing,
        beside=baseline_label,
        slowdown=slowdown,
        memory_growth=None if is_unmeasured else growth,
    )


def _add_token_rates(
    timing: Timing, first_call: Call | None, samples: list[TimingSample]
) -> Timing:
    """Return `timing` with the medians of the prompt and of the steps, if it is a decoder's."""
    if not first_call or not first_call.length:
        return timing
    durations = np.concatenate([sample.call_durations for sample in samples])
    if not first_call.step:
        first_token, durations = float(np.median(durations[:, 0])), durations[:, 1:]
        timing = replace(timing, prompt_tokens=first_call.length, first_token=first_token)
    rate = first_call.batch_size / float(np.median(durations)) if durations.size else 0
    return replace(timing, tokens_per_second=rate)


def _compute_memory_ratio(
    sample_pairs: list[tuple[TimingSample, TimingSample]], bias: float
) -> Ratio:
    """Return the ratio of peak memory in (target, baseline) `sample_pairs`, over both bounds."""
    return Ratio(
        estimate_ratio(
            [sample.max_peak / baseline.max_peak for sample, baseline in sample_pairs], bias
        ).value,
        estimate_ratio(
            [sample.min_peak / baseline.max_peak for sample, baseline in sample_pairs], bias
        ).low,
        estimate_ratio(
            [sample.max_peak / baseline.min_peak for sample, baseline in sample_pairs], bias
        ).high,
    )
