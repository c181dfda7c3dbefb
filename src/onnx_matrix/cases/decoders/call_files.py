"""Reads and writes calls.json, which links saved data sets into their sequences."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from onnx_matrix.cases.content import BrokenCaseError, DataSet
from onnx_matrix.cases.decoders.calls import Call

_FILE_NAME = "calls.json"


def write_calls(directory: Path, data_sets: Sequence[DataSet]) -> None:
    """Write the calls of `data_sets` to `directory`, if they have any."""
    if any(calls := [data.call for data in data_sets]):
        (directory / _FILE_NAME).write_bytes(msgspec.json.encode(calls))


def attach_calls(directory: Path, data_sets: list[DataSet], output_count: int) -> list[DataSet]:
    """Return `data_sets` with the calls in `directory`, if it has any.

    Raise BrokenCaseError if they do not fit the data sets, or a model with `output_count` outputs.
    """
    if not (path := directory / _FILE_NAME).is_file():
        return data_sets
    try:
        calls = msgspec.json.decode(path.read_bytes(), type=list[Call | None])
    except msgspec.DecodeError as error:
        raise BrokenCaseError(f"{_FILE_NAME}: {error}") from error
    if len(calls) != len(data_sets):
        raise BrokenCaseError(
            f"{_FILE_NAME} describes {len(calls)} data sets, and there are {len(data_sets)}"
        )
    kept_inputs = set[int]()
    for index, (call, data) in enumerate(zip(calls, data_sets, strict=True)):
        fed, kept = call.links if call else ((), ())
        if call and not (kept_inputs.issuperset(fed) and _is_consistent(call, data, output_count)):
            raise BrokenCaseError(
                f"{_FILE_NAME}: call {index} does not fit this model and its data"
            )
        kept_inputs = {target for _, target in kept} | (kept_inputs if fed else set())
    return [data._replace(call=call) for call, data in zip(calls, data_sets, strict=True)]


def _is_consistent(call: Call, data: DataSet, output_count: int) -> bool:
    """Return whether each index in `call` is in range, and each of its masks is rectangular."""
    padded = [output for padding in call.padding for output in padding.outputs]
    outputs = [call.logits or 0, *(item[0] for item in (*call.links.kept_outputs, *padded))]
    return (
        not data.overrides
        and all(0 <= index < output_count for index in outputs)
        and all(0 <= target < len(data.inputs) for _, target in call.links.kept_outputs)
        and all(0 <= batch_axis != length_axis >= 0 for _, batch_axis, length_axis in padded)
        and all(len(set(map(len, padding.mask))) == 1 for padding in call.padding)
    )
