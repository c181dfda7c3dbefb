"""A backend's configuration keys: patterns, hooks, options, rules and variables."""

from support import get_fake_adapter, select_node_cases

HOOKS_SOURCE = """
from pathlib import Path

SUPPORTED = ["abs", "Neg"]

def write_log(text):
    with Path("log").open("a") as log:
        print(text, file=log)

def before(case): write_log(f"before {case}")
def after(case): write_log(f"after {case}")
def broken(case): raise KeyError("mode")
"""


def test_include_exclude_and_xfail_record_their_reasons(project):
    project.configure_backend(
        "fake",
        adapter=get_fake_adapter("WiderType"),
        include={"^test_a": "Only A so far."},
        exclude={"test_acos_cpu": "Hangs."},
        xfail={"test_abs_cpu": "Too wide."},
    )
    project("run", "fake", *select_node_cases("test_abs", "test_acos", "test_neg"), status=0)
    actual = {
        name: (result["outcome"], result.get("reason", result["message"]))
        for name, result in project.read_results().items()
    }
    assert actual == {
        "test_abs": ("mismatch", "Too wide."),
        "test_acos": ("skipped", "Hangs."),
        "test_neg": ("skipped", "not included: Only A so far."),
    }
    project.configure_backend(
        "fake", adapter=get_fake_adapter("Correct"), xfail={"test_abs": "Too wide."}
    )
    project("run", "fake", *select_node_cases("test_abs"), status=1)


def test_only_ops_filters_cases_and_hooks_run_around_each_attempt(project):
    project.write("hooks.py", HOOKS_SOURCE)
    hooks = {"set_up": "hooks.py:before", "tear_down": "hooks.py:after"}
    project.configure_backend(
        "fake", adapter=get_fake_adapter("Refuses"), only_ops="hooks.py:SUPPORTED", **hooks
    )
    project("run", "fake", *select_node_cases("test_abs", "test_acos", "test_neg"), status=1)

    assert project.read_results()["test_acos"]["message"] == "not among only_ops: Acos"
    # Each unexpected refusal is retried once.
    assert project.read("log").splitlines() == [
        f"{phase} node/{case}"
        for case in ("test_abs", "test_abs", "test_neg", "test_neg")
        for phase in ("before", "after")
    ]
    project.configure_backend(
        "fake", adapter=get_fake_adapter("Correct"), tear_down="hooks.py:broken"
    )
    assert (
        "tear_down failed at node/test_abs"
        in project("run", "fake", *select_node_cases("test_abs"), status=3).text
    )


def test_options_rules_and_env_reach_backend_and_secrets_are_not_recorded(project):
    project.configure_backend(
        "fake",
        adapter=get_fake_adapter("EchoesOptions"),
        env={"FLAVOUR": "mint", "HUB_TOKEN": "hunter2"},
        options={"strict_mode": True, "level": 1},
        rules=[
            {"include": ["test_neg_cpu"], "options": {"strict_mode": False}},
        ],
        exclude={"test_add": "Takes a day."},
    )
    project("run", "fake", *select_node_cases("test_abs", "test_neg", "test_add"), status=1)

    results = project.read_results()
    assert results["test_abs"]["message"].endswith("[('level', 1), ('strict_mode', True)] (hidden)")
    assert results["test_neg"]["message"].endswith(
        "[('level', 1), ('strict_mode', False)] (hidden)"
    )
    assert (results["test_add"]["outcome"], results["test_add"]["message"]) == (
        "skipped",
        "Takes a day.",
    )
    assert "hunter2" not in project.find_record_path().read_text()

    project.configure_backend(
        "fake",
        adapter=get_fake_adapter("Correct"),
        options={"api_key": "hunter2", "url": "x://a:hunter2@b"},
    )
    project("run", "fake", *select_node_cases("test_abs"), status=0)
    assert "hunter2" not in project.find_record_path().read_text() + project.read(
        "reports/junit.xml"
    )
