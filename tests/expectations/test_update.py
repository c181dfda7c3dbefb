"""Tests of the entries that `expect update` writes."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_expectations import (
    COMMENTED_ENTRIES,
    OVERLAPPING_ENTRIES,
    RUN_CONTEXT,
    find_unexpected_cases,
    make_minimal_result,
    update_text,
)
from support import configure_faulty_ort, select_node_cases

from onnx_matrix.cases.case import ModelMetadata
from onnx_matrix.expectations.file import Condition
from onnx_matrix.records.result import Outcome

RESULT_LISTS = st.lists(
    st.builds(
        make_minimal_result,
        case=st.sampled_from("abcdef"),
        outcome=st.sampled_from([kind for kind in Outcome if kind != "flaky"]),
        message=st.sampled_from(["", "one", 'two "\\ \x1b\n']),
        excess=st.sampled_from([0, 0.9, 1.5, 100]),
        facts=st.sampled_from([ModelMetadata(), ModelMetadata(ops={"DFT": 20}, opset=20)]),
    ),
    unique_by=lambda item: item.case,
)
REQUIRED_SUBJECT_POLICY = {"required_backends": ["subject"]}


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("corrupts", ["Abs", "Acosh"])
def test_refusal_caused_by_state_corruption_is_not_adopted(project, corrupts):
    """Acosh is always refused, with the same message."""
    configure_faulty_ort(project, subject={"corrupts": corrupts})
    project("run", "subject", "--suite=node", "--include=^test_(abs|acosh?|add.*|asin.*)$", "-n1")
    assert "left out node/" in project("expect", "update", status=0).text
    expectations = project.read("expectations/subject.toml")
    assert expectations.count("node/") == 1 and "node/test_acosh" in expectations


def test_pass_near_its_tolerance_gets_an_entry_for_a_small_mismatch():
    text = update_text(
        "",
        [
            make_minimal_result("a", "pass", excess=0.9),
            make_minimal_result("b", "pass", excess=0.01),
        ],
    )
    assert not find_unexpected_cases(text, [make_minimal_result("a", "mismatch", excess=1.5)])
    assert find_unexpected_cases(text, [make_minimal_result("a", "mismatch", excess=50)])
    assert find_unexpected_cases(text, [make_minimal_result("b", "mismatch", excess=1.5)])


def test_refusal_of_every_newer_ir_version_becomes_a_selector():
    results = [
        make_minimal_result(
            f"{n}",
            "unsupported",
            f"IR version {9 + n % 3} is new",
            facts=ModelMetadata(ir_version=9 + n % 3),
        )
        for n in range(30)
    ]
    (entry,) = tomllib.loads(update_text("", results))["expect"]
    assert entry == {"outcome": "unsupported", "reason": "IR version 9 is new", "ir_version": ">=9"}


def test_update_for_another_release_does_not_affect_the_pinned_release():
    old_context, results = (
        RUN_CONTEXT._replace(version="1.0"),
        [make_minimal_result("a", "pass"), make_minimal_result("z", "crash", "boom")],
    )
    text = update_text(COMMENTED_ENTRIES, results, old_context, Condition(version="==1.0"))
    assert not find_unexpected_cases(text, results, old_context)
    assert find_unexpected_cases(text, results) == ["a", "z"]


@given(
    st.sampled_from(["", COMMENTED_ENTRIES, OVERLAPPING_ENTRIES]),
    st.lists(RESULT_LISTS, min_size=1, max_size=3),
)
def test_update_makes_every_result_expected_and_is_idempotent(text, records):
    for record in records:
        text = update_text(text, record)
        assert not find_unexpected_cases(text, record)
        assert update_text(text, record) == text


def test_update_does_not_widen_a_pass_entry(project):
    entry = '[[expect]]\noutcome = "pass"\nreason = "Required."\ncases = ["node/test_abs"]\n'
    project.write("expectations/subject.toml", entry)
    for factor, status in ((1.0003, 0), (1.002, 1)):
        assert project.read("expectations/subject.toml") == entry
        configure_faulty_ort(project, REQUIRED_SUBJECT_POLICY, subject={"output": f"y * {factor}"})
        project("run", "subject", *select_node_cases("test_abs"), status=status)
        project("expect", "update", status=0)
    assert (
        "untriaged on subject" in project("qualify", *select_node_cases("test_abs"), status=1).text
    )
