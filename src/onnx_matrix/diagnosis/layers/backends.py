"""Compares the intermediate tensors of backends with the exact ones."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import OutputRule
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.comparison.outputs import compare_outputs, derive_noise
from onnx_matrix.comparison.tolerance import find_nonfinite_errors, is_inexact
from onnx_matrix.diagnosis.layers.model import (
    TensorBatches,
    Tensors,
    TracedModel,
    compute_relative_error,
    make_runs,
)
from onnx_matrix.execution.client import Worker
from onnx_matrix.execution.pipeline import execute_once
from onnx_matrix.execution.run_options import RunOptions
from onnx_matrix.oracles.exact import get_quantization
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.layers import BackendErrors, Layer
from onnx_matrix.reduction.extraction import add_graph_outputs
from onnx_matrix.reference.boundary import export_value, import_value
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.interpreter import Run, Value
from onnx_matrix.reference.simulation import SAMPLE_COUNT
from onnx_matrix.reference.tensor import simulate_rounding


class _ExecutionError(Exception):
    """A backend did not return the tensors that were requested."""


def compare_backends(
    model: TracedModel, data_set: DataSet, workers: Sequence[Worker]
) -> list[BackendErrors]:
    """Return the errors of each of `workers` on `data_set`, which has the inputs of `model`."""
    rules = infer_output_rules(add_graph_outputs(model.reference.graph_model, model.tensors))
    comparers = [_BackendComparer(model, data_set, worker, rules) for worker in workers]

    def compare_tensor(name: str, value: Value) -> Value:
        for comparer in comparers if name in model.tensors else ():
            comparer.compare_tensor(name, value)
        return value

    outputs = model.evaluate_runs(make_runs(SAMPLE_COUNT), compare_tensor)
    return [comparer.compare_model_outputs(outputs) for comparer in comparers]


class _BackendComparer:
    """Collects the errors of the backend of `worker`, tensor by tensor."""

    def __init__(
        self, model: TracedModel, data_set: DataSet, worker: Worker, rules: dict[str, OutputRule]
    ) -> None:
        self._model, self._worker, self._rules = model, worker, rules
        self._data_set = data_set._replace(outputs=None)
        self._case = replace(model.reference.case, runs=1, is_repeated=False)
        self._regions = {name: model.find_region(name, model.tensors) for name in model.tensors}
        self._batches = TensorBatches(model, model.tensors, self._run_batch)
        self._layers: dict[str, Layer] = {}
        self._errors = BackendErrors(name=worker.backend.name)
        self._exposed_outputs: Tensors = {}  # From the last batch.
        self._node_outputs: dict[str, Value] = {}  # Of the node that was recomputed last.

    def compare_tensor(self, name: str, exact: Value) -> None:
        """Add the layer of the tensor `name`, which is `exact` in the runs of the whole model."""
        if self._errors.failure:
            return
        try:
            tensors = self._batches.load_batch(name)
        except _ExecutionError as error:
            self._errors.failure = f"with tensors exposed, {error}"
            return
        actual, node, rule = tensors[name], self._model.node_protos[name], self._rules[name]
        total_error = compute_relative_error(actual, export_value(exact.items[0]))
        sources = [self._layers[x] for x in self._regions[name].inputs if x in self._layers]
        inherited = max((layer.error for layer in sources), default=0)
        layer = self._layers[name] = Layer(name, node.name, node.op_type, total_error, inherited, 0)
        if local := self._recompute_node(name, tensors):
            layer.own = _compute_stable_error(actual, local)
            # Coarse rounding hides a node's fault in the noise that its inputs have accumulated.
            # Beside it, a node may lose what a whole float32 model is assumed to.
            is_coarse = rule.is_quantized or rule.precision != "float32"
            layer.is_beyond_noise = self._is_beyond_noise(
                name, actual, local, "float32" * is_coarse
            ) and (is_coarse or self._is_beyond_noise(name, actual, exact))
        if not self._errors.first_drifting and self._is_beyond_noise(name, actual, exact):
            self._errors.first_drifting = name

    def compare_model_outputs(self, exact: dict[str, Value]) -> BackendErrors:
        """Return all errors, with those of the outputs when no tensor is exposed."""
        errors = self._errors
        errors.layers = list(self._layers.values())
        try:
            outputs = self._run_model([])
        except _ExecutionError as error:
            return replace(errors, failure=str(error))
        errors.output_error = max(
            compute_relative_error(outputs[name], export_value(value.items[0]))
            for name, value in exact.items()
        )
        wrong_names = [x for x in exact if self._is_beyond_noise(x, outputs[x], exact[x])]
        errors.has_wrong_outputs = bool(wrong_names)
        errors.vanishes = bool(wrong_names and self._exposed_outputs) and not any(
            self._is_beyond_noise(x, self._exposed_outputs[x], exact[x]) for x in wrong_names
        )
        return errors

    def _run_batch(self, names: list[str]) -> Tensors:
        """Return the tensors `names`, and the inputs of their nodes from the same run."""
        infos = self._model.tensors
        needed = dict.fromkeys(x for name in names for x in (*self._regions[name].inputs, name))
        tensors = self._run_model([name for name in needed if name in infos])
        self._exposed_outputs = {x: tensors[x] for x in self._model.reference.content.output_names}
        for name in needed.keys() & infos.keys():
            # A backend may hold an intermediate tensor in another type, or a scalar as a vector.
            with suppress(TypeError, ValueError), np.errstate(all="ignore"):
                tensor = tensors[name] = np.asarray(tensors[name]).astype(
                    infos[name].dtype, copy=False
                )
                tensors[name] = tensor.reshape(infos[name].shape) if tensor.size == 1 else tensor
        return self._model.inputs | tensors

    def _run_model(self, names: list[str]) -> Tensors:
        """Return the backend's outputs, with the tensors `names` as additional ones."""
        content, infos = self._model.reference.content, self._model.tensors
        exposed = {
            name: onnx.helper.np_dtype_to_tensor_dtype(infos[name].dtype)
            for name in names
            if name not in content.output_names
        }
        content = CaseData(content.model, [*content.output_names, *exposed], [self._data_set])
        options = RunOptions(exposed=tuple(exposed.items()))
        execution = execute_once(self._worker, self._case, content, options)
        if not execution.outputs or len(execution.outputs[0]) != len(content.output_names):
            reason = str(execution.failure or "the number of outputs is wrong")
            raise _ExecutionError(f"{self._errors.name} fails: {summarize_message(reason)}")
        return dict(zip(content.output_names, execution.outputs[0], strict=True))

    def _recompute_node(self, name: str, tensors: Tensors) -> Value | None:
        """Return the tensor `name` from the backend's inputs of its node, which are in `tensors`.

        Return None if those inputs are invalid, or if ONNX leaves the result open.
        """
        if name not in self._node_outputs:
            region, runs = self._regions[name], make_runs(SAMPLE_COUNT)
            self._node_outputs = {}
            # A wrong shape or index from an earlier node may break any operator.
            with suppress(UndefinedError, ValueError, TypeError, LookupError):
                inputs = {x: self._import_tensor(x, tensors[x], runs) for x in region.inputs}
                outputs = self._model.evaluate_region(region, runs, inputs)
                self._node_outputs = {} if runs[0].simulation.open_points else outputs
        return self._node_outputs.pop(name, None)

    def _import_tensor(self, name: str, array: Any, runs: list[Run]) -> Value:
        """Return the backend's tensor `array` as a node's input in `runs`.

        The node may have read it in a wider type. So samples differ from it by one rounding, and
        have a finite value where it has overflowed.
        """
        item, info = import_value(array), self._model.tensors.get(name)
        if not info:
            return Value([item] * len(runs), has_float_source=True)
        if info.is_exact or not item.format.is_float or item.dtype.itemsize == 1:
            return info.flags._replace(items=[item] * len(runs))
        finite = np.clip(item.data, item.format.low, item.format.high)
        items = [
            simulate_rounding(simulation, finite if index else item.data, item.dtype, False, 2)
            for index, (simulation, _) in enumerate(runs)
        ]
        return info.flags._replace(items=items)

    def _is_beyond_noise(self, name: str, actual: Any, value: Value, precision: str = "") -> bool:
        """Return whether `actual` would be a mismatch as an output whose runs gave `value`.

        `precision` is the default for the case's own, which sets a minimum tolerance.
        """
        data_set = DataSet(self._data_set.inputs, [export_value(value.items[0])], {})

        def is_mismatch(samples: list[list[Any]]) -> bool:
            noise = derive_noise(case, [name], data_set, samples, [get_quantization(value)])
            content = CaseData(b"", [name], [data_set._replace(noise=noise)])
            return all(compare_outputs([[actual]], x, content).differences for x in cases)

        rule = self._case.outputs.get(name) or self._rules[name]
        case = replace(
            self._case,
            outputs={name: rule},
            has_derived_tolerance=True,
            precision=self._case.precision or precision,
        )
        # A fixed tolerance of the case may be wider than the noise.
        cases = [case] + [self._case] * (not self._case.has_derived_tolerance)
        # A tensor within one rounding needs no samples.
        return is_mismatch([]) and is_mismatch([[export_value(x)] for x in value.items[1:]])


def _compute_stable_error(actual: Any, value: Value) -> float:
    """Return the error of `actual` against `value`, except where rounding decides on overflow."""
    expected = export_value(value.items[0])
    if is_inexact(expected) and np.shape(actual) == expected.shape == value.items[1].shape:
        is_unstable = find_nonfinite_errors(export_value(value.items[1]), expected)
        actual = np.where(is_unstable, expected, actual)
    return compute_relative_error(actual, expected)
