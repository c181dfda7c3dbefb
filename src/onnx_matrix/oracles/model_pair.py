"""A changed copy of a model and its original, with the conversion of values between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import Case, FileSource
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet
from onnx_matrix.cases.decoders.conversion import convert_call
from onnx_matrix.cases.decoders.generation import has_fine_arithmetic, omit_long_context
from onnx_matrix.cases.decoders.modes import LONG_CONTEXT
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.model_files import load_graph
from onnx_matrix.comparison.copies import is_lost_in_cast
from onnx_matrix.comparison.tolerance import is_inexact
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.reference.registry import get_dtype
from onnx_matrix.system.text import format_truncated_list


class ModelPair:
    """The copy in `case` and `content`, and its original. Values pass between them by name.

    Raise BrokenCaseError if their inputs or outputs have different names.
    """

    def __init__(
        self, case: Case, content: CaseData, original: Case, original_content: CaseData
    ) -> None:
        self._content = content
        self._graph = load_graph(content.model).graph
        self._original_graph = load_graph(original_content.model).graph
        # Both have read any --inputs. The original's count, as the copy may have rounded them.
        has_inputs_option = isinstance(case.source, FileSource) and case.source.options.inputs
        uses_copy_inputs = not case.has_generated_inputs and not has_inputs_option
        data_sets = (content if uses_copy_inputs else original_content).data_sets
        overridden = {name for data in data_sets for name in data.overrides or ()}
        inputs, original_inputs = (
            {x.name for x in get_required_inputs(graph)}
            | (overridden & {x.name for x in graph.input})
            for graph in (self._graph, self._original_graph)
        )
        ignored = {name for name, rule in case.outputs.items() if rule.overrides.ignore}
        outputs = (set(content.output_names) ^ set(original_content.output_names)) - ignored
        for kind, unmatched in (("input", inputs ^ original_inputs), ("output", outputs)):
            if unmatched:
                names = format_truncated_list(sorted(unmatched), 3)
                raise BrokenCaseError(f"only one of it and its original has the {kind} {names}")
        self.original, self.original_content = original, original_content
        if uses_copy_inputs:
            notes = original.notes and replace(original.notes, generated="")
            self.original = replace(original, has_generated_inputs=False, notes=notes)
            converted = [
                _convert_inputs(data, self._graph, self._original_graph) for data in data_sets
            ]
            self.original_content = original_content._replace(
                data_sets=converted, other_inputs=None
            )
        elif not has_fine_arithmetic(case.outputs):
            self.original, self.original_content = _omit_long_context(original, original_content)

    def convert_to_copy(self, original_content: CaseData) -> CaseData:
        """Return the copy with the inputs and the expected outputs of `original_content`."""
        source, target, names = self._original_graph, self._graph, self._content.output_names
        data_sets = [
            _convert_inputs(data, source, target)._replace(
                outputs=data.outputs
                and convert_values(data.outputs, source.output, target.output, is_lossless=True),
                allowed={
                    names.index(name): data.allowed[index]
                    for index, name in enumerate(original_content.output_names)
                    if index in data.allowed and name in names
                },
            )
            for data in original_content.data_sets
        ]
        return self._content._replace(data_sets=data_sets, other_inputs=None)

    def convert_to_original(self, outputs: list[Any]) -> list[Any]:
        """Return the copy's `outputs` for one data set in the original's order and types."""
        return convert_values(outputs, self._graph.output, self._original_graph.output)

    def list_narrowed_inputs(self) -> list[str]:
        """Return the names of the inputs that have a narrower float type in the copy."""
        sizes, original_sizes = (
            {
                info.name: dtype.itemsize
                for info in graph.input
                if (element_type := info.type.tensor_type.elem_type)
                if "float" in (dtype := get_dtype(element_type)).name
            }
            for graph in (self._graph, self._original_graph)
        )
        return [name for name, size in sizes.items() if size < original_sizes.get(name, 0)]


@contextmanager
def open_pair(case: Case, content: CaseData, original: Case) -> Iterator[ModelPair]:
    """Open `original`, and yield it paired with the copy in `case` and `content`."""
    with open_case(original) as opened:
        yield ModelPair(case, content, *opened)


def exclude_padding(case: Case, graph: onnx.GraphProto) -> Case:
    """Return `case` with the attention mask of its `graph`, if any, as each output's mask."""
    names = [info.name for info in get_required_inputs(graph)]
    if "attention_mask" not in names:
        return case
    index = names.index("attention_mask")
    rules = {
        name: replace(rule, mask_input=index) if rule.mask_input is None else rule
        for name, rule in case.outputs.items()
    }
    return replace(case, outputs=rules)


def _omit_long_context(case: Case, content: CaseData) -> tuple[Case, CaseData]:
    """Return `case` and `content` without the long context of a decoder, if they have one."""
    if not (notes := case.notes) or not notes.coverage or LONG_CONTEXT not in notes.coverage.modes:
        return case, content
    data_sets, description, coverage = omit_long_context(content.data_sets, notes.coverage)
    notes = replace(notes, generated=description, coverage=coverage)
    return replace(case, notes=notes), content._replace(data_sets=data_sets)


def _convert_inputs(data: DataSet, source: onnx.GraphProto, target: onnx.GraphProto) -> DataSet:
    """Return a data set with the inputs that `data` has for `source`, as `target` takes them."""
    inputs = convert_values(data.inputs, get_required_inputs(source), get_required_inputs(target))
    if not data.overrides:
        call = data.call and convert_call(data.call, source, target)
        return DataSet(inputs, None, {}, labels=data.labels, call=call)
    infos = [info for info in target.input if info.name in data.overrides]
    values = convert_values([data.overrides[info.name] for info in infos], infos, infos)
    overrides = {x.name: value for x, value in zip(infos, values, strict=True)}
    return DataSet(inputs, None, {}, overrides, labels=data.labels)


def convert_values(
    values: list[Any],
    sources: Sequence[onnx.ValueInfoProto],
    targets: Sequence[onnx.ValueInfoProto],
    is_lossless: bool = False,
) -> list[Any]:
    """Return `values`, which `sources` name, in the order and the types of `targets`.

    With `is_lossless`, a value that the target type cannot hold keeps its type.
    """
    by_name = dict(zip((info.name for info in sources), values, strict=False))

    def cast_value(value: Any, element_type: int) -> Any:
        if not element_type or not isinstance(value, np.ndarray) or value.dtype == object:
            return value
        if is_inexact(value) != ("float" in get_dtype(element_type).name):
            return value  # Between floats and integers lies a quantization, which is no cast.
        with np.errstate(all="ignore"):
            cast = value.astype(get_dtype(element_type))
        return value if is_lossless and is_lost_in_cast(value, cast) else cast

    return [cast_value(by_name.get(x.name), x.type.tensor_type.elem_type) for x in targets]
