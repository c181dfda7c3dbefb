"""Tests of `bisect --findings`."""

import numpy as np
import pytest
from sample_models import make_model, serialize_tensor

from onnx_matrix.diagnosis import bisection, onset
from onnx_matrix.records.result import Outcome, Result, Stage
from onnx_matrix.reduction.release_section import write_release_section


@pytest.mark.parametrize(
    ("outcomes", "expected", "tested_count"),
    [
        ("pass " * 9 + "crash " * 7, "It began in 9: 8 passes.", 6),
        ("crash pass pass crash", "It already fails on 0, the oldest release that was tried.", 2),
        ("pass pass broken crash", "It began after 1, which passes, and by 3. 2 could not", 3),
        ("unsupported crash crash", "It fails on 1, and may be older: on 0 it is unsupported.", 3),
        ("crash crash pass", "It does not fail on 2, where it is pass.", 2),
    ],
)
def test_search_claims_only_what_it_ran(outcomes, expected, tested_count):
    outcomes = outcomes.split()
    history = bisection.ReleaseHistory([str(index) for index in range(len(outcomes))])
    while batch := list(bisection._select_next_releases(history, onset.select_onset_releases)):
        for release in batch:
            if (name := outcomes[int(release)]) == "broken":
                history.unusable_releases[release] = name
                continue
            result = Result(case="c", outcome=Outcome(name), stage=Stage.RUN, message="", seconds=0)
            history.results[release], history.outcomes[release] = {"c": result}, {"c": name}
            history.messages[release] = {"c": ""}
    assert onset.describe_onset(history, "c").startswith(expected)
    assert len(history.tested_releases) == tested_count


def test_heading_in_a_code_block_is_not_the_section(tmp_path):
    before = "# Bug\n\n```\n## Releases\n```\n\n"
    (tmp_path / "report.md").write_text(f"{before}## Releases\n\nNone.\n\n## Graph\n")
    write_release_section(tmp_path, ["It *began*."])
    expected = f"{before}## Releases\n\n- It \\*began\\*.\n\n## Graph\n"
    assert (tmp_path / "report.md").read_text() == expected


@pytest.mark.slow
@pytest.mark.longest
def test_report_gets_the_ort_release_in_which_its_bug_began(project):
    graph = """(float[1, 1, 2, 2] x) => (float[1, 1, 3, 3] y)
        <int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}>
        { t = Pad(x, p) y = AveragePool<kernel_shape = [2, 2]>(t) }"""
    project.write("m/model.onnx", make_model(graph).SerializeToString())
    project.write("m/input_0.pb", serialize_tensor(np.ones((1, 1, 2, 2), np.float32)))
    text = project("reduce", "ort-cpu@1.20.1", "--cases=m", "--out=bug", status=0).text
    assert "onnx-matrix bisect ort-cpu@1.20.1 --findings bug" in text
    assert "No other release was tried" in project.read("bug/report.md")
    project("bisect", "ort-cpu@1.20.1", "--findings=bug", "--from=1.19.2", status=0)
    report = project.read("bug/report.md")
    assert "It began in 1.20.0: 1.19.2 passes." in report and "No other release" not in report
    assert "The releases of ort-cpu that were tried" in report.replace("\\", "")
