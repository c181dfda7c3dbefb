"""Comparison of failures by kind, and bisection of the optimiser that causes one."""

import re
from typing import NamedTuple

from onnx_matrix.cases.case import Case
from onnx_matrix.records.causes import compute_cause
from onnx_matrix.records.result import FAULT_OUTCOMES, Outcome, Result
from onnx_matrix.reduction.lossy import LossyRewrite, find_lossy_rewrite, run_with_options
from onnx_matrix.runner.scheduler import Scheduler

REDUCIBLE_OUTCOMES = FAULT_OUTCOMES | {Outcome.FLAKY}
OUTCOMES_WITH_MESSAGES = (Outcome.ERROR, Outcome.UNSUPPORTED)  # The message identifies the cause.
_ERROR_SEPARATOR = re.compile(r"Message: |failed: |invalid model\. ")
_NODE_NAME = re.compile(r"Name:'[^']*'|\d+")  # And sizes, which shrinking changes.
_MISMATCH_OUTCOMES = (Outcome.MISMATCH, Outcome.FLAKY)


class OptimizerBisection(NamedTuple):
    """How a failure depends on the backend's optimisation levels, optimisers and lossy rewrites."""

    levels: dict[str, Outcome] = {}  # By optimisation level, up to the first that fails.
    optimizer: str = ""  # The last optimiser that the failure requires, or "".
    lossy: LossyRewrite = LossyRewrite()


def is_same_failure_kind(failure: Result, other: Result) -> bool:
    """Return whether `other` matches `failure` in mismatch kind, or outcome, stage and cause."""
    if failure.outcome in _MISMATCH_OUTCOMES and failure.differences:
        kinds = [item.wrong[0] for item in other.differences]
        return other.outcome in _MISMATCH_OUTCOMES and failure.differences[0].wrong[0] in kinds
    is_same_cause = failure.outcome not in OUTCOMES_WITH_MESSAGES or (
        compute_cause(failure) == compute_cause(other) or _is_wrapped_error(failure, other)
    )
    return is_same_cause and (failure.outcome, failure.stage) == (other.outcome, other.stage)


def _is_wrapped_error(outer: Result, inner: Result) -> bool:
    """Return whether `outer` quotes the error of `inner`, as a node does that of its subgraph.

    A runtime that inlines the subgraph only gives the node another name.
    """
    outer_parts, inner_parts = (
        _ERROR_SEPARATOR.split(re.sub(r"'[^']*'|\d+", "", x.message.strip()))
        for x in (outer, inner)
    )
    if len(outer_parts) > len(inner_parts):
        return bool(outer_parts[-1]) and inner_parts[-1].endswith(outer_parts[-1])
    return _NODE_NAME.sub("", outer.message) == _NODE_NAME.sub("", inner.message)


def bisect_optimizers(scheduler: Scheduler, case: Case, failure: Result) -> OptimizerBisection:
    """Find the optimisation level, optimiser and lossy rewrite that cause `failure` of `case`."""
    backend = scheduler.get_loaded_subject()

    def is_fixed_by_disabling(optimizers: list[str]) -> bool:
        result = run_with_options(scheduler, case, {"disabled_optimizers": optimizers})
        return not is_same_failure_kind(failure, result)

    levels: dict[str, Outcome] = {}
    for name, options in backend.levels.items():
        levels[name] = run_with_options(scheduler, case, options).outcome
        if levels[name] is failure.outcome:
            break
    lossy = find_lossy_rewrite(scheduler, case, failure)
    optimizers = [] if backend.transform else scheduler.optimizers
    fails_unoptimized = next(iter(levels.values()), None) is failure.outcome
    if not optimizers or fails_unoptimized or not is_fixed_by_disabling(optimizers):
        return OptimizerBisection(levels, "", lossy)
    # An earlier optimiser may only create the pattern, so the culprit is the last one required.
    low, high = 0, len(optimizers)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_fixed_by_disabling(optimizers[middle:]) else (low, middle)
    return OptimizerBisection(levels, optimizers[low], lossy)
