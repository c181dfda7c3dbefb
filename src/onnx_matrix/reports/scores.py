"""Formatting of the owner's measures, and of the errors in each sample."""

from collections.abc import Iterator, Sequence

from onnx_matrix.records.result import Metrics
from onnx_matrix.records.scores import Quantiles, SampleErrors, Score
from onnx_matrix.system.text import format_count, format_truncated_list

_MAX_LISTED_CLASSES, _MAX_LISTED_OUTPUTS = 10, 3


def format_score(score: Score) -> str:
    """Return `score` with that of the other side, its test, and any limit that it misses."""
    subject = score.name if score.label is None else f"recall of class {score.label}"
    text = f"{subject} {score.value:.4g}"
    if score.count:
        text = f"{score.output}: {text} on {format_count(score.count, 'label')}"
    if score.other_value is not None:
        text += f", against {score.other_value:.4g} for {score.other}"
    if score.lost or score.gained:
        text += f" ({score.lost:,} lost, {score.gained:,} gained, p = {score.p_value:.2g})"
    if score.failure:
        text += f": {score.failure}"
    if score.distribution:
        text += f". {_format_quantiles(score.distribution, 4)}"
    if score.beyond_count is not None:
        text += f"; {score.beyond_count:,} beyond the limit"
    return text


def format_owner_measures(metrics: Metrics) -> Iterator[str]:
    """Yield a line for each accuracy, its classes, each metric, and the outputs with most error."""
    for score in metrics.scores:
        if score.label is None:
            yield format_score(score)
            recalls = [x for x in metrics.scores if x.label and x.output == score.output]
            yield from [_format_recalls(recalls)] if recalls else ()
    ranked = sorted(metrics.samples, key=lambda x: (x.failed == 0, -x.distribution.max))
    yield from map(_format_sample_errors, ranked[:_MAX_LISTED_OUTPUTS])


def _format_recalls(recalls: Sequence[Score]) -> str:
    """Return the recall of each class, with the other side's where it differs, the worst first."""
    if len(recalls) > _MAX_LISTED_CLASSES:
        recalls = sorted(recalls, key=lambda x: (x.gained - x.lost, x.value))
    items = [
        f"{x.label}: {x.value:.3g}"
        if x.other_value in (None, x.value)
        else f"{x.label}: {x.other_value:.3g} -> {x.value:.3g}"
        for x in recalls
    ]
    return f"{recalls[0].output}: recall of {format_truncated_list(items, _MAX_LISTED_CLASSES)}"


def _format_sample_errors(errors: SampleErrors) -> str:
    text = (
        f"{errors.output}: relative L2 error. {_format_quantiles(errors.distribution, 2)} "
        f"(sample {errors.worst})"
    )
    return text if errors.failed is None else f"{text}; {errors.failed:,} fail"


def _format_quantiles(quantiles: Quantiles, digit_count: int) -> str:
    names = {"min": "min", "median": "median", "p95": "95th", "max": "max"}
    parts = (f"{text} {getattr(quantiles, key):.{digit_count}g}" for key, text in names.items())
    return f"Over {format_count(quantiles.count, 'sample')}: {', '.join(parts)}"
