"""The traits of a graph case, each with the variants that lack it.

Running those variants is an ablation, which shows whether a failure needs the trait.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.generation.values import FLOAT32, INT32, INT64, UINT8
from onnx_matrix.reduction import simplifications
from onnx_matrix.reduction.editing import (
    NodeSite,
    convert_to_constant,
    convert_to_inputs,
    get_all_arrays,
    get_data_arrays,
    iterate_node_sites,
    list_data_axes,
    list_formals,
    list_optional_attributes,
    remove_input,
    reshape_arrays,
    resize_axes,
    transform_arrays,
)
from onnx_matrix.reduction.operator_forms import (
    iterate_forms_without,
    normalize_axes,
    remove_spatial_axis,
)
from onnx_matrix.reduction.tables import iterate_table_traits
from onnx_matrix.reduction.trials import TrialOutcome, Trials
from onnx_matrix.reference.graph import Graph
from onnx_matrix.reference.simulation import Array
from onnx_matrix.reference.tensor import Tensor

# Attributes and inputs that a node has whether or not a bug depends on them, such as its axes.
_STRUCTURAL_NAMES = re.compile(
    r"axis|axes|perm|keepdims|kernel_shape|strides|pads|group|trans.|hidden_size|num_\w+|\w+_heads"
    r"|to|value|sizes|scales|roi|split|\w*zero_point|min|max"
)
# The columns of the tables of ai.onnx.ml, without which a node is not valid.
_TABLE_NAMES = re.compile(
    r"(nodes|class|target|leaf|keys|values|cats)_(?!missing)\w+|n_\w+|membership_values|classlabels_\w+"
    r"|coefficients|support_vectors|kernel_params|rho"
)
_UNNAMED_VALUES = ("equation", "keep_aspect_ratio_policy", "pattern", "delimiter", "default_string")
_ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div", "Pow")
_MIN_LONG_AXIS = 16
_NONFINITE_PREDICATES: dict[str, Callable[[Array], Array]] = {
    "nan": np.isnan,
    "infinity": np.isposinf,
    "minus_infinity": np.isneginf,
}
NEGATIVE_AXIS, THREE_DIMENSIONS = "negative_axis", "3d"  # Labels.
# Samples of each class of scalar constants. A fusion or a kernel often tests for one class.
_SCALAR_SAMPLES: dict[str, list[float]] = {
    "two": [2],
    "power_of_two": [1, 1 / 4, 1 / 64],
    "other": [3, 0.37, 0.053],
}


class TraitKind(Enum):
    """What a trait says about a graph."""

    ATTRIBUTE = auto()
    INPUT = auto()  # An optional input is present.
    TYPE = auto()
    VALUES = auto()  # Empty, non-finite or large.
    SIGN = auto()
    SHAPE = auto()
    STORAGE = auto()  # Whether an operand is a constant.
    STRUCTURE = auto()  # An attribute or an input that most such nodes have, such as axes.
    SCALAR = auto()  # The class of the value of a scalar constant.
    OPSET = auto()
    DETAIL = auto()  # It only distinguishes a failure from an expected one, and is in no name.


class Trait(NamedTuple):
    """A property of a graph. `op` is the operator that has it, or "" for the whole graph."""

    kind: TraitKind
    label: str
    op: str = ""


type Variants = Callable[[], Iterable[GraphCase]]


class Ablation(NamedTuple):
    """The traits of a failing graph, by what their variants showed."""

    present: frozenset[Trait]
    needed: frozenset[Trait]  # A variant without it passes, and none fails.
    untested: frozenset[Trait]  # No variant gave a verdict.


def list_traits(graph_case: GraphCase) -> frozenset[Trait]:
    """Return the traits of the evaluated `graph_case`."""
    return frozenset(trait for trait, _ in _iterate_traits(graph_case))


def ablate_traits(trials: Trials | None, graph_case: GraphCase) -> Ablation:
    """Run variants of `graph_case` without each of its traits. With no `trials`, none runs."""
    traits = {outcome: set[Trait]() for outcome in TrialOutcome}
    for trait, make_variants in _iterate_traits(graph_case):
        outcome = trials.find_failing(make_variants())[0] if trials else TrialOutcome.INCONCLUSIVE
        traits[outcome].add(trait)
    needed = frozenset(traits[TrialOutcome.PASSES])
    return Ablation(
        frozenset().union(*traits.values()),
        needed,
        frozenset(traits[TrialOutcome.INCONCLUSIVE] - needed),
    )


def _iterate_traits(graph_case: GraphCase) -> Iterator[tuple[Trait, Variants]]:
    """Yield each trait of `graph_case`, with a function that returns the variants without it."""
    for site in iterate_node_sites(graph_case):
        for kind, label, make_variants in _iterate_node_traits(graph_case, site):
            yield Trait(kind, label, site.node.qualified_op), make_variants
    for kind, label, make_variants in _iterate_graph_traits(graph_case):
        yield Trait(kind, label), make_variants


def _iterate_node_traits(
    graph_case: GraphCase, site: NodeSite
) -> Iterator[tuple[TraitKind, str, Variants]]:
    """Yield the kind, the label and the variants of each trait of the node at `site`."""
    node, arrays, data_arrays = site.node, get_all_arrays(graph_case), get_data_arrays(graph_case)
    for name in list_optional_attributes(node, graph_case.opset):
        value = node.attributes[name]
        if isinstance(value, Graph) or _TABLE_NAMES.fullmatch(name):
            continue
        kind = TraitKind.STRUCTURE if _STRUCTURAL_NAMES.fullmatch(name) else TraitKind.ATTRIBUTE
        has_named_value = isinstance(value, str) and name not in _UNNAMED_VALUES
        label = re.sub(r"(?<==SAME)_\w+", "", f"{name}={value}") if has_named_value else name
        yield kind, label, functools.partial(_remove_attribute, graph_case, site, name)
    for label, variants in iterate_table_traits(node):
        yield TraitKind.ATTRIBUTE, label, _get_variants(*map(site.replace, variants))
    formals = list_formals(node, graph_case.opset)
    for index, (name, formal) in enumerate(zip(node.inputs, formals, strict=True)):
        if name and formal.is_optional:
            is_structural = _STRUCTURAL_NAMES.fullmatch(formal.name)
            kind = TraitKind.STRUCTURE if is_structural else TraitKind.INPUT
            # Many a structural input is an attribute in an older opset, and so has the same label.
            label = formal.name if is_structural else f"input={formal.name}"
            yield kind, label, _get_variants(site.replace(remove_input(node, index)))
        is_parameter = index and node.op not in _ARITHMETIC_OPS and formal.name != "axes"
        is_fed = name in graph_case.feeds[0]
        if is_parameter and is_fed:
            variant = convert_to_constant(graph_case, name)
            yield TraitKind.STORAGE, f"variable_{formal.name}", _get_variants(variant)
        elif is_parameter and name in graph_case.constants:
            variant = convert_to_inputs(graph_case, [name])
            yield TraitKind.STORAGE, f"constant_{formal.name}", _get_variants(variant)
        x = data_arrays.get(name)
        if x is not None and not is_fed and x.size == 1 and "float" in x.dtype.name:
            scalar_class = _classify_scalar(float(x.flat[0]))
            label = f"{'operand' if node.op in ('Add', 'Mul') else formal.name}={scalar_class}"
            make_variants = functools.partial(_replace_scalar, graph_case, name, scalar_class)
            yield TraitKind.SCALAR, label, make_variants
    if node.op in ("Sub", "Div"):
        producers = {name: item.op for item in graph_case.nodes for name in item.outputs}
        # In a normalization, the mean or the deviation is the second operand.
        if producers.get(node.inputs[0], "").startswith(("Reduce", "Sqrt")):
            swapped = site.replace(node._replace(inputs=node.inputs[::-1]))
            yield TraitKind.SHAPE, f"swapped_{node.op}", _get_variants(swapped)
    if "uantizeLinear" in node.op and any(np.ndim(arrays.get(x, 0)) for x in node.inputs[1:2]):
        make_variants = functools.partial(simplifications.quantize_per_tensor, graph_case, node)
        yield TraitKind.ATTRIBUTE, "per_axis", make_variants
    if any(remove_spatial_axis(graph_case, site)):
        make_variants = functools.partial(remove_spatial_axis, graph_case, site)
        yield TraitKind.SHAPE, THREE_DIMENSIONS, make_variants
    elif node.op == "Col2Im" and np.size(arrays.get(node.inputs[1], ())) > 2:
        yield TraitKind.SHAPE, THREE_DIMENSIONS, list
    if normalized := normalize_axes(graph_case, site):
        yield TraitKind.DETAIL, NEGATIVE_AXIS, _get_variants(normalized)


def _remove_attribute(graph_case: GraphCase, site: NodeSite, name: str) -> Iterator[GraphCase]:
    """Yield variants without the attribute `name`. Without padding, a window needs more input."""
    data_name, sizes = "".join(site.node.inputs[:1]), list_data_axes(graph_case)
    longer = {axis: x + 4 for axis, x in sizes.items() if axis[0] == data_name and axis[1] > 1}
    for variant in iterate_forms_without(graph_case, site, name):
        yield variant
        if name in ("auto_pad", "pads") and longer:
            yield resize_axes(variant, longer)


def _iterate_graph_traits(graph_case: GraphCase) -> Iterator[tuple[TraitKind, str, Variants]]:
    """Yield the kind, the label and the variants of each trait of the values of `graph_case`."""
    for dtype in simplifications.list_dtypes(graph_case):
        if dtype != FLOAT32:
            others = [FLOAT32, *[UINT8] * (dtype not in (UINT8, INT32, INT64))]
            variants = [simplifications.replace_dtype(graph_case, dtype, x) for x in others]
            yield TraitKind.TYPE, _label_dtype(dtype), _get_variants(*variants)
    tensors, sizes = simplifications.get_numeric_tensors(graph_case), list_data_axes(graph_case)
    # For Resize, an empty input is an omitted one.
    if any(
        node.op != "Resize" and _has_empty_tensor(graph_case, (*node.inputs, *node.outputs))
        for node in graph_case.nodes
    ):
        resize = functools.partial(simplifications.resize_equal_axes, graph_case, 0)
        yield TraitKind.VALUES, "empty", resize if 0 in sizes.values() else list
    for label, is_extreme in (
        ("nonfinite", lambda x: not x.max_abs < math.inf),
        ("large", lambda x: simplifications.LARGE_MAGNITUDE <= x.max_abs < math.inf),
    ):
        if names := [name for name, x in tensors.items() if is_extreme(x)]:
            transforms = dict.fromkeys(names, simplifications.make_small_integers)
            yield TraitKind.VALUES, label, _get_variants(transform_arrays(graph_case, transforms))
    for label, is_match in _NONFINITE_PREDICATES.items():
        if replacements := {
            name: functools.partial(_replace_with_one, is_match)
            for name, x in tensors.items()
            if not x.max_abs < math.inf and is_match(x.data.astype(float)).any()
        }:
            yield TraitKind.DETAIL, label, _get_variants(transform_arrays(graph_case, replacements))
    if simplifications.find_negative_inputs(graph_case):
        yield TraitKind.SIGN, "negative", lambda: simplifications.remove_signs(graph_case)
    if (size := max(sizes.values(), default=0)) >= _MIN_LONG_AXIS:
        resize = functools.partial(simplifications.resize_equal_axes, graph_case, size)
        yield TraitKind.SHAPE, "long_axis", resize
    yield from _iterate_rank_traits(graph_case)
    if graph_case.dynamic_axes:
        static_cases = (
            graph_case._replace(feeds=[x], dynamic_axes=frozenset()) for x in graph_case.feeds
        )
        yield TraitKind.ATTRIBUTE, "symbolic", _get_variants(*static_cases)
    if (opset := graph_case.opset) != (base_opset := simplifications.COMMON_OPSETS[0]):
        label = "old_opset" if opset < base_opset else "new_opset"
        yield TraitKind.OPSET, label, _get_variants(graph_case._replace(opset=base_opset))


def _replace_with_one(is_match: Callable[[Array], Array], x: Array) -> Array:
    """Return `x` with 1 for each element that `is_match` selects."""
    values = x.astype(float)
    return np.where(is_match(values), 1, values).astype(x.dtype)


def _iterate_rank_traits(graph_case: GraphCase) -> Iterator[tuple[TraitKind, str, Variants]]:
    """Yield the traits "higher_rank", of a constant over the inputs, and "vector", of a product."""
    arrays = get_data_arrays(graph_case)
    input_rank = max((x.ndim for x in graph_case.feeds[0].values()), default=math.inf)
    if names := [
        name
        for name, x in arrays.items()
        if x.ndim > input_rank and x.shape[0] == 1 and _is_broadcast(graph_case, name)
    ]:
        transforms = dict.fromkeys(names, lambda x: x[(0,) * (x.ndim - int(input_rank))])
        yield TraitKind.SHAPE, "higher_rank", _get_variants(reshape_arrays(graph_case, transforms))
    for node in graph_case.nodes:
        for index, name in enumerate(node.inputs if node.op == "MatMul" else ()):
            if name in arrays and arrays[name].ndim == 1:
                transforms = {name: functools.partial(np.expand_dims, axis=index)}
                yield (
                    TraitKind.SHAPE,
                    "vector",
                    _get_variants(reshape_arrays(graph_case, transforms)),
                )


def _is_broadcast(graph_case: GraphCase, name: str) -> bool:
    """Return whether an arithmetic node reads the value `name`."""
    return any(node.op in _ARITHMETIC_OPS and name in node.inputs for node in graph_case.nodes)


def _has_empty_tensor(graph_case: GraphCase, names: Iterable[str]) -> bool:
    values = map(graph_case.values[0].get, names)
    return any(type(x) is Tensor and not x.data.size for x in values)


def _get_variants(*variants: GraphCase) -> Variants:
    return lambda: variants


def _label_dtype(dtype: np.dtype[np.generic]) -> str:
    """Return the name that `dtype` shares with the types that runtimes treat alike."""
    name = re.sub(r"^u?(int[24]|int16)$|^(float[468])_\w+", r"\1\2", dtype.name)
    return "string" if dtype.kind == "O" else re.sub(r"u?int(32|64)", "integer", name)


def _classify_scalar(value: float) -> str:
    """Return the key of the class of `value` in _SCALAR_SAMPLES."""
    return "two" if value == 2 else "power_of_two" if math.frexp(value)[0] == 0.5 else "other"


def _replace_scalar(graph_case: GraphCase, name: str, scalar_class: str) -> Iterator[GraphCase]:
    """Yield variants in which the constant `name` is a sample of another class."""
    for other_class, samples in _SCALAR_SAMPLES.items():
        for sample in samples if other_class != scalar_class else ():
            transform = functools.partial(np.full_like, fill_value=sample)
            yield transform_arrays(graph_case, {name: transform})
