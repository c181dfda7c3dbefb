"""`--failed` repeats each unexpected case with the options of the run that it failed in."""

import shlex

import pytest
from sample_models import make_model, write_files
from support import configure_faulty_backends, select_node_cases

NEG_MODEL, ABS_MODEL = (
    make_model(f"(float[n, 2] x) => (float[n, 2] y) {{ y = {op}(x) }}").SerializeToString()
    for op in ("Neg", "Abs")
)


def test_failed_reruns_unexpected_cases_and_updates_record(project):
    configure_faulty_backends(
        project,
        mine={
            "options": {"fault": "good"},
            "rules": [{"include": ["abs"], "options": {"fault": "negates"}}],
        },
    )
    project("run", "mine", *select_node_cases("test_abs", "test_add"), status=1)
    configure_faulty_backends(project, mine="good")
    assert "running 1 case" in project("run", "mine", "--failed", status=0).text
    assert project.read_outcomes() == {"test_abs": "pass", "test_add": "pass"}
    assert "nothing unexpected" in project("run", "mine", "--failed", status=0).text


@pytest.mark.slow
def test_rerun_of_shard_keeps_shard(project):
    project.configure_backend("mine", command=["false"])
    for shard in ("1/2", "2/2"):
        project(
            "run",
            "mine",
            *select_node_cases("test_abs", "test_neg"),
            f"--shard={shard}",
            f"--out={shard[0]}",
        )
    project("run", "mine", "--failed", "--out=1", status=1)
    project("run", "mine", "--failed", "--shard=2/2", "--out=1", status=2)
    project("report", "1", "2", status=1)


@pytest.mark.slow
def test_failed_reuses_original_option(project):
    write_files(project, {"copy.onnx": ABS_MODEL, "original.onnx": NEG_MODEL})
    project(
        "run", "ort-cpu", "--cases=copy.onnx", "--original=original.onnx", "--shape=n=9", status=1
    )
    first_header = project.read_record_lines()[0]
    for extra_options in ([], ["--original=original.onnx"]):
        project("run", "ort-cpu", "--failed", *extra_options, status=1)
        assert project.read_outcomes() == {"copy": "mismatch"}
        assert project.read_record_lines()[0]["command"] == first_header["command"]
    assert "no run of --cases" in project("run", "ort-cpu", "--failed", "--cases=.", status=2).text


@pytest.mark.longest
@pytest.mark.slow
def test_failed_suggests_working_options_for_each_previous_run(project):
    configure_faulty_backends(project, mine="negates", good="good")
    write_files(project, {"a.onnx": NEG_MODEL, "b.onnx": NEG_MODEL})
    for name, size in (("a", 5), ("b", 6)):
        project(
            "run", "mine", f"--cases={name}.onnx", f"--shape=n={size}", "--against=good", status=1
        )
    _, *suggestions = project("run", "mine", "--failed", status=2).text.splitlines()
    configure_faulty_backends(
        project, mine={"options": {"fault": "good", "only": "g"}}, good="good"
    )
    for suggestion in suggestions:
        project("run", "mine", "--failed", *shlex.split(suggestion), status=0)
    assert project.read_outcomes() == {"a": "pass", "b": "pass"}
    assert "[5, 2]" in project.read_results()["a"]["notes"]["generated"]
    assert "[6, 2]" in project.read_results()["b"]["notes"]["generated"]
