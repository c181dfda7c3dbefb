"""Finds where a float16 or quantized copy loses accuracy, and the nodes that must stay float32."""

import bisect
import functools
import math
from collections.abc import Iterable

import numpy as np

from onnx_matrix.comparison.tensors import round_error
from onnx_matrix.diagnosis.layers.hybrid import HybridModel, compute_loss
from onnx_matrix.diagnosis.layers.model import (
    TensorBatches,
    Tensors,
    TracedModel,
    compute_relative_error,
    make_runs,
)
from onnx_matrix.records.layers import CopyLoss, SensitiveNode, TensorLoss
from onnx_matrix.reference.boundary import export_value
from onnx_matrix.reference.graph import Node
from onnx_matrix.reference.interpreter import Value
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import compute_max_abs

# Between the errors of float32 arithmetic, near 1e-7, and of one float16 rounding, near 2e-4.
_MIN_LOSS = 1e-5
_UNDERFLOW_ERROR = 2**-5.5  # A tensor with this error has lost half of float16's 11 bits.
# Each group, and each half of a split group, takes one run of the original.
_MAX_GROUP_COUNT, _MAX_SPLIT_COUNT = 48, 12


def measure_loss(
    original: TracedModel, copy: TracedModel, all_inputs: Iterable[Tensors]
) -> CopyLoss:
    """Return what `copy` loses against `original`. Its range is checked on `all_inputs`."""
    range_errors = _find_range_errors(copy, all_inputs)
    hybrid = HybridModel(original, copy, range_errors)
    own_losses = hybrid.measure_own_losses()
    reasons = {
        name: range_errors[tensor]
        for name, (_, region, _) in hybrid.replacements.items()
        for tensor in (*region.inputs, *(x for node in region.nodes for x in node.outputs))
        if tensor in range_errors
    }
    lossy = [name for name, loss in own_losses.items() if loss > _MIN_LOSS and name not in reasons]
    total_error = hybrid.measure_output_error([*lossy, *reasons])
    errors = dict[str, float]()

    @functools.cache
    def measure_remainder(count: int) -> float:
        """Return the output error if `reasons` and the first `count` of `errors` stay float32."""
        kept = set(list(errors)[:count])
        return hybrid.measure_output_error([name for name in lossy if name not in kept])

    kept_count = 0
    if measure_remainder(0) > (target := max(total_error / 2, _MIN_LOSS)):
        errors |= _rank_tensors(hybrid, lossy)
        counts = range(len(errors))
        kept_count = bisect.bisect_left(counts, True, key=lambda n: measure_remainder(n) <= target)
    reasons |= dict.fromkeys(list(errors)[:kept_count], "loss")
    nodes = {
        output: SensitiveNode(output, node.name, node.op_type, reason, errors.get(name))
        for name, reason in reasons.items()
        for output in hybrid.replacements[name].original_names
        for node in [original.node_protos[output]]
    }
    return CopyLoss(
        original=original.reference.case.id,
        output_error=total_error,
        remaining_error=measure_remainder(kept_count),
        keep_float32=list(dict.fromkeys(item.node for item in nodes.values() if item.node)),
        nodes=list(nodes.values()),
        tensors=_compare_tensors(original, copy, hybrid, own_losses),
    )


def _find_range_errors(copy: TracedModel, all_inputs: Iterable[Tensors]) -> dict[str, str]:
    """Return "overflow" or "underflow" for each float16 tensor whose exact values have either."""
    errors, infinite_names = dict[str, str](), set[str]()

    def check_range(name: str, value: Value) -> Value:
        item, node = value.items[0], copy.node_protos[name]
        if _has_infinity(np.asarray(item.data)):
            infinite_names.add(name)
        if item.dtype != np.float16:
            return value
        rounded, scale = export_value(item).astype(float), compute_max_abs(item.data)
        # A Cast overflows in the exact run too.
        is_finite_cast = node.op_type == "Cast" and node.input[0] not in infinite_names
        if np.any(np.isinf(rounded) & (is_finite_cast | np.isfinite(item.data))):
            if not _is_masked_softmax_input(rounded, copy.readers[name]):
                errors[name] = "overflow"
        elif (
            0 < scale < math.inf
            and compute_relative_error(rounded / scale, item.data / scale) > _UNDERFLOW_ERROR
        ):
            errors.setdefault(name, "underflow")
        return value

    if any(info.dtype == np.float16 for info in copy.tensors.values()):
        for inputs in all_inputs:
            infinite_names = {name for name, value in inputs.items() if _has_infinity(value)}
            copy.evaluate_runs(make_runs(), check_range, inputs)
    return errors


def _is_masked_softmax_input(data: Array, readers: list[Node]) -> bool:
    """Return whether `readers` are Softmax nodes, in which the infinities of `data` give 0."""
    return bool(readers) and all(
        node.op == "Softmax" and np.isfinite(data.max(node.attributes.get("axis", -1))).all()
        for node in readers
    )


def _has_infinity(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isinf(value).any())


def _rank_tensors(hybrid: HybridModel, names: list[str]) -> dict[str, float]:
    """Return the output error that each of `names` causes alone, in descending order.

    Many tensors are measured in groups of adjacent ones, which share the group's squared error.
    """
    count = min(len(names), _MAX_GROUP_COUNT)
    groups = [
        tuple(names[index * len(names) // count : (index + 1) * len(names) // count])
        for index in range(count)
    ]
    errors = {group: hybrid.measure_output_error(group) for group in groups}
    for _ in range(_MAX_SPLIT_COUNT):
        if group := max((x for x in errors if len(x) > 1), key=errors.__getitem__, default=()):
            del errors[group]
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            errors |= {half: hybrid.measure_output_error(half) for half in halves}
    shares = {x: round_error(y / math.sqrt(len(key))) for key, y in errors.items() for x in key}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _compare_tensors(
    original: TracedModel, copy: TracedModel, hybrid: HybridModel, own_losses: dict[str, float]
) -> list[TensorLoss]:
    """Return the errors of the exact and of the simulated tensors of `copy`."""
    original_names = {item.copy_name: name for name, item in hybrid.replacements.items()}
    losses: list[TensorLoss] = []

    def compute_originals(names: list[str]) -> Tensors:
        tensors = dict.fromkeys(names)

        def store_tensor(name: str, value: Value) -> Value:
            if name in tensors:
                tensors[name] = export_value(value.items[0])
            return value

        original.evaluate_runs(make_runs(), store_tensor)
        return tensors

    def compare_tensor(copy_name: str, value: Value) -> Value:
        if name := original_names.get(copy_name):
            expected, node = batches.load_batch(name)[name], original.node_protos[name]
            exact, simulated = (compute_loss(item.data, expected) for item in value.items)
            losses.append(
                TensorLoss(name, node.name, node.op_type, exact, simulated, own_losses[name])
            )
        return value

    ordered = [original_names[name] for name in copy.tensors if name in original_names]
    batches = TensorBatches(original, ordered, compute_originals)
    copy.evaluate_runs(make_runs(1), compare_tensor)
    return losses
