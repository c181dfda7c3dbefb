"""The lines that describe the errors of a changed model."""

from onnx_matrix.records.result import Metrics, Outcome, OutputError, Result, Stage
from onnx_matrix.reports.changed_models import format_transform_metrics


def test_cache_outputs_share_one_line_after_the_other_outputs():
    errors = [OutputError(f"present.{index}.key", index / 100, 1) for index in range(60)]
    metrics = Metrics(outputs=(*errors, OutputError("logits", 0.1, 1)))
    result = Result(
        case="net",
        outcome=Outcome.PASS,
        stage=Stage.COMPARE,
        message="",
        seconds=0,
        measures=metrics,
    )
    assert [line.partition(":")[0] for line in format_transform_metrics(result)] == [
        "logits",
        "present.59.key, the worst of 60 states",
    ]
