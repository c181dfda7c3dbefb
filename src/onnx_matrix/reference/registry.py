"""The registry of operator implementations, and lookup of their ONNX schemas."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

# Each function takes inputs by position and attributes by name. It may also declare the parameters
# `version` (of its schema), `output_count` and `output_names`. One that has subgraphs is a
# generator: `outputs = yield graph, inputs`. One outside the default domain is named `domain.Op`.
OPERATORS: dict[str, Callable[..., Any]] = {}
NAN_OPERATORS: set[str] = set()  # For the others, ONNX does not specify what a NaN gives.

ML_DOMAIN = "ai.onnx.ml"
# The version of that domain that a generated graph imports, by the first opset that it goes with.
_ML_VERSIONS = {23: 5, 20: 4, 16: 3, 10: 2, 0: 1}

# Those whose result jumps where a float input crosses a threshold. A simulation moves that input
# far enough to find every such tie.
DISCONTINUOUS_OPERATORS = {
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
    *("Floor", "Ceil", "Round", "Sign"),
    *("Mod", "ThresholdedRelu", "Shrink", "ArgMax", "ArgMin", "Hardmax", "TopK", "NonZero"),
    *("NonMaxSuppression", "OneHot", "Unique", "Range"),
}


def operator[Operator: Callable[..., Any]](
    *names: str, accepts_nan: bool = False, is_discontinuous: bool = False
) -> Callable[[Operator], Operator]:
    """Return a decorator that registers a function as the operators `names`."""

    def register_function(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        NAN_OPERATORS.update(names if accepts_nan else ())
        DISCONTINUOUS_OPERATORS.update(names if is_discontinuous else ())
        return function

    return register_function


class Parameter(NamedTuple):
    """A formal input or output of an operator."""

    name: str
    constraint: str  # Parameters that share one have the same type.
    types: frozenset[Any]  # Of a tensor, or of the tensors in a sequence.
    is_optional: bool
    is_variadic: bool
    kinds: frozenset[str]  # The values that it accepts: "tensor", "sequence" or "optional".
    ranks: frozenset[int] = frozenset()  # Empty if the operator's function checks the rank.


class Schema(NamedTuple):
    """The signature of one version of an operator."""

    version: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: dict[str, bool]  # Whether each is required.


VENDOR_SCHEMAS: dict[str, Schema] = {}  # By `domain.Op`, for operators that onnx does not define.


def get_domain_version(domain: str, opset: int) -> int:
    """Return the version of `domain` that a generated graph of the standard `opset` imports."""
    if domain != ML_DOMAIN:
        return 1
    return next(version for start, version in _ML_VERSIONS.items() if opset >= start)


@functools.cache
def get_schema(op: str, opset: int, domain: str = "") -> Schema | None:
    """Return the schema of `op` in `opset`, or None if it is absent or deprecated there.

    If `op` is `domain.Op`, return the schema that a generated graph of the standard `opset` uses.
    """
    if "." in op:
        domain, _, name = op.rpartition(".")
        return VENDOR_SCHEMAS.get(op) or get_schema(name, get_domain_version(domain, opset), domain)
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None
    if schema.deprecated:
        return None
    if schema.since_version < opset:
        return get_schema(op, schema.since_version, domain)
    return Schema(
        schema.since_version,
        tuple(map(_convert_parameter, schema.inputs)),
        tuple(map(_convert_parameter, schema.outputs)),
        {name: schema.attributes[name].required for name in sorted(schema.attributes)},
    )


def _convert_parameter(formal: Any) -> Parameter:
    """Return the Parameter for an input or an output of an `onnx.defs.OpSchema`."""
    (dtypes, kinds), option = _parse_types(frozenset(formal.types)), formal.option.name
    constraint = formal.type_str if formal.is_homogeneous else ""
    return Parameter(
        formal.name, constraint, dtypes, option == "Optional", option == "Variadic", kinds
    )


@functools.cache
def _parse_types(types: frozenset[str]) -> tuple[frozenset[Any], frozenset[str]]:
    """Return the dtypes and the kinds of value in `types`, which are like "seq(tensor(bool))"."""
    names = {text.rpartition("(")[2].rstrip(")") for text in types if "map(" not in text}
    # A parameter of type optional(T) also accepts a T, which is how a present value is fed.
    kinds = {"sequence" if "seq(" in text else "tensor" for text in types}
    return (
        frozenset(get_dtype(onnx.TensorProto.DataType.Value(name.upper())) for name in names),
        frozenset(kinds | {"optional" for text in types if "optional(" in text}),
    )


@functools.cache
def get_dtype(element_type: int) -> Any:
    """Return the numpy dtype for a `TensorProto.DataType` value."""
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


@functools.cache
def get_element_type(dtype: Any) -> int:
    """Return the `TensorProto.DataType` value for `dtype`."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
