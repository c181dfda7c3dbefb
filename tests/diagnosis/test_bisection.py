"""Tests of `bisect`."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_records import make_result
from support import select_node_cases

from onnx_matrix.diagnosis import bisection


@given(st.lists(st.sampled_from(["pass", "crash", None]), min_size=2, max_size=12), st.booleans())
def test_each_outcome_change_is_between_adjacent_usable_releases(outcomes, is_exhaustive):
    history = bisection.ReleaseHistory(
        [str(n) for n in range(len(outcomes))], is_exhaustive=is_exhaustive
    )
    while batch := list(bisection._select_next_releases(history)):
        for release in batch:
            if outcome := outcomes[int(release)]:
                history.outcomes[release] = {"case": outcome}
            else:
                history.unusable_releases[release] = "broken"
    spans, usable = (
        history.group_releases_by_outcome("case"),
        [outcome for outcome in outcomes if outcome],
    )
    for (_, older), (_, newer) in itertools.pairwise(spans):
        assert (
            set(history.list_releases_between(older[-1], newer[0]))
            <= history.unusable_releases.keys()
        )
    assert (len(spans) > 1) == (len(set(usable)) > 1)


@pytest.mark.slow
def test_bisect_finds_the_ort_releases_that_broke_and_fixed_a_case(project):
    cases = ["--suite=fusions", "--include=test_pad_zeros_average$"]
    text = project("bisect", "ort-cpu", *cases, "--from", "1.19.2", "--to", "1.21.0", status=0).text
    assert "1.19.2 pass -> 1.20.0 mismatch" in text and "1.20.1 mismatch -> 1.21.0 pass" in text


def test_empty_range_or_invalid_version_is_a_usage_error(project):
    command = ["bisect", "ort-cpu", *select_node_cases("test_abs"), "--from", "99", "--to"]
    assert "has 0 releases" in project(*command, "100", status=2).text
    assert "take versions" in project(*command, "new", status=2).text


def test_release_that_fails_while_it_is_timed_is_not_reported_as_fast_enough():
    suffix, message = bisection._describe_slowdown({1: "SIGSEGV"}, 1.1)
    assert suffix == ", not timed" and "SIGSEGV" in message


def test_crash_with_another_signature_is_another_outcome():
    failures = []
    labels = [
        bisection._label_outcome(make_result("node/a", "crash", crashes=(signature,)), failures)
        for signature in ("run: SIGSEGV", "prepare: SIGSEGV", "run: SIGFPE", "run: SIGSEGV")
    ]
    assert labels == ["crash", "crash", "crash (signature 2)", "crash"]
