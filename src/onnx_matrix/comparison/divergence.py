"""Measures how far a decoder's distributions of the next token are from the expected ones.

These figures are for reports. They decide no outcome.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_matrix.cases.content import Array, CaseData, DataSet, Outputs
from onnx_matrix.cases.decoders.calls import Call
from onnx_matrix.comparison.tensors import round_error
from onnx_matrix.comparison.tolerance import is_inexact, widen_tensor
from onnx_matrix.records.result import UNBOUNDED, Divergence, Ratio, TokenSeries

_NORMAL_QUANTILE = 2.576  # For 99%, two-sided.
_MAX_SERIES_LENGTH = 128


class CallLogits(NamedTuple):
    """The logits of one call, by row, position and token. They may cover only its last position."""

    data_set_index: int
    call: Call
    values: Array

    @property
    def positions(self) -> range:
        end = self.call.start + self.call.length
        return range(end - self.values.shape[1], end)


def measure_divergence(outputs: Outputs, content: CaseData) -> Divergence | None:
    """Return the divergence of `outputs` from the expected ones, or None if they have no logits."""
    expected_outputs = [data.outputs or [] for data in content.data_sets]
    expected_logits = {
        x.data_set_index: x for x in iterate_logits(expected_outputs, content.data_sets)
    }
    actual_logits = list(iterate_logits(outputs, content.data_sets))
    divergences, matches, greedy_calls = list[float](), list[bool](), []
    by_mode = defaultdict[str, dict[int, float]](dict)
    for actual in actual_logits:
        expected, call = expected_logits.get(actual.data_set_index), actual.call
        if not expected or expected.values.shape != actual.values.shape:
            return None
        values = compute_kl_divergence(expected.values, actual.values)
        expected_tokens, actual_tokens = (_find_top_tokens(x.values) for x in (expected, actual))
        is_same = expected_tokens == actual_tokens
        mask = call.get_mask(call.logits or 0)
        is_valid = np.ones_like(is_same) if mask is None else mask[:, -is_same.shape[1] :]
        if is_valid.shape != is_same.shape:
            return None
        divergences += values[is_valid].tolist()
        matches += is_same[is_valid].tolist()
        by_mode[call.mode] |= zip(actual.positions, (values * is_valid).max(0), strict=True)
        if call.is_greedy:
            greedy_calls.append((call, int(expected_tokens[0, -1]), bool(is_same[0, -1])))
    if not divergences:
        return None
    greedy_matches = _follow_greedy_calls(greedy_calls)
    stepping = [
        float(compute_kl_divergence(prompt.values[:, in_prompt], later.values[:, in_later]).max())
        for prompt, in_prompt, later, in_later in pair_with_long_prompt(actual_logits)
    ]
    return Divergence(
        tokens=len(divergences),
        kl=_estimate_mean(divergences),
        max_kl=round_error(max(divergences)),
        top1=_estimate_proportion(sum(matches), len(matches)),
        greedy_tokens=len(greedy_matches),
        greedy_difference=greedy_matches.index(False) + 1 if False in greedy_matches else None,
        stepping_kl=round_error(max(stepping)) if stepping else None,
        series=tuple(_make_series(mode, values) for mode, values in by_mode.items()),
    )


def iterate_logits(outputs: Outputs, data_sets: Sequence[DataSet]) -> Iterator[CallLogits]:
    """Yield the logits in `outputs` for each of `data_sets` that is a decoder's call."""
    for index, (values, data) in enumerate(zip(outputs, data_sets, strict=True)):
        if (call := data.call) and call.logits is not None and call.logits < len(values):
            logits = values[call.logits]
            if isinstance(logits, np.ndarray) and is_inexact(logits) and logits.size:
                logits = logits[:, None] if logits.ndim == 2 else logits
                if logits.ndim == 3 and logits.shape[1] <= call.length:
                    yield CallLogits(index, call, logits)


def pair_with_long_prompt(
    all_logits: Sequence[CallLogits],
) -> Iterator[tuple[CallLogits, slice, CallLogits, slice]]:
    """Yield the longest prompt and each other call on its text, with their common positions."""
    shared = [item for item in all_logits if item.call.has_shared_text]
    prompts = [item for item in shared if not item.call.links.fed_inputs]
    prompt = max(prompts, key=lambda item: item.call.length, default=None)
    for other in shared:
        if prompt and other is not prompt and other.values.shape[::2] == prompt.values.shape[::2]:
            first, second = prompt.positions, other.positions
            start, stop = max(first.start, second.start), min(first.stop, second.stop)
            if start < stop:
                in_prompt, in_other = (slice(start - x[0], stop - x[0]) for x in (first, second))
                yield prompt, in_prompt, other, in_other


def compute_kl_divergence(expected: Array, actual: Array) -> Array:
    """Return KL(expected, actual) in nats along the last axis of two tensors of logits.

    It is UNBOUNDED where it is infinite or NaN.
    """
    with np.errstate(all="ignore"):
        expected_logs, actual_logs = map(_compute_log_softmax, (expected, actual))
        probabilities = np.exp(expected_logs)
        terms = np.where(probabilities == 0, 0, probabilities * (expected_logs - actual_logs))
        return np.asarray(np.nan_to_num(terms.sum(-1), nan=UNBOUNDED).clip(0, UNBOUNDED))


def _compute_log_softmax(logits: Array) -> Array:
    values = widen_tensor(logits).real
    values -= values.max(-1, keepdims=True)
    return np.asarray(values - np.log(np.exp(values).sum(-1, keepdims=True)))


def _find_top_tokens(logits: Array) -> Array:
    """Return the index of the largest of each row of `logits`, or -1 if the row has a NaN."""
    values = logits.real.astype(np.promote_types(logits.real.dtype, np.float32), copy=False)
    return np.asarray(np.where(np.isnan(values).any(-1), -1, values.argmax(-1)))


def _follow_greedy_calls(calls: list[tuple[Call, int, bool]]) -> list[bool]:
    """Return whether each generated token agrees, for as long as the forced tokens are greedy.

    Each of `calls` has its expected top token, and whether the actual one is the same.
    """
    matches, previous_token = [], None
    for call, token, is_same in calls:
        if previous_token not in (None, call.first_token):
            break
        matches.append(is_same)
        previous_token = token
    return matches


def _estimate_mean(values: list[float]) -> Ratio:
    """Return the mean of the non-negative `values`, and its interval if they are independent."""
    mean = float(np.mean(values))
    margin = _NORMAL_QUANTILE * float(np.std(values)) / math.sqrt(max(1, len(values) - 1))
    return Ratio(*map(round_error, (mean, max(0, mean - margin), mean + margin)))


def _estimate_proportion(count: int, total: int) -> Ratio:
    """Return `count` / `total` with Wilson's interval."""
    proportion, weight = count / total, _NORMAL_QUANTILE**2 / total
    center = (proportion + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return Ratio(*(round(abs(x), 4) for x in (proportion, center - margin, center + margin)))


def _make_series(mode: str, by_position: dict[int, float]) -> TokenSeries:
    """Return the series of `mode`. A long one has the largest of each few consecutive values."""
    positions, values = list(by_position), list(by_position.values())
    stride = math.ceil(len(values) / _MAX_SERIES_LENGTH)
    maxima = (max(values[start : start + stride]) for start in range(0, len(values), stride))
    return TokenSeries(mode, tuple(positions[::stride]), tuple(round_error(x, 2) for x in maxima))
