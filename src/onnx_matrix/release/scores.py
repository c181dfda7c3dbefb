"""Checks the accuracy and the metrics of a model against the release gate's limits."""

import itertools

from onnx_matrix.records.changes import RecordComparison
from onnx_matrix.records.record import Record
from onnx_matrix.records.scores import has_untested_label_loss
from onnx_matrix.release.findings import FindingWriter, wrap_results


def check_scores(writer: FindingWriter, candidate: Record) -> None:
    """Block each model that misses a limit of its owner's, whatever else accepts that."""
    failed = [result for result in candidate.results if result.has_failed_score]
    writer.block_remaining(candidate, "beyond a limit on a score", failed)


def check_unscored_models(
    writer: FindingWriter, record: Record, metric_names: set[str], needs_accuracy: bool
) -> None:
    """Add a gap for each model that lacks a score for `--metric` or `--max-accuracy-loss`.

    A model with a race or with wrong stored outputs is compared, and not scored.
    """
    reported_ids = writer.collect_reported_ids()
    unscored = [
        result
        for result in record.results
        if result.needs_proof and result.case not in reported_ids
        for scores in [result.measures.scores if result.measures else ()]
        if metric_names - {score.name for score in scores}
        or (needs_accuracy and not any(score.count for score in scores))
    ]
    text = f"not scored on {record.header.backend}, so a limit on a score was not checked"
    writer.add_gap(record, text, wrap_results(unscored))


def check_stored_accuracy(writer: FindingWriter, comparison: RecordComparison) -> None:
    """Add a gap for each model that may have lost accuracy, in records that pair no labels."""
    name = comparison.before.header.backend
    reported_ids = writer.collect_reported_ids()
    changes = [
        change
        for change in itertools.chain(comparison.unchanged, *comparison.changes.values())
        if change.case not in reported_ids
        and (old := change.before and change.before.measures)
        and (new := change.after and change.after.measures)
        and has_untested_label_loss(old.scores, new.scores, name)
    ]
    text = f"with a lower accuracy or recall than on {name}. To test that, run --against {name}"
    writer.add_gap(comparison.after, text, changes)
