"""Tests of the argument of `--metric`."""

from argparse import ArgumentTypeError

import pytest

from onnx_matrix.config.metrics import Metric, parse_metric


def test_metric_survives_its_recorded_form():
    metric = parse_metric("/a,b/f.py:wer, max=1e-7,max_rise=0")
    assert metric == Metric("/a,b/f.py:wer", max=1e-7, max_rise=0) == parse_metric(str(metric))


@pytest.mark.parametrize(
    "text",
    [
        "f.py:f",
        "f.py,min=1",
        "f.py:f,min=nan",
        "f.py:f,target=1",
        "f.py:f,min=1,min=2",
        "f.py:f,min=1,max=0",
    ],
)
def test_metric_without_a_valid_limit_is_rejected(text):
    with pytest.raises(ArgumentTypeError):
        parse_metric(text)
