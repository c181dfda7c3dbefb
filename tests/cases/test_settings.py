"""Tests of patterns among the `outputs` of data.json."""

import pytest
from sample_models import make_model

from onnx_matrix.cases.case import Case, OutputOverrides
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.settings import Settings


def resolve_tolerances(atol_by_key):
    """Return the `atol` that each output of a decoder gets from `atol_by_key`."""
    model = make_model("(float[1] x) => (float[1] logits) { logits = Neg(x) }")
    for name in ("present.0.key", "present.0.value", "present_1"):
        model.graph.output.add(name=name)
    settings = Settings(outputs={key: OutputOverrides(atol=x) for key, x in atol_by_key.items()})
    case = settings.apply_with_output_rules(Case(id="m", suite="models"), model)
    return [rule.overrides.atol for rule in case.outputs.values()]


def test_most_specific_key_applies():
    assert resolve_tolerances({"present.*": 1}) == [None, 1, 1, None]
    assert resolve_tolerances({"present.0.key": 3, "present.*": 2, "*": 1}) == [1, 3, 2, 1]


@pytest.mark.parametrize(
    ("rules", "message"),
    [({"past.*": 1}, 'no output that matches "past'), ({"*.key": 1, "pres*": 2}, "both match")],
)
def test_pattern_that_matches_nothing_or_ties_is_an_error(rules, message):
    with pytest.raises(BrokenCaseError, match=message):
        resolve_tolerances(rules)
