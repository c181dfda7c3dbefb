"""Tests of the output formats of `compare`."""

import json

from sample_records import make_result, store_record


def test_compare_prints_json_text_and_escaped_markdown(project):
    store_record(project, "old", [make_result("a"), make_result("b", "error"), make_result("gone")])
    store_record(
        project,
        "new",
        [make_result("a", "error", "<img> | [x](y)"), make_result("b"), make_result("new")],
    )

    changes = json.loads(project("compare", "old", "reports/new", "--json", status=1).text)
    kinds = ("regression", "fix", "added", "removed")
    assert [[item["case"] for item in changes[key]] for key in kinds] == [
        ["a"],
        ["b"],
        ["new"],
        ["gone"],
    ]
    assert "Abs, pass -> error: <img>" in project("compare", "old", "new", status=1).text
    assert r"\<img\> \| \[x\](y)" in project("compare", "old", "new", "--markdown", status=1).text
    assert "holds the records of new, old" in project("compare", "reports", "new", status=2).text
