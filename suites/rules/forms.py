"""The official cases as exporters write them: with initializers and symbolic dimensions."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from kit import Case, Data, evaluate, is_valid_model, iterate_official_cases, type_of
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

# onnx.reference's MaxPool loops in Python, which takes seconds for an input larger than this.
_MAX_REFERENCE_ELEMENTS = 10_000


def cases() -> Iterator[Case]:
    for case in iterate_official_cases():
        graph, (inputs, _) = case.model.graph, case.data_sets[0]
        if not inputs or not all(
            v.type.HasField("tensor_type") for v in (*graph.input, *graph.output)
        ):
            continue
        if len(inputs) > 1:
            yield from _generate_form(case, "weights", [0], case.data_sets, is_symbolic=False)
        if inputs[0].ndim:
            fed_indices, larger_data_sets = _make_larger_batch(case)
            yield from _generate_form(
                case,
                "symbolic",
                fed_indices,
                [*case.data_sets, *larger_data_sets],
                is_symbolic=True,
            )


def _generate_form(
    case: Case, form: str, fed_indices: list[int], data_sets: list[Data], is_symbolic: bool
) -> Iterator[Case]:
    """Yield `case` with all inputs but `fed_indices` as initializers, if that model is valid.

    With `is_symbolic`, every dimension of its inputs and outputs gets a name.
    """
    model = copy.deepcopy(case.model)
    model.ir_version = max(4, model.ir_version)  # From 4 on, a weight need not be an input too.
    graph = model.graph
    for index, value in reversed(list(enumerate(data_sets[0][0]))):
        if index not in fed_indices:
            graph.initializer.append(numpy_helper.from_array(value, graph.input.pop(index).name))
    for declared in (*graph.input, *graph.output) if is_symbolic else ():
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            is_batch = axis == 0 and len(data_sets) > 1
            dim.dim_param = "batch" if is_batch else f"{declared.name}_{axis}"
    if is_valid_model(model):
        form_data_sets = [
            ([inputs[index] for index in fed_indices], outputs) for inputs, outputs in data_sets
        ]
        yield Case(f"{case.name}_{form}", model, form_data_sets, case.settings)


def _make_larger_batch(case: Case) -> tuple[list[int], list[Data]]:
    """Return the indices of the batched inputs, and a data set with one more item if possible.

    Its expected values are the official ones, with the first item repeated. The reference evaluator
    only has to agree, which shows that the operator treats the items independently.
    """
    inputs, outputs = case.data_sets[0]
    batch = inputs[0].shape[:1]
    if batch == (0,) or any(output.shape[:1] != batch for output in outputs):
        return [0], []
    batched_indices = [
        index
        for index, value in enumerate(inputs)
        if (value.shape[:1], value.ndim) == (batch, inputs[0].ndim)
    ]
    # The indices of MaxPool continue across the batch, which the evaluator ignores.
    if case.model.graph.node[0].op_type == "MaxPool" and len(outputs) > 1:
        return [0], []
    for fed_indices in (batched_indices, [0]):
        if any(
            _may_encode_batch_size(value, batch[0])
            for index, value in enumerate(inputs)
            if index not in fed_indices
        ):
            continue
        larger_inputs = [
            _repeat_first_item(value) if index in fed_indices else value
            for index, value in enumerate(inputs)
        ]
        expected_outputs = [_repeat_first_item(output) for output in outputs]
        model = copy.deepcopy(case.model)
        for declared, value in zip(
            (*model.graph.input, *model.graph.output),
            (*larger_inputs, *expected_outputs),
            strict=True,
        ):
            declared.type.CopyFrom(type_of(value))
        with contextlib.suppress(Exception):  # The evaluator may raise anything for such inputs.
            if is_valid_model(model):
                _assert_reference_outputs(model, larger_inputs, expected_outputs)
                return fed_indices, [(larger_inputs, expected_outputs)]
    return [0], []


def _may_encode_batch_size(value: Any, batch: int) -> bool:
    """Return whether `value` may be a shape or per-item lengths, which the evaluator ignores."""
    is_list = value.ndim == 1 and value.dtype.kind == "i" and value.size > 1
    return bool(is_list and batch in (value.size, value[0]))


def _repeat_first_item(value: Any) -> Any:
    return np.concatenate([value, value[:1]])


def _assert_reference_outputs(
    model: onnx.ModelProto, inputs: list[Any], expected_outputs: list[Any]
) -> None:
    """Raise AssertionError unless evaluating `model` on `inputs` gives `expected_outputs`."""
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    is_slow = model.graph.node[0].op_type == "MaxPool" and inputs[0].size > _MAX_REFERENCE_ELEMENTS
    outputs = evaluate(model, feeds) if is_slow else ReferenceEvaluator(model).run(None, feeds)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert isinstance(actual, np.ndarray) and actual.shape == expected.shape
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
        else:
            assert actual.tolist() == expected.tolist() or actual.tobytes() == expected.tobytes()
