"""Tests of `fuzz --merge`."""

import shutil

import pytest
from support import ROOT

FINDING_DIRECTORY = ROOT / "tests/formats/1/fuzz/onnxoptimizer/Shape-crash-empty"


def test_merge_rejects_search_options(project):
    assert "no --budget" in project("fuzz", "ort-cpu", "--merge=a", "--budget=1", status=2).text


def test_symlinked_and_repeated_sources_are_merged_once(project):
    for path in ("store/run/first", "other/second", "other/unselected"):
        shutil.copytree(FINDING_DIRECTORY, project.directory / path)
    (project.directory / "jobs").mkdir()
    for name, target in {"linked": "../store", "loop": ".", "parent": ".."}.items():
        (project.directory / "jobs" / name).symlink_to(target)
    project("fuzz", "onnxoptimizer", "--merge=jobs", "--merge=other/second", "--out=all", status=1)
    assert sorted(path.name for path in (project.directory / "all").iterdir()) == [
        "first",
        "second",
    ]


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("bad/.hidden", ".", "bad: it holds no finding.json"),
        ("bad/job", "absent", "bad/job is a broken link"),
        ("good/first/model.onnx", "finding.json", "model.onnx is a link"),
    ],
)
def test_unreadable_source_is_rejected_by_name(project, link, target, message):
    shutil.copytree(FINDING_DIRECTORY, project.directory / "good/first")
    (project.directory / "bad").mkdir()
    (project.directory / link).symlink_to(target)
    assert message in project("fuzz", "onnxoptimizer", "--merge", "good", "bad", status=2).text
