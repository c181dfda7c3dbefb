"""Tests of how `compare` classifies the changes between two records."""

import pytest
from sample_models import write_model_case
from sample_records import make_record, make_result, store_record
from support import configure_faulty_backends, get_fake_adapter, select_node_cases

from onnx_matrix.records.changes import ChangeKind, classify_change, compare_records
from onnx_matrix.records.result import Difference, MismatchKind, Outcome


def get_change_kind(before, after, **fields):
    """Return the name of the kind of change from the result `before` to `after`, or None."""
    comparison = compare_records(make_record("a", [before]), make_record("b", [after], **fields))
    return next(
        (
            get_change_kind.name
            for get_change_kind, changes in comparison.changes.items()
            if changes
        ),
        None,
    )


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        *(
            ("pass", outcome, "REGRESSION")
            for outcome in ("unsupported", "flaky", "skipped", "unverified")
        ),
        ("unverified", "error", "REGRESSION"),
        *(("unsupported", outcome, "WORSE") for outcome in ("mismatch", "crash", "timeout")),
        ("mismatch", "crash", "WORSE"),
        ("crash", "pass", "FIX"),
        ("crash", "unsupported", "OTHER"),
        ("error", "unverified", "OTHER"),
        ("mismatch", "mismatch", None),
    ],
)
def test_each_outcome_transition_has_its_change_kind(before, after, expected):
    assert get_change_kind(make_result("a", before), make_result("a", after)) == expected


def test_flaky_to_mismatch_is_a_regression():
    before = make_result("a", "flaky", attempts=("mismatch", "pass"))
    assert get_change_kind(before, make_result("a", "mismatch")) == "REGRESSION"


def test_pass_that_needs_a_relaxed_tolerance_is_a_regression():
    assert get_change_kind(make_result("a"), make_result("a", relaxed="Noise.")) == "REGRESSION"


def test_changed_fingerprint_counts_only_if_the_corpus_differs():
    before, after = make_result("a", fingerprint="1"), make_result("a", "error", fingerprint="2")
    assert get_change_kind(before, after) == "REGRESSION"
    assert get_change_kind(before, after, corpus={"node": "onnx 1.17.0"}) == "CHANGED"


def test_compare_with_the_previous_run_ignores_expectations(project):
    project.configure_backend("fake", adapter=get_fake_adapter("Correct"))
    project("run", "fake", *select_node_cases("test_abs"), status=0)
    assert "no earlier" in project("compare", "fake", status=2).text
    project.configure_backend("fake", adapter=get_fake_adapter("WiderType"))
    project.write(
        "expectations/fake.toml",
        '[[expect]]\noutcome = "mismatch"\nreason = "Accepted."\ncases = ["node/test_abs"]',
    )
    project("run", "fake", *select_node_cases("test_abs"), status=0)
    assert "node/test_abs" in project("compare", "fake", status=1).text


def test_race_in_both_records_is_unchanged_unless_it_grew():
    def make_race_result(error, count=3, **fields):
        metrics = {"l2_error": error, "count": count, "ulps": 1e30, "signature": (1000 * error,)}
        difference = Difference(output="y", wrong=(MismatchKind.VALUES,), **metrics)
        attempts = Outcome.PASS, Outcome.MISMATCH
        return make_result(
            "a", "flaky", is_race=True, attempts=attempts, differences=(difference,), **fields
        )

    assert classify_change(make_race_result(0.002), make_race_result(0.003)) is None
    assert (
        classify_change(make_race_result(0.45, count=4), make_race_result(0.94, count=16)) is None
    )
    assert classify_change(make_result("a"), make_race_result(0.002)) is ChangeKind.REGRESSION
    assert classify_change(make_race_result(0.002), make_race_result(1)) is ChangeKind.UNCLEAR
    assert (
        classify_change(make_race_result(0.002), make_race_result(0.003, count=900))
        is ChangeKind.UNCLEAR
    )
    rare, frequent = (make_race_result(1, runs=20, wrong_runs=count) for count in (1, 19))
    assert (classify_change(rare, frequent), classify_change(frequent, rare)) == (
        ChangeKind.UNCLEAR,
        None,
    )


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (make_result("a", "unsupported"), make_result("a", "mismatch"), 1),
        (make_result("a"), make_result("a", "unverified", doubt="noise"), 3),
        (make_result("a", "crash"), make_result("a", "unsupported"), 0),
    ],
)
def test_compare_exits_0_only_for_changes_that_qualify_accepts(project, before, after, status):
    store_record(project, "old", [before, make_result("b")])
    store_record(project, "new", [after, make_result("b")])
    project("compare", "old", "new", status=status)


def test_compare_is_inconclusive_if_all_results_are_unverified(project):
    graph = "(float[n, 2] x) => (float[n, 2] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    configure_faulty_backends(project, old="good", new="good")
    project("run", "old", "new", *write_model_case(project, "random", graph), status=0)
    project("compare", "old", "new", status=3)
