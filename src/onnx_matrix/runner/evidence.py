"""Adds the graph to a failure, and decides which results must not hold the values of tensors."""

import functools
import hashlib
import logging
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.generated import is_built_in_case
from onnx_matrix.records.evidence import ErrorMap, GraphSummary
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, Difference, Outcome, Result
from onnx_matrix.reports.privacy import hide_values
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.memos import memoize_result

logger = logging.getLogger(__name__)


def hide_private_values(plan: Plan, case: Case, result: Result) -> Result:
    """Return `result` without values, if `case` is a user's and `plan` does not ask for them.

    A case in memory belongs to `fuzz` or `reduce`, which write its whole model beside the result.
    """
    may_have_values = result.message or result.differences or result.notes
    if not may_have_values or plan.shows_values or isinstance(case.source, InMemorySource):
        return result
    return result if is_built_in_case(case) else hide_values(result)


def needs_graph(result: Result) -> bool:
    """Return whether `result` has a failure to explain, and no graph yet."""
    has_failure = result.outcome not in NON_FAILING_OUTCOMES or result.error_maps
    return bool(has_failure) and not result.graph


def add_graph(task: Task, result: Result, cuts: Collection[str] = ()) -> Result:
    """Return `result` with the failing part of its graph.

    `cuts` are the ends of the model's segments, if its first error map is that of a segment.
    """
    wrong: list[ErrorMap | Difference] = [*result.error_maps, *result.differences]
    names = list(dict.fromkeys(item.output for item in wrong if item.output))
    message = "" if wrong or result.outcome is Outcome.INVALID else result.message
    data_set_index = wrong[0].data_set if wrong else 0
    summarize = functools.partial(summarize_task, task, data_set_index, names, message, cuts)
    if not is_built_in_case(case := task.case):
        return replace(result, graph=summarize())
    # A backend refuses hundreds of these in each run. A message can only choose among nodes.
    focus = [data_set_index, names, message * (case.metadata.nodes > 1), sorted(cuts)]
    key = hashlib.sha256(ascii([case.id, case.fingerprint, case.source, focus]).encode())
    graph = memoize_result("graphs", key.hexdigest(), GraphSummary | None, summarize)
    return replace(result, graph=graph)


def summarize_task(
    task: Task,
    data_set_index: int,
    wrong_names: Sequence[str],
    message: str = "",
    cuts: Collection[str] = (),
) -> GraphSummary | None:
    """Return the graph around the tensors `wrong_names`.

    Return None if the model is too malformed to summarize, which must not lose its result.
    """
    # These import onnx, which a run without a failure does not need.
    from onnx_matrix.cases.model_files import load_graph
    from onnx_matrix.protocol.model_backend import get_required_inputs
    from onnx_matrix.reports.graph_summary import Focus, summarize_graph

    focus = Focus(wrong_names, message, cuts)
    try:
        model, data = load_graph(task.content.model), task.content.data_sets[data_set_index]
        input_names = (info.name for info in get_required_inputs(model.graph))
        inputs = data.overrides or dict(zip(input_names, data.inputs, strict=False))
        return summarize_graph(model, inputs, focus, is_built_in_case(task.case))
    except Exception:
        logger.info("could not summarize the graph of %s", task.case.id, exc_info=True)
        return None
