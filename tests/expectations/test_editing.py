"""Tests that editing an expectation file preserves its comments and reasons."""

import cProfile
import tomllib

import pytest
from sample_expectations import COMMENTED_ENTRIES, make_minimal_result, update_text

COMMENTED_LAST_ENTRY = """\
format = 1

# Above.
[[expect]]  # After the heading.
outcome = "error"
reason = "No # comment."  # Inline.
cases = [
    "a",  # On a.
    "b",
]

# Below.
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_update_keeps_comments_reasons_and_cases_that_did_not_run(newline):
    results = [
        make_minimal_result("a", "pass"),
        make_minimal_result("b", "unsupported", "no kernel"),
        make_minimal_result("c", "crash", "SIGSEGV"),
        make_minimal_result("d", "unsupported", "no kernel"),
    ]
    text = update_text(COMMENTED_ENTRIES.replace("\n", newline), results)

    for comment in ("# Top.", "# About the second.", "# Inline.", "# On b."):
        assert comment in text
    entries = tomllib.loads(text)["expect"]
    assert entries[-1].pop("draft")
    assert entries == [
        {"outcome": "unsupported", "reason": "Écrit à la main.", "cases": ["b", "never-ran", "d"]},
        {
            "outcome": "crash",
            "reason": "SIGSEGV, in a model",
            "untriaged": True,
            "cases": ["c"],
            "pins": [{"case": "c", "crashes": ["run: lost worker"]}],
        },
    ]


@pytest.mark.parametrize("fixed_cases", ["a", "ab"])
@pytest.mark.parametrize(
    "suffix", ["", '[[tolerance]]\nreason = "Why."\natol = 1\ncases = ["z"]\n']
)
def test_comments_remain_when_their_entry_is_removed(fixed_cases, suffix):
    text = update_text(
        COMMENTED_LAST_ENTRY + suffix, [make_minimal_result(case, "pass") for case in fixed_cases]
    )
    text = update_text(text, [make_minimal_result("c", "crash", "boom")])

    for comment in ("Above", "After the heading", "Inline", "On a", "Below"):
        assert text.count(f"# {comment}.") == 1
    entries = tomllib.loads(text)["expect"]
    assert text.count("[[expect]]") == len(entries) and entries[-1]["cases"] == ["c"]


def test_removing_cases_from_an_entry_takes_a_linear_number_of_calls():
    def count_calls(case_count):
        results = [
            make_minimal_result(f"c{index}", "error", "No.", pin="0123abcd")
            for index in range(case_count)
        ]
        fixed = [make_minimal_result(result.case, "pass") for result in results[::2]]
        profile = cProfile.Profile()
        text = profile.runcall(update_text, update_text("", results), fixed)
        (entry,) = tomllib.loads(text)["expect"]
        assert [pin["case"] for pin in entry["pins"]] == entry["cases"]
        assert set(entry["cases"]) == {result.case for result in results[1::2]}
        return sum(item.callcount for item in profile.getstats())

    assert count_calls(100) < 10 * count_calls(10)
