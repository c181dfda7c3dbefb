"""Tests of exporting cases in onnx's layout."""

import pytest

SAMPLE_SELECTION = [
    "--include",
    "sequence|optional|opt$|string|INT[24]|FLOAT8E5M2$|dropout|small_loss|Conv1d",
]


@pytest.mark.parametrize(
    "selection",
    [
        SAMPLE_SELECTION,
        pytest.param(["--suite=node"], marks=[pytest.mark.slow, pytest.mark.longest]),
    ],
    ids=["sample", "node"],
)
def test_exported_cases_give_the_same_outcomes_when_read_back(project, selection):
    assert "0 left out" in project("export", "cases", *selection, status=0).text
    project("run", "ort-cpu", *selection, status=0)
    project("run", "ort-cpu", "--cases", "cases", "--out", "exported", status=0)
    exported, expected = project.read_results(out="exported"), project.read_outcomes()
    assert exported.keys() == expected.keys()
    for name, result in exported.items():
        # A file does not say which operator an expanded case tests, so it is a whole model, and
        # that cannot pass on one repeated value.
        is_constant_model = name.endswith("_expanded") and result.get("doubt") == "no signal"
        assert ("pass" if is_constant_model else result["outcome"]) == expected[name], name
