"""Detection of mismatches that are caused by a rewrite that is lossy by design."""

from typing import Any, NamedTuple

import numpy as np

from onnx_matrix.cases.case import Case, InMemorySource
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.quantization_bound import compute_error_bounds, is_within_bounds
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.runner.scheduler import Scheduler


class LossyRewrite(NamedTuple):
    """The lossy rewrite that causes a mismatch. The default value means that there is none."""

    description: str = ""  # A key of the backend's `lossy`. Disabling it makes the case pass.
    is_within_bound: bool = False  # Whether quantization steps explain the size of the error.


def find_lossy_rewrite(scheduler: Scheduler, case: Case, failure: Result) -> LossyRewrite:
    """Return the subject's `lossy` rewrite that causes `failure`. `case` holds its content.

    If several do so together and within the bound, return the first that changes the result.
    """
    if failure.outcome is not Outcome.MISMATCH:
        return LossyRewrite()
    contributing = {}
    for description, options in scheduler.get_loaded_subject().lossy.items():
        if (result := run_with_options(scheduler, case, options)).outcome is Outcome.PASS:
            return LossyRewrite(description, _is_within_bound(scheduler, case, failure))
        if result.differences != failure.differences:
            contributing[description] = options
    if len(contributing) > 1:
        combined = scheduler
        for options in contributing.values():
            combined = _add_options(combined, case, options)
        is_fixed = combined.run_case(case).outcome is Outcome.PASS
        if is_fixed and _is_within_bound(scheduler, case, failure):
            return LossyRewrite(next(iter(contributing)), True)
    return LossyRewrite()


def is_lossy_by_design(scheduler: Scheduler, case: Case, failure: Result) -> bool:
    """Return whether `failure` is exempt, without running anything on an unquantized model."""
    assert isinstance(case.source, InMemorySource)
    if failure.outcome is not Outcome.MISMATCH:
        return False
    model = load_graph(case.source.content.model)
    is_quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    return is_quantized and find_lossy_rewrite(scheduler, case, failure).is_within_bound


def run_with_options(scheduler: Scheduler, case: Case, overrides: dict[str, Any]) -> Result:
    """Run `case` with `overrides` merged into its backend options; dicts and lists are extended."""
    return _add_options(scheduler, case, overrides).run_case(case)


def _add_options(scheduler: Scheduler, case: Case, overrides: dict[str, Any]) -> Scheduler:
    """Return `scheduler` with `overrides` merged into the backend options of `case`."""
    options, merged = scheduler.get_backend_options(case), dict(overrides)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(options.get(key), dict):
            merged[key] = options[key] | value
        elif isinstance(value, list) and isinstance(options.get(key), list):
            merged[key] = options[key] + value
    return scheduler.copy_with_options(backend_options=options | merged)


def _is_within_bound(scheduler: Scheduler, case: Case, failure: Result) -> bool:
    """Return whether quantization steps explain the size of every difference in `failure`."""
    assert isinstance(case.source, InMemorySource)
    content = case.source.content
    if failure.segment or any(not item.has_only_wrong_values for item in failure.differences):
        return False  # No bound is derived for a segment.
    try:
        with np.errstate(all="ignore"):
            bounds = {
                index: compute_error_bounds(load_graph(content.model), content.data_sets[index])
                for index in {item.data_set for item in failure.differences}
            }
    except Exception:  # The reference may lack an operator. With no bound, nothing is exempt.
        return False
    if not (outputs := scheduler.compute_outputs(case, content)):
        return False
    for item in failure.differences:
        index, data = content.output_names.index(item.output), content.data_sets[item.data_set]
        actual, expected = outputs[item.data_set][index], data.outputs[index]
        if not is_within_bounds(actual, expected, bounds[item.data_set][item.output], case):
            return False
    return True
