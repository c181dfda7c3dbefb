"""Reads a model's stored data sets, and matches their values to its inputs and outputs."""

import copy
import functools
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases import archives, layout
from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.content import BrokenCaseError, DataSet
from onnx_matrix.cases.data_groups import group_data_files
from onnx_matrix.cases.decoders.calls import Call, clear_padding
from onnx_matrix.cases.protos import ValueFile, wrap_decode_errors
from onnx_matrix.cases.usages import get_element_type_name
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.system.errors import format_suggestion
from onnx_matrix.system.text import format_truncated_list

_LABELS_KEY = re.compile(r"(?i:labels?)(?:\.(.+))?")  # A suffix names the output.
# A tokenizer returns these for any model. At this value, one that lacks the input loses nothing.
_NEUTRAL_VALUES = {"attention_mask": 1, "token_type_ids": 0}

type _InputCompleter = Callable[[dict[str, Any]], tuple[dict[str, Any], Call | None]]


class _StoredValue(NamedTuple):
    """One stored input or output, which `read` decodes as the declared type."""

    side: str  # "input", "output" or "labels".
    position: int | None  # None if it is identified by name alone.
    name: str
    read: Callable[[onnx.TypeProto], Any]


def read_data_sets(
    model: onnx.ModelProto,
    model_path: Path,
    paths: Sequence[Path],
    fetch: Callable[[Path], Path] = Path,
    allows_mismatch: bool = False,
    casts_inputs: bool = False,
    weights: Collection[Path] = (),
    is_explicit: bool = False,
    ignores_outputs: bool = False,
    complete_inputs: _InputCompleter | None = None,
) -> list[DataSet]:
    """Read the data sets that `group_data_files` finds for `paths`, `weights` and `is_explicit`.

    Initializers that `model` omits are read from `model_path`. `fetch` resolves a Git LFS pointer.
    With `casts_inputs`, inputs are cast to this model's types. `ignores_outputs` is for data that
    may be another model's. Unless `allows_mismatch`, a value of the wrong type or shape raises
    BrokenCaseError. `complete_inputs` adds to the inputs of a data set that lacks some.
    """
    graph, data_sets = model.graph, []
    load_full_graph = functools.cache(lambda: onnx.load(model_path, "protobuf", False).graph)

    def read_initializer(index: int) -> Any:
        tensor = graph.initializer[index]
        with wrap_decode_errors(model_path):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor = copy.copy(load_full_graph().initializer[index])
            return onnx.numpy_helper.to_array(tensor, str(model_path.parent))

    # The one array in the one file of --inputs can only be the model's one input.
    is_sole_input = is_explicit and len(paths) == len(get_required_inputs(graph)) == 1
    # A converted text model has two extensions. The files of --inputs are not in OpenCV's layout.
    opencv_stem = "" if is_explicit else layout.get_stem(model_path.stem)
    for label, files in group_data_files(graph, paths, weights, is_explicit):
        try:
            items = [
                item
                for file in files
                for item in _read_stored_values(
                    graph, file, fetch, is_sole_input and file in paths, opencv_stem
                )
            ]
            sides = [[item for item in items if item.side == side] for side in ("input", "output")]
            call = None
            if complete_inputs and 0 < len(sides[0]) < len(get_required_inputs(graph)):
                sides[0], call = _add_missing_inputs(graph, sides[0], complete_inputs, casts_inputs)
            inputs, overrides = _match_inputs(graph, sides[0], read_initializer, casts_inputs)
            outputs, unknown_indices = _match_outputs(graph, [] if ignores_outputs else sides[1])
            labels = _match_labels([item for item in items if item.side == "labels"])
            data = DataSet(
                inputs,
                outputs and clear_padding(outputs, call),
                {},
                overrides,
                labels=labels,
                call=call,
            )
            if not allows_mismatch and (
                error_message := validate_data_set(graph, data, unknown_indices)
            ):
                raise BrokenCaseError(error_message)
            allowed = find_allowed_values(model, inputs, None if unknown_indices else outputs)
            allowed |= {index: {"is_unknown": True} for index in unknown_indices}
            data_sets.append(data._replace(allowed=allowed))
        except BrokenCaseError as error:
            raise BrokenCaseError(f"{label}: {error}") from error
        if (data.labels or {}).keys() != (data_sets[0].labels or {}).keys():
            raise BrokenCaseError(
                f"{label}: either every data set has the same labels, or none has"
            )
    return data_sets


def _read_stored_values(
    graph: onnx.GraphProto,
    path: Path,
    fetch: Callable[[Path], Path],
    is_sole_input: bool,
    opencv_stem: str,
) -> Iterator[_StoredValue]:
    """Yield the values in the .pb, .npy or .npz file `path`.

    With `is_sole_input`, a single array of an unknown name is the first input.
    """
    default_role = ("input", 0, "") if is_sole_input else None
    suffix, numbered = path.suffix.casefold(), layout.NUMBERED_STEM.fullmatch(path.stem)
    is_opencv_file = opencv_stem and layout.is_opencv_data_file(path)
    slot = layout.parse_opencv_name(path.name, opencv_stem) if is_opencv_file else None
    if numbered and suffix == ".pb" and not slot:
        slot = numbered[1].casefold(), int(numbered[2])
    if suffix == ".npz":
        if not (arrays := _read_npz(fetch(path))):
            raise BrokenCaseError(f"{path.name} holds no arrays")
        for key, array in arrays.items():
            if role := _parse_key(graph, key):
                yield _StoredValue(*role, _make_array_reader(array))
            elif default_role and len(arrays) == 1 and key != "inputs":
                yield _StoredValue(*default_role, _make_array_reader(array))
            elif key in ("inputs", "outputs") and np.ndim(array):
                # The Model Zoo of 2018 stacks a data set's tensors under these two keys.
                for index, tensor in enumerate(array):
                    role = _parse_key(graph, f"{key[:-1]}_{index}")
                    assert role
                    yield _StoredValue(*role, _make_array_reader(np.asarray(tensor)))
            elif key not in _NEUTRAL_VALUES or np.any(array != _NEUTRAL_VALUES[key]):
                raise BrokenCaseError(_describe_unknown_name(graph, key))
    elif suffix == ".pb" and slot:
        stored = ValueFile(fetch(path))
        yield _StoredValue(*slot, stored.name, stored.read_value)
    elif not (role := (*slot, "") if slot else _parse_key(graph, path.stem) or default_role):
        raise BrokenCaseError(_describe_unknown_name(graph, path.stem, path.suffix))
    elif suffix == ".pb":
        yield _StoredValue(*role, ValueFile(fetch(path)).read_value)
    else:
        file = fetch(path)
        with wrap_decode_errors(path):
            array = np.load(file, allow_pickle=False)
        yield _StoredValue(*role, _make_array_reader(array))


def _describe_unknown_name(graph: onnx.GraphProto, name: str, suffix: str = "") -> str:
    """Return the error message for a file or key `name` that matches no input or output."""
    names = [
        candidate + suffix
        for side, values in (("input", get_required_inputs(graph)), ("output", graph.output))
        for index, value in enumerate(values)
        for candidate in (value.name, f"{side}_{index}", "labels")
    ]
    return (
        f'"{name}{suffix}" is no input or output of the '
        f"model.{format_suggestion(name + suffix, names)}"
    )


def _read_npz(file: Path) -> dict[str, Any]:
    """Return the arrays in `file`. Raise BrokenCaseError if it is corrupt or too large."""
    with wrap_decode_errors(file), zipfile.ZipFile(file) as zipped:
        if sum(item.file_size for item in zipped.infolist()) > archives.MAX_UNPACKED_BYTES:
            raise BrokenCaseError(f"it unpacks to more than {archives.MAX_UNPACKED_BYTES >> 30} GB")
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)


def _parse_key(graph: onnx.GraphProto, key: str) -> tuple[str, int | None, str] | None:
    """Return the side, position and name that `key` denotes, or None if it denotes no value."""
    for side, declared in (("input", graph.input), ("output", graph.output)):
        if any(value.name == key for value in declared):
            return side, None, key
    if (match := _LABELS_KEY.fullmatch(key)) and (
        not match[1] or any(value.name == match[1] for value in graph.output)
    ):
        return "labels", None, match[1] or ""
    if numbered := layout.NUMBERED_STEM.fullmatch(key.replace("arr_", "input_")):
        return numbered[1].casefold(), int(numbered[2]), ""
    return (key.casefold(), 0, "") if key.casefold() in ("input", "output") else None


def _make_array_reader(array: Any) -> Callable[[onnx.TypeProto], Any]:
    """Return a function that gives `array` in native byte order, with any strings as objects."""
    return lambda _: wire.decode(wire.encode({}, array))[1]


def _add_missing_inputs(
    graph: onnx.GraphProto,
    items: list[_StoredValue],
    complete_inputs: _InputCompleter,
    casts_inputs: bool,
) -> tuple[list[_StoredValue], Call | None]:
    """Return an item for each required input, from the fewer `items`, and the call that they are.

    Items without the names of inputs are the first inputs. Raise BrokenCaseError if an input is
    still missing.
    """
    required, names = get_required_inputs(graph), {item.name for item in items}
    declared = [value for value in required if value.name in names]
    declared = declared if len(declared) == len(items) else required[: len(items)]
    stored = {}
    for info, value in zip(declared, _match_values(items, declared), strict=True):
        stored[info.name] = _cast_input(value, info.type) if casts_inputs else value
        if mismatch := _describe_mismatch(stored[info.name], info.type):
            raise BrokenCaseError(f'input "{info.name}" {mismatch}')
    values, call = complete_inputs(stored)
    if missing_names := [f'"{info.name}"' for info in required if info.name not in values]:
        raise BrokenCaseError(
            f"it has {len(items)} inputs, and the model {len(required)}. "
            f"It lacks {format_truncated_list(missing_names, 3)}."
        )
    return [_StoredValue("input", None, x, _make_array_reader(values[x])) for x in values], call


def _match_inputs(
    graph: onnx.GraphProto,
    items: list[_StoredValue],
    read_initializer: Callable[[int], Any],
    casts_inputs: bool,
) -> tuple[list[Any], dict[str, Any] | None]:
    """Return the inputs in order and, if any overrides an initializer, all of them by name."""
    fed = get_required_inputs(graph)
    if fed and not items:
        raise BrokenCaseError("it has outputs, and no inputs to go with them")
    names = [item.name for item in items]
    declared = {value.name: value for value in graph.input}
    if len(items) > len(fed) and set(names) <= declared.keys():
        supplied = [value for value in graph.input if value.name in names or value in fed]
    else:
        supplied = list(graph.input) if len(items) == len(graph.input) else fed
    values = dict(
        zip((value.name for value in supplied), _match_values(items, supplied), strict=True)
    )
    if casts_inputs:
        values = {name: _cast_input(value, declared[name].type) for name, value in values.items()}
    unchanged_names = [
        tensor.name
        for index, tensor in enumerate(graph.initializer)
        if tensor.name in values and wire.is_identical(values[tensor.name], read_initializer(index))
    ]
    overrides = {name: value for name, value in values.items() if name not in unchanged_names}
    return [values[value.name] for value in fed], overrides if len(overrides) > len(fed) else None


def _cast_input(value: Any, declared: onnx.TypeProto) -> Any:
    """Return `value` cast to the `declared` type, which may round floats.

    Any other value that a cast would change is returned unchanged, and so fails validation.
    """
    if not isinstance(value, np.ndarray) or not (element := declared.tensor_type.elem_type):
        return value
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    names = value.dtype.name, dtype.name
    with np.errstate(all="ignore"):
        if all("float" in name for name in names):
            return value.astype(dtype)
        is_exact = all("int" in name for name in names) and (value.astype(dtype) == value).all()
    return value.astype(dtype) if is_exact else value


def _match_labels(items: list[_StoredValue]) -> dict[str, Any] | None:
    """Return the labels in `items` by the output that they name or "", or None without any."""
    if len({item.name for item in items}) < len(items):
        raise BrokenCaseError("it has its labels twice")
    declared = onnx.helper.make_tensor_type_proto(onnx.TensorProto.UNDEFINED, None)
    return {item.name: item.read(declared) for item in items} or None


def _match_outputs(
    graph: onnx.GraphProto, items: list[_StoredValue]
) -> tuple[list[Any] | None, list[int]]:
    """Return the expected outputs, and the indices of those that are not stored.

    If only some outputs are stored, they must be identified by name.
    """
    if not items:
        return None, []
    names = {item.name for item in items}
    stored = [value for value in graph.output if value.name in names]
    if len(stored) != len(items) or len(items) == len(graph.output):
        return _match_values(items, graph.output), []
    values = dict(zip((value.name for value in stored), _match_values(items, stored), strict=True))
    return [values.get(value.name) for value in graph.output], [
        index for index, value in enumerate(graph.output) if value.name not in values
    ]


def validate_data_set(
    graph: onnx.GraphProto, data: DataSet, unknown_indices: Sequence[int] = ()
) -> str:
    """Return an error message for the first value of the wrong type or shape, or "".

    The outputs at `unknown_indices` are not checked.
    """
    declared = {value.name: value for value in graph.input}
    values = [
        *(
            ("input", value, info)
            for value, info in zip(data.inputs, get_required_inputs(graph), strict=True)
        ),
        *(("input", value, declared[name]) for name, value in (data.overrides or {}).items()),
        *(
            ("output", value, graph.output[index])
            for index, value in enumerate(data.outputs or ())
            if index not in unknown_indices
        ),
    ]
    mismatches = (
        (side, info.name, _describe_mismatch(value, info.type)) for side, value, info in values
    )
    return next(
        (
            f'{side} "{name}" {error_message}'
            for side, name, error_message in mismatches
            if error_message
        ),
        "",
    )


def _match_values(items: list[_StoredValue], declared: Sequence[onnx.ValueInfoProto]) -> list[Any]:
    """Return the values of `items` in the order of `declared`, matched by name or by position."""
    if not items and not declared:
        return []
    side = items[0].side
    if len(items) != len(declared):
        raise BrokenCaseError(f"it has {len(items)} {side}s, and the model {len(declared)}")
    names = [value.name for value in declared]
    if sorted(item.name for item in items) == sorted(names) and len(set(names)) == len(names):
        items = sorted(items, key=lambda item: names.index(item.name))
    else:
        if unknown_names := [
            item.name for item in items if item.position is None and item.name not in names
        ]:
            raise BrokenCaseError(
                f'"{unknown_names[0]}" is not among the {side}s that the model needs'
            )
        positions = [
            names.index(item.name) if item.position is None else item.position for item in items
        ]
        # Numbers may start at 1, unless a name already gives some item an index, which is from 0.
        start = min(*positions, all(item.position is not None for item in items))
        if sorted(positions) != list(range(start, start + len(items))):
            raise BrokenCaseError(f"its {side}s are numbered {sorted(positions)}")
        items = [items[positions.index(position)] for position in sorted(positions)]
    return [item.read(value.type) for item, value in zip(items, declared, strict=True)]


def _describe_mismatch(value: Any, declared: onnx.TypeProto) -> str:
    """Return how `value` differs from its `declared` type and shape, or "" if it does not."""
    kind = declared.WhichOneof("value")
    if kind == "optional_type":
        return "" if value is None else _describe_mismatch(value, declared.optional_type.elem_type)
    if kind == "sequence_type" and isinstance(value, list):
        element = onnx.TypeProto()
        element.CopyFrom(declared.sequence_type.elem_type)
        if element.HasField("tensor_type"):
            element.tensor_type.ClearField("shape")
        return next(filter(None, (_describe_mismatch(item, element) for item in value)), "")
    if kind is None or (kind == "map_type" and isinstance(value, dict)):
        return ""
    if kind != "tensor_type" or not isinstance(value, np.ndarray):
        return f"is no {kind.removesuffix('_type')}, which the model declares"
    tensor = declared.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    has_declared_shape = not tensor.HasField("shape") or (
        len(dims) == value.ndim
        and all(expected in (None, size) for expected, size in zip(dims, value.shape, strict=True))
    )
    if has_declared_shape and wire.get_type_name(value.dtype) == get_element_type_name(
        tensor.elem_type
    ):
        return ""
    actual = f"{wire.get_type_name(value.dtype)}[{','.join(map(str, value.shape))}]"
    expected = (
        f"{get_element_type_name(tensor.elem_type)}[{','.join(str(dim or '?') for dim in dims)}]"
    )
    return f"is {actual}, and the model declares {expected}"
