"""Evaluate nodes and graphs, raising UndefinedError where there is no single correct result."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from . import (  # noqa: F401 (importing them fills OPERATORS)
    activations,
    attention,
    casts,
    contrib,
    control,
    detection,
    elementwise,
    indexing,
    matrices,
    ml,
    movement,
    networks,
    packing,
    quantization,
    random_draws,
    recurrent,
    reductions,
    sampling,
    sequences,
    signals,
    strings,
    windows,
)
from .conditions import UndefinedError, require
from .graph import Dims, Graph, Node
from .legacy import LEGACY_OPERATORS
from .registry import (
    DISCONTINUOUS_OPERATORS,
    NAN_OPERATORS,
    OPERATORS,
    Parameter,
    Schema,
    get_schema,
)
from .tensor import Tensor

Values = dict[str, Any]  # Tensors, sequences and optionals, by name.
SubgraphCalls = list[tuple[Graph, Values]]  # Each evaluation of a subgraph, with its values.
# The operators that accept an integer tensor whose quantization may have rounded either way.
_INEXACT_INTEGER_OPERATORS = {"DequantizeLinear", "Identity", "Transpose", "Reshape", "MaxPool"}
# By operator, the versions in which each of these attribute values is valid. The checker has none.
_MODE_VERSIONS = {
    "Pad": {"wrap": (19, math.inf)},
    "Resize": {"half_pixel_symmetric": (19, math.inf), "tf_half_pixel_for_nn": (11, 12)},
    "GridSample": {
        **dict.fromkeys(("bilinear", "bicubic"), (16, 19)),
        **dict.fromkeys(("linear", "cubic"), (20, math.inf)),
    },
    "ScatterElements": dict.fromkeys(("max", "min"), (18, math.inf)),
    "ScatterND": dict.fromkeys(("max", "min"), (18, math.inf)),
}
_CONTEXT_NAMES = ("version", "output_count", "output_names")
_KINDS = {
    Tensor: "tensor",
    sequences.SequenceValue: "sequence",
    sequences.OptionalValue: "optional",
}
_get_signature = functools.cache(inspect.signature)


def evaluate_graph(
    graph: Graph, opset: int, inputs: Mapping[str, Any], calls: SubgraphCalls | None = None
) -> Values:
    """Return every value of `graph` by name, and append its subgraph evaluations to `calls`.

    Call this under `np.errstate(all="ignore")`.
    """
    values = {
        **{name: Tensor.from_array(array) for name, array in graph.constants.items()},
        **inputs,
    }
    for node in graph.nodes:
        values.update(zip(node.outputs, evaluate_node(node, opset, values, calls), strict=False))
    values.pop("", None)
    return values


def evaluate_node(
    node: Node, opset: int, values: Values, calls: SubgraphCalls | None = None
) -> list[Any]:
    """Return the outputs of `node` in order, reading its inputs from `values`.

    Raise UndefinedError for a form that is invalid or not implemented, or an unspecified
    result. A TypeError or AttributeError is a bug in the operator, and propagates.
    """
    op, keywords = node.qualified_op, node.attributes
    schema, context_names = _check_form(op, opset, tuple(keywords), tuple(map(bool, node.inputs)))
    function = _bind_operator(OPERATORS[op], node, schema.version, keywords, context_names)
    inputs = [values[name] if name else None for name in node.inputs]
    bound_dtypes: dict[str, Any] = {}
    _check_types(inputs, schema.inputs, bound_dtypes)
    for x in inputs:
        if type(x) is Tensor:
            if not x.format.is_float:
                require(x.is_exact or op in _INEXACT_INTEGER_OPERATORS)
            elif op not in NAN_OPERATORS and math.isnan(x.max_abs):
                raise UndefinedError
    if node.domain:
        # These specify no result for an empty input, and their thresholds have no error bound.
        require(all(x.data.size for x in inputs if x))
        # The model's IR version, which follows from `opset`, limits the dtypes in any domain.
        constant_schema = get_schema("Constant", max(opset, 13))
        assert constant_schema
        require(all(x.dtype in constant_schema.outputs[0].types for x in inputs if x))
        # Nor does any standard operator, to which a function may expand, take bfloat16 before that.
        require(opset >= 13 or all(x.format.name != "bfloat16" for x in inputs if x))
        require(op not in DISCONTINUOUS_OPERATORS or all(x.is_exact for x in inputs if x))
    elif schema.version < 11 and op not in ("Softmax", "LogSoftmax", "Hardmax"):
        # Negative axes came with opset 11, though some operators had one as their default.
        require(min([0, keywords.get("axis", 0), *keywords.get("axes", ())]) >= 0)
    for mode, (first, last) in _MODE_VERSIONS.get(op, {}).items():
        require(first <= schema.version <= last or mode not in keywords.values())
    if schema.version < 8 and op in ("Sum", "Mean", "Max", "Min"):
        require(len({x.shape for x in inputs if x}) == 1)  # Broadcasting came with opset 8.
    if node.subgraphs:
        coroutine, results = function(*inputs), None
        while isinstance(step := resume_operator(node, coroutine, results), tuple):
            results = _call_subgraph(opset, values, calls, step[0], *step[1])
        outputs = step
    else:
        outputs = call_operator(node, function, inputs)
    _check_types(outputs, schema.outputs, bound_dtypes)
    return outputs


@functools.lru_cache(maxsize=1 << 15)
def _check_form(
    op: str, opset: int, attribute_names: tuple[str, ...], input_mask: tuple[bool, ...]
) -> tuple[Schema, list[str]]:
    """Return the schema of `op`, and those of `_CONTEXT_NAMES` that its function declares.

    Raise UndefinedError unless both accept these attributes, and the inputs in `input_mask`.
    """
    if not (schema := get_schema(op, opset)) or op not in OPERATORS:
        raise UndefinedError
    input_names = ["x" * is_present for is_present in input_mask]
    check_schema(Node(op, input_names, (), dict.fromkeys(attribute_names)), schema)
    return schema, _check_signature(OPERATORS[op], len(input_mask), attribute_names)


def check_schema(node: Node, schema: Schema) -> None:
    """Raise UndefinedError unless `schema` has the attributes of `node`, and it has each input."""
    require(schema.attributes.keys() >= node.attributes.keys())
    for index, formal in enumerate(schema.inputs):
        if formal.is_variadic:
            require(node.inputs and all(node.inputs[index:]))
        else:
            require(formal.is_optional or (index < len(node.inputs) and node.inputs[index]))


def find_operator(node: Node, opset: int) -> Callable[..., Any] | None:
    """Return the function of the inputs of `node` for a simulation, or None if there is none."""
    version = schema.version if (schema := get_schema(node.op, opset, node.domain)) else opset
    name = node.qualified_op
    if not (function := LEGACY_OPERATORS.get((name, version)) or OPERATORS.get(name)):
        return None
    attributes = {**_get_float_defaults(function, name, opset), **node.attributes}
    attributes.pop("consumed_inputs", None)  # A hint of opset 1 for reusing memory.
    try:
        context_names = _check_signature(function, len(node.inputs), tuple(attributes))
    except UndefinedError:
        return None
    return _bind_operator(function, node, version, attributes, context_names)


def call_operator(node: Node, function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of `node`, which `function` computes from `inputs`."""
    return _select_outputs(node, _call_checked(function, *inputs))


def resume_operator(
    node: Node, coroutine: control.Coroutine, results: list[Any] | None
) -> tuple[Graph, Sequence[Any]] | list[Any]:
    """Send `results` to `coroutine`. Return its next subgraph and inputs, or else its outputs."""
    try:
        return _call_checked(coroutine.send, results)  # type: ignore[no-any-return]
    except StopIteration as stop:
        return _select_outputs(node, stop.value)


def _call_checked(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ValueError, LookupError, ArithmeticError) as error:
        # Operators leave it to numpy to reject incompatible shapes and out-of-range indices.
        raise UndefinedError(str(error)) from error


def _select_outputs(node: Node, result: Any) -> list[Any]:
    """Return those outputs in an operator's `result` that `node` has."""
    outputs = result[: len(node.outputs)] if isinstance(result, list) else [result]
    require(len(outputs) == len(node.outputs))
    # numpy returns a str instead of a rank-0 array of objects.
    return [
        y.with_data(np.array(y.data, object)) if type(y) is Tensor and type(y.data) is str else y
        for y in outputs
    ]


def _bind_operator(
    function: Callable[..., Any],
    node: Node,
    version: int,
    attributes: Mapping[str, Any],
    context_names: Sequence[str],
) -> Callable[..., Any]:
    """Return `function` with `attributes` and its parameters `context_names` bound."""
    if not context_names:
        return functools.partial(function, **attributes) if attributes else function
    context = {"version": version, "output_count": len(node.outputs), "output_names": node.outputs}
    return functools.partial(function, **attributes, **{x: context[x] for x in context_names})


@functools.lru_cache(maxsize=1 << 15)
def _check_signature(
    function: Callable[..., Any], input_count: int, attribute_names: tuple[str, ...]
) -> list[str]:
    """Return those of `_CONTEXT_NAMES` that `function` declares.

    Raise UndefinedError unless it accepts these inputs and attributes.
    """
    signature = _get_signature(function)
    context_names = [name for name in _CONTEXT_NAMES if name in signature.parameters]
    try:
        signature.bind(*range(input_count), **dict.fromkeys([*attribute_names, *context_names]))
    except TypeError as error:
        raise UndefinedError from error
    return context_names


@functools.cache
def _get_float_defaults(function: Callable[..., Any], op: str, opset: int) -> dict[str, float]:
    """Return the float32 defaults in the schema of the standard `op` that `function` accepts."""
    # The defaults of Clip stand for no bound.
    if "." in op or not get_schema(op, opset) or op == "Clip":
        return {}
    parameters = _get_signature(function).parameters
    accepts_all = any(item.kind == item.VAR_KEYWORD for item in parameters.values())
    return {
        name: item.default_value.f
        for name, item in onnx.defs.get_schema(op, opset).attributes.items()
        if item.default_value.type == onnx.AttributeProto.FLOAT
        and (accepts_all or name in parameters)
    }


def _call_subgraph(
    opset: int, outer_values: Values, calls: SubgraphCalls | None, body: Graph, *inputs: Any
) -> list[Any]:
    """Return the outputs of `body` for `inputs`, checking both against their declared types."""
    for (dtype, dims), x in zip(body.inputs.values(), inputs, strict=True):
        _check_declared_type(x, dtype, dims)
    values = evaluate_graph(
        body, opset, {**outer_values, **dict(zip(body.inputs, inputs, strict=True))}
    )
    if calls is not None:
        calls.append((body, values))
    for name, (dtype, dims) in body.outputs.items():
        _check_declared_type(values[name], dtype, dims)
    return [values[name] for name in body.outputs]


def _check_declared_type(x: Any, dtype: Any, dims: Dims) -> None:
    """Raise UndefinedError unless `x` is a tensor of `dtype` whose shape matches `dims`."""
    require(type(x) is Tensor and x.dtype == dtype and x.rank == len(dims))
    require(
        all(
            expected == actual
            for expected, actual in zip(dims, x.shape, strict=True)
            if isinstance(expected, int)
        )
    )


def _check_types(
    values: Sequence[Any], formals: Sequence[Parameter], bound_dtypes: dict[str, Any]
) -> None:
    """Raise UndefinedError unless `values` match `formals` in count, kind, rank and dtype.

    `bound_dtypes` maps each type constraint to its dtype so far, and is updated.
    """
    count = len(formals)
    require(len(values) <= count or (formals and formals[-1].is_variadic))
    for index, value in enumerate(values):
        if value is not None:
            formal, dtype = formals[index if index < count else -1], value.dtype
            if (
                dtype not in formal.types
                or _KINDS[type(value)] not in formal.kinds
                or (formal.ranks and value.rank not in formal.ranks)
                or (
                    formal.constraint and bound_dtypes.setdefault(formal.constraint, dtype) != dtype
                )
            ):
                raise UndefinedError
