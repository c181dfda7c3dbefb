"""The divergence between two decoders' logits."""

import math

import msgspec
import numpy as np
import pytest

from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.decoders.calls import Call, Padding
from onnx_matrix.comparison.divergence import compute_kl_divergence, measure_divergence
from onnx_matrix.records.result import UNBOUNDED

LIKELY, UNLIKELY = np.log(np.float32([0.75, 0.25])), np.log(np.float32([0.25, 0.75]))


def measure_calls(calls, expected, actual):
    data_sets = [DataSet([], [x], {}, call=call) for call, x in zip(calls, expected, strict=True)]
    return measure_divergence([[x] for x in actual], CaseData(b"", ["logits"], data_sets))


def make_steps(tokens):
    return [
        Call(mode="m", start=index, length=1, logits=0, is_greedy=True, first_token=token)
        for index, token in enumerate(tokens)
    ]


def test_kl_divergence_of_known_distributions():
    assert compute_kl_divergence(LIKELY, UNLIKELY + 5) == pytest.approx(math.log(3) / 2, 1e-5)
    assert compute_kl_divergence(np.array([0, -np.inf]), np.array([0, -np.inf])) == 0
    assert compute_kl_divergence(LIKELY, np.array([np.nan, 0])) == UNBOUNDED


def test_first_different_greedy_token_is_found():
    expected = [LIKELY[None, None]] * 4
    actual = [*expected[:2], UNLIKELY[None, None], expected[3]]
    divergence = measure_calls(make_steps([1, 0, 0, 0]), expected, actual)
    assert (divergence.greedy_difference, divergence.greedy_tokens) == (3, 4)
    assert divergence.series[0].kl == (0, 0, 0.55, 0)
    assert msgspec.structs.astuple(divergence.top1) == pytest.approx((0.75, 0.2181, 0.9699), 1e-3)
    # After a token that is not the top one, the sequence is no longer greedy.
    divergence = measure_calls(make_steps([1, 0, 1, 0]), expected, actual)
    assert (divergence.greedy_difference, divergence.greedy_tokens) == (None, 2)


def test_padding_is_left_out_and_the_series_is_bounded():
    padding = Padding(((0, 0, 1),), ((False, *[True] * 999),))
    expected = np.tile(LIKELY, (1, 1000, 1))
    actual = expected.copy()
    actual[0, [0, 999]] = UNLIKELY
    call = Call(mode="m", length=1000, logits=0, padding=(padding,))
    divergence = measure_calls([call], [expected], [actual])
    (series,) = divergence.series
    assert divergence.tokens == 999 and len(series.kl) == len(series.positions) <= 128
    assert (series.kl[0], series.kl[-1]) == (0, 0.55)
