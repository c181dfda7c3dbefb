"""Tests of the summary that ends a run on the terminal."""

from sample_records import make_record, make_result

from onnx_matrix.reports import console


def test_summary_gives_the_unverified_reason_only_for_models():
    models = [make_result("net", "unverified", "it has no expected outputs", needs_proof=True)]
    text = console.format_run_summary(
        [make_record("subject", [*models, make_result("draw", "unverified", "random")])]
    )
    assert "subject  net  unverified: it has no expected outputs" in text and "random" not in text
