"""Tests of reusing cached results, through `qualify` and `bisect` on releases of ONNX Runtime."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import tomlkit
from msgspec.structs import replace
from sample_records import make_result
from support import FAKES_DIRECTORY, ROOT, configure_faulty_backends, select_node_cases

from onnx_matrix.records.result import Outcome
from onnx_matrix.runner import result_cache

BASELINE, CANDIDATE, OLD_RELEASE = "ort-cpu@1.31.1", "ort-cpu@1.32.0", "ort-cpu@1.17.3"
EVIDENCE = "reports/qualification"
# Every release passes the first three, OLD_RELEASE refuses test_acos, and all refuse test_adam.
CASES = select_node_cases("test_abs", "test_neg", "test_sign", "test_acos", "test_adam")


def qualify(project, *options, baseline=BASELINE, candidate=CANDIDATE, cases=CASES, status=0):
    """Run `qualify`. Return its output, and the names of the baseline's reused cases."""
    pair = [f"--baseline={baseline}", f"--candidate={candidate}"]
    text = project("qualify", "-v", *pair, *cases, *options, status=status).text
    assert not any("reused" in line for line in project.read_record_lines(candidate, EVIDENCE))
    results = project.read_results(baseline, EVIDENCE)
    return text, {name for name, result in results.items() if "reused" in result}


def find_entry(text, backend=BASELINE):
    """Return the cache entry of `backend` that the verbose output `text` names."""
    return Path(re.search(rf"cached results of {re.escape(backend)} in (.*)", text)[1])


def set_cached_outcome(entry, name, outcome):
    """Give the case `name` the `outcome` in `entry`, with a valid checksum."""
    results = result_cache.read_entry(entry)
    (key,) = (key for key, result in results.items() if result.name == name)
    results[key] = replace(results[key], outcome=outcome, surprise=outcome is not Outcome.PASS)
    result_cache.write_entry(entry, results)


def test_second_qualification_runs_only_a_control_and_the_candidates_failures(project):
    first_text, reused = qualify(project)
    outcomes = project.read_outcomes(BASELINE, EVIDENCE)
    assert not reused and "reused from" not in first_text

    text, reused = qualify(project)
    assert reused == {"test_acos", "test_neg", "test_sign"}
    assert set(re.findall(rf"ran node/(\w+) on {BASELINE}", text)) == {"test_abs", "test_adam"}
    assert f"Note: {BASELINE}: 3 results reused from the cache, the oldest from 20" in text
    assert text.splitlines()[-1] == first_text.splitlines()[-1]
    assert project.read_outcomes(BASELINE, EVIDENCE) == outcomes
    assert project.read_results(BASELINE, EVIDENCE)["test_neg"]["seconds"] == 0
    assert f"cached results of {CANDIDATE}" not in text


def test_other_selection_reuses_common_cases_under_current_expectations(project):
    qualify(project)
    project.env |= {"OLDPWD": "/other", "GITHUB_RUN_ID": "2"}
    entry = {"cases": ["node/test_neg"], "outcome": ["pass", "crash"], "reason": "It varies."}
    project.write("expectations/ort-cpu.toml", tomlkit.dumps({"expect": [entry]}))
    _, reused = qualify(project, cases=select_node_cases("test_abs", "test_neg", "test_relu"))
    assert reused == {"test_neg"}
    assert project.read_results(BASELINE, EVIDENCE)["test_neg"]["reason"] == "It varies."


@pytest.mark.longest
@pytest.mark.slow
def test_each_change_of_settings_is_a_miss(project):
    def configure(**settings):
        configure_faulty_backends(
            project, old={"extends": "ort-cpu", "adapter": adapter} | settings
        )

    adapter = str(ROOT / "adapters" / "ort_backend.py")
    configure()
    qualify(project, baseline="old")
    for settings in (
        {"options": {"optimization": "none"}},
        {"rules": [{"include": ["test_neg"], "options": {"optimization": "none"}}]},
        {"env": {"API_TOKEN": "first-secret-value"}},
        {"env": {"API_TOKEN": "second-secret-value"}},
        {"timeout": 77},
        {"memory_gb": 3},
        {"requirements": ["onnxruntime==1.31.1", "onnx==1.24.0"]},
    ):
        configure(**settings)
        text, reused = qualify(project, baseline="old")
        assert not reused, settings
        assert b"secret-value" not in (find_entry(text, "old") / "results.bin").read_bytes()
    configure()
    assert qualify(project, baseline="old")[1]


@pytest.mark.longest
@pytest.mark.slow
def test_each_change_of_variables_or_source_is_a_miss(project):
    for name in ("src", "adapters", "suites", "expectations"):
        shutil.copytree(ROOT / name, project.directory / "clone" / name)
    project.env["PYTHONPATH"] = str(project.directory / "clone" / "src")
    project.env["LD_LIBRARY_PATH"] = str(project.write("lib/libunused.so", "").parent)
    qualify(project)
    assert qualify(project)[1]
    for name in ("OMP_NUM_THREADS", "VARIABLE_OF_AN_UNKNOWN_LIBRARY"):
        project.env[name] = "3"
        assert not qualify(project)[1], name
    for name in (
        "clone/src/onnx_matrix/comparison/tolerance.py",
        "clone/adapters/ort_values.py",
        "lib/libunused.so",
    ):
        project.write(name, project.read(name) + "\n")
        assert not qualify(project)[1], name


@pytest.mark.longest
@pytest.mark.slow
def test_changed_library_that_an_inherited_variable_names_is_a_miss(project):
    project.env["MY_KERNELS"] = f"fast:{project.write('lib/libkernels.so', '')}"
    qualify(project)
    project.write("lib/libunused.so", "")
    assert qualify(project)[1]
    project.write("lib/libkernels.so", "rebuilt")
    assert not qualify(project)[1]


@pytest.mark.longest
@pytest.mark.slow
def test_changed_tolerance_or_corpus_is_a_miss(project):
    qualify(project)
    entry = {"cases": ["node/test_neg"], "atol": 0.1, "reason": "It rounds."}
    project.write("expectations/ort-cpu.toml", tomlkit.dumps({"tolerance": [entry]}))
    assert qualify(project)[1] == {"test_acos", "test_sign"}
    assert not qualify(project, "--onnx=1.17.0")[1]


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": str(FAKES_DIRECTORY / "faulty_ort.py")},
        {"interpreter": sys.executable, "adapter": str(ROOT / "adapters" / "reference_backend.py")},
        {"set_up": "hooks.py:set_up"},
        {"env": {"PYTHONPATH": "."}},
        {"env": {"PLUGIN": "/opt/plugin"}},
        {"env": {"LD_LIBRARY_PATH": "lib"}},
    ],
    ids=["adapter", "interpreter", "hook", "PYTHONPATH", "file", "directory"],
)
def test_backend_with_local_code_is_not_cached(project, settings):
    project.write("hooks.py", "def set_up(*arguments): pass\n")
    project.write("lib/libunused.so", "")
    base = {} if "interpreter" in settings else {"extends": "ort-cpu"}
    project.configure_backend("old", **base | settings)
    text, _ = qualify(project, baseline="old", cases=select_node_cases("test_abs"))
    assert "cached results" not in text


@pytest.mark.longest
@pytest.mark.slow
def test_corrupt_or_foreign_entry_is_a_miss(project):
    path = find_entry(qualify(project)[0]) / "results.bin"
    foreign = (find_entry(qualify(project, "--timeout=99")[0]) / "results.bin").read_bytes()
    content = path.read_bytes()
    for invalid in (b"", content[:-9], content.replace(b"test_neg", b"test_abs"), foreign):
        path.write_bytes(invalid)
        assert not qualify(project)[1]
    assert qualify(project)[1]


def test_stale_pass_does_not_invent_a_regression(project):
    entry = find_entry(qualify(project)[0])
    set_cached_outcome(entry, "test_adam", Outcome.PASS)
    assert not qualify(project)[1]
    cached = {result.name: result.outcome for result in result_cache.read_entry(entry).values()}
    assert cached["test_adam"] == "unsupported"


@pytest.mark.slow
def test_stale_failure_does_not_hide_a_regression(project):
    set_cached_outcome(find_entry(qualify(project)[0]), "test_acos", Outcome.UNSUPPORTED)
    text, reused = qualify(project, candidate=OLD_RELEASE, status=1)
    assert "Acos, pass -> unsupported" in text and not reused


@pytest.mark.longest
@pytest.mark.slow
def test_stored_reused_results_are_evidence_only_where_the_candidate_passes(project):
    def qualify_records(baseline, candidate, status):
        pair = [f"--baseline={baseline}", f"--candidate={candidate}"]
        options = [f"--records={EVIDENCE}", "--records=old", "--out=verdict"]
        return project("qualify", *pair, *CASES, *options, status=status).text

    qualify(project)
    qualify(project)
    project("run", OLD_RELEASE, *CASES, "--out=old")
    assert "3 results reused" in qualify_records(BASELINE, CANDIDATE, 0)
    assert "only cached results for node/test_acos." in qualify_records(BASELINE, OLD_RELEASE, 3)
    assert f"{BASELINE} has only cached results" in qualify_records(CANDIDATE, BASELINE, 3)


@pytest.mark.longest
@pytest.mark.slow
def test_bisect_reruns_both_sides_of_a_change_and_corrects_stale_results(project):
    def bisect():
        cases = ["--suite=fusions", "--suite=node", "--include=test_(pad_zeros_average|abs|neg)$"]
        text = project("bisect", "-v", "ort-cpu", *cases, "--from=1.19.2", "--to=1.21.0").text
        return text, re.findall(r"(?m)^\S+  \S+ .* -> .*", text)

    first_text, changes = bisect()
    assert len(changes) == 2 and "reused from" not in first_text

    text, second_changes = bisect()
    assert second_changes == changes and "6 results reused from the cache" in text
    assert "ran node/test_neg" not in text
    for release in ("1.19.2", "1.20.0", "1.20.1", "1.21.0"):
        assert f"ran fusions/test_pad_zeros_average on ort-cpu@{release}" in text

    set_cached_outcome(find_entry(text, "ort-cpu@1.20.0"), "test_pad_zeros_average", Outcome.PASS)
    set_cached_outcome(find_entry(text, "ort-cpu@1.21.0"), "test_neg", Outcome.UNSUPPORTED)
    assert bisect()[1] == changes


@pytest.mark.parametrize(
    ("outcome", "message", "is_cacheable"),
    [
        ("error", "Invalid rank for input", True),
        ("error", "Failed to allocate memory for requested buffer", False),
        *((outcome, "", False) for outcome in ("crash", "timeout", "flaky", "skipped", "invalid")),
    ],
)
def test_result_that_may_depend_on_the_machines_state_is_not_cached(outcome, message, is_cacheable):
    result = replace(make_result("node/test_abs", outcome), message=message)
    assert result_cache._is_cacheable_result(result) is is_cacheable


def test_cache_command_lists_and_clears_results_and_their_number_is_bounded(project):
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "cache")
    statement = (
        "import sys; from onnx_matrix.runner.result_cache import *;"
        "[write_entry(cache.get_cache_directory() / 'results' / x, {}) for x in sys.argv[1:]]"
    )
    for names in (range(64), ["newest"]):
        project(*names, command=[sys.executable, "-c", statement], status=0)
    entries = list((project.directory / "cache" / "results").iterdir())
    assert len(entries) == 64 and any(entry.name == "newest" for entry in entries)
    assert re.search(r"(?m)^\s*results ", project("cache", "clear", status=0).text)
    assert not any(entry.exists() for entry in entries)
