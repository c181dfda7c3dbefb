"""Decodes a regular case from memory, which is much faster than reading it from a directory."""

from collections.abc import Sequence

import msgspec
import onnx
from google.protobuf.message import DecodeError

from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.content import Array, BrokenCaseError, DataSet
from onnx_matrix.cases.settings import Settings
from onnx_matrix.protocol.data_files import CaseFiles
from onnx_matrix.protocol.model_backend import get_required_inputs

_MAX_DATA_SETS = 10  # Up to here, the order of their directories' names is unambiguous.


def decode_regular_case(files: CaseFiles) -> tuple[onnx.ModelProto, list[DataSet], Settings] | None:
    """Return the model, data sets and settings in `files`, or None if the case is not regular.

    A regular case is valid, has no functions, and has a numeric tensor of the declared name and
    type for each required input and each output. Any other needs `read_data_sets`.
    """
    try:
        model = onnx.ModelProto.FromString(files.model)
        graph, data_sets = model.graph, []
        if model.functions or not graph.output or len(files.data_sets) > _MAX_DATA_SETS:
            return None
        input_infos = get_required_inputs(graph)
        for data_files in files.data_sets:
            if len(data_files) != len(input_infos) + len(graph.output):
                return None
            inputs = _decode_tensors(data_files, "input", input_infos)
            outputs = _decode_tensors(data_files, "output", graph.output)
            allowed = find_allowed_values(model, inputs, outputs)
            data_sets.append(DataSet(inputs, outputs, allowed, None))
        # msgspec keeps the last value of a duplicate key, which a dict's JSON text cannot have.
        return model, data_sets, msgspec.json.decode(files.settings, type=Settings)
    except BrokenCaseError, DecodeError, KeyError, TypeError, ValueError:
        return None


def _decode_tensors(
    data_files: dict[str, bytes], side: str, declared: Sequence[onnx.ValueInfoProto]
) -> list[Array]:
    """Return the arrays in the `data_files` of `side`, which is "input" or "output".

    Raise KeyError if a file is missing, and ValueError unless it is the `declared` numeric tensor.
    """
    arrays = []
    for index, value in enumerate(declared):
        tensor = onnx.TensorProto.FromString(data_files[f"{side}_{index}.pb"])
        if (
            (tensor.name, tensor.data_type) != (value.name, value.type.tensor_type.elem_type)
            or tensor.data_type in (tensor.UNDEFINED, tensor.STRING)
            or tensor.data_location == tensor.EXTERNAL
        ):
            raise ValueError(f"{side} {index} is not the declared numeric tensor")
        arrays.append(onnx.numpy_helper.to_array(tensor))
    return arrays
