"""Tests of which reasons `expect update` rewrites, and which it keeps."""

import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sample_expectations import RUN_CONTEXT, load_expectations, make_minimal_result, update_text

from onnx_matrix.expectations.file import Condition
from onnx_matrix.records.pins import compute_error_pin

OUTCOMES, MESSAGES = ["unsupported", "error", "crash"], ["no kernel", "bad axis", "bad type"]


def make_failure(case, outcome, message):
    result = make_minimal_result(case, outcome, message)
    return replace(result, pin=compute_error_pin(result)) if outcome == "error" else result


def get_reason(text, result):
    return load_expectations(text).find_entry(result.partial_case).reason


FAILURE_LISTS = st.lists(
    st.builds(make_failure, *map(st.sampled_from, ("abc", OUTCOMES, MESSAGES))),
    unique_by=lambda result: result.case,
)


@given(st.lists(FAILURE_LISTS, min_size=2, max_size=4))
def test_generated_reason_describes_the_latest_failure(records):
    text = ""
    for record in records:
        text = update_text(text, record)
        for result in record:
            assert get_reason(text, result).partition(",")[0] == result.message
        assert update_text(text, record) == text


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_edited_reason_survives_each_change_of_the_failure(outcome):
    text = update_text("", [make_failure("a", outcome, "no kernel")])
    text = re.sub(r"no kernel(, in a model)?", "Probably the pooling bug.", text)
    for message in ("bad axis", "bad type", "no kernel"):
        text = update_text(text, [result := make_failure("a", outcome, message)])
        prefix = f"{message}. Its earlier entry said: " * (outcome == "error")
        assert get_reason(text, result) == f"{prefix}Probably the pooling bug."


def test_reason_follows_a_failure_that_returns_to_its_earlier_pin():
    first, second = (make_failure("a", "error", message) for message in MESSAGES[:2])
    text = update_text("", [first]).replace("untriaged = true\n", "").replace("no kernel", "Mine.")
    (entry,) = tomllib.loads(update_text(update_text(text, [second]), [first]))["expect"]
    assert entry["reason"] == "no kernel. Its earlier entry said: Mine."
    assert sorted(item["pin"] for item in entry["pins"]) == sorted([first.pin, second.pin])


def test_reason_that_the_user_accepted_is_kept():
    text = update_text("", [make_failure("a", "crash", "no kernel")])
    text = text.replace("untriaged = true\n", "")
    assert update_text(text, [make_failure("a", "crash", "bad axis")]) == text


def test_another_release_does_not_rewrite_a_reason():
    text = update_text("", [make_failure("a", "unsupported", "no kernel")])
    results = [make_failure("a", "unsupported", "bad axis")]
    old_context = RUN_CONTEXT._replace(version="1.0")
    assert update_text(text, results, old_context, Condition(version="==1.0")) == text
