"""Generation of complete graphs from a seeded random generator."""

from collections.abc import Callable, Collection, Container, Sequence
from contextlib import suppress
from random import Random

import numpy as np

from onnx_matrix.generation import (
    contrib,
    control,
    elementwise,
    layers,
    ml,
    movement,
    reductions,
    strings,
)
from onnx_matrix.generation.blocks import BLOCKS
from onnx_matrix.generation.builder import Builder, Kernel
from onnx_matrix.generation.composition import COMPOSITIONS, Step
from onnx_matrix.generation.graph_case import (
    GraphCase,
    can_be_output,
    erase_subgraph_dims,
    find_required_nodes,
    resize_axis,
)
from onnx_matrix.generation.patterns import PATTERNS
from onnx_matrix.generation.quantized import add_qdq_operator
from onnx_matrix.generation.registry import OPERATOR_GENERATORS
from onnx_matrix.generation.values import draw_array
from onnx_matrix.generation.weights import WEIGHT_PATTERNS
from onnx_matrix.reference.conditions import UndefinedError, require
from onnx_matrix.reference.registry import VENDOR_SCHEMAS, get_schema

# Importing these modules registers their operator generators.
GENERATOR_MODULES = (contrib, control, elementwise, layers, ml, movement, reductions, strings)
OPSETS = (
    *(7, 8, 9, 10, 11, 11, 12, 13, 13, 13, 14, 15, 16, 17, 17, 18, 18, 18, 19, 19),
    *(20, 21, 21, 21, 22, 22, 23, 23, 24, 25, 26, 27, 28, 29),
)
# These have many more attribute and input combinations, so they are drawn more often.
_COMPLEX_OPS = (
    "Resize Resize Resize Conv ConvTranspose MaxPool AveragePool LpPool Pad Einsum GridSample "
    "LSTM GRU Attention Slice MatMul Gemm Cast QuantizeLinear DequantizeLinear ScatterND "
    "ScatterElements ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor "
    "ai.onnx.ml.TreeEnsemble com.microsoft.MatMulNBits com.microsoft.GroupQueryAttention"
).split()
OPERATOR_NAMES = tuple(sorted(OPERATOR_GENERATORS))
WEIGHTED_OPS = (*OPERATOR_NAMES, *_COMPLEX_OPS * 2)
ALL_PATTERNS = (*PATTERNS, *WEIGHT_PATTERNS, *BLOCKS, *ml.PIPELINES, *contrib.PATTERNS)
_LARGE_GRAPH_PROBABILITY, _RUNS_WHEN_LARGE = 0.002, 3
_MAX_RESIZED_ELEMENTS = 20_000


def find_opsets(ops: Collection[str]) -> list[int]:
    """Return the entries of OPSETS that define any of `ops`; all of them if `ops` is empty."""
    return [opset for opset in OPSETS if not ops or any(get_schema(op, opset) for op in ops)]


def generate_graph_case(
    random: Random,
    opset: int,
    unsupported_kernels: Container[Kernel] = (),
    ops: Sequence[str] = (),
    choose_step: Callable[[Builder], Step] | None = None,
) -> tuple[GraphCase, list[Kernel]] | None:
    """Return a random graph case and the kernels that it needs.

    Return None if the graph has no checkable output, or if `ops` is not empty and the graph has
    none of them. `choose_step` replaces the random choice of each step and of its composition.
    """
    builder = Builder(
        random, opset, unsupported_kernels, is_large=random.random() < _LARGE_GRAPH_PROBABILITY
    )
    target_node_count = builder.draw_int(1, 3) if builder.is_large else builder.draw_int(3, 11)
    for _ in range(3 * target_node_count):
        if len(builder.nodes) >= target_node_count:
            break
        step = choose_step(builder) if choose_step else draw_step(builder, ops)
        if not choose_step and builder.draw_bool(0.12):
            builder.try_step(builder.choose(*COMPOSITIONS), step)
        else:
            builder.try_step(step)
    if not (graph_case := make_graph_case(builder)):
        return None
    if ops and not any(node.qualified_op in ops for node in graph_case.nodes):
        return None
    with suppress(UndefinedError):
        if builder.draw_bool(0.12) and not builder.is_large:
            graph_case = add_dynamic_axes(builder, graph_case)
        elif builder.draw_bool(0.02):
            graph_case = _add_input_default(builder, graph_case)
    if _has_untyped_operand(graph_case) and graph_case.find_checker_error():
        return None
    return graph_case, builder.kernels


def _has_untyped_operand(graph_case: GraphCase) -> bool:
    """Return whether a node may read the output of a vendor's node.

    onnx infers no type for that, and the inference of some consumers then fails.
    """
    nodes = graph_case.nodes
    if any(node.subgraphs for node in nodes):
        return _has_vendor_node(graph_case)
    names = {y for node in nodes if node.qualified_op in VENDOR_SCHEMAS for y in node.outputs if y}
    return any(not names.isdisjoint(node.inputs) for node in nodes)


def _has_vendor_node(graph_case: GraphCase) -> bool:
    return any(node.qualified_op in VENDOR_SCHEMAS for node in graph_case.graph.iterate_nodes())


def draw_step(builder: Builder, ops: Sequence[str]) -> Step:
    """Return a function that adds a random pattern or operator, most often one of any `ops`."""
    if ops and builder.draw_bool(0.6):
        op = builder.choose(*ops)
        generator = add_qdq_operator if builder.draw_bool(0.1) else OPERATOR_GENERATORS[op]
    elif builder.draw_bool(0.3):
        return builder.choose(*ALL_PATTERNS)
    else:
        generator = OPERATOR_GENERATORS[op := builder.choose(*WEIGHTED_OPS)]
    return lambda step_builder: generator(step_builder, op)


def make_graph_case(builder: Builder) -> GraphCase | None:
    """Return the graph of `builder` as a case, or None if it has no checkable output.

    The outputs are the values that no node consumes, and at random a few of the others.
    """
    consumed = {name for node in builder.nodes for name in node.referenced_names}
    # An intermediate output disables most fusions of its node, so half of the graphs have none.
    exposure_probability = builder.choose(0, 1.3 / max(8, len(builder.nodes)))
    outputs = [
        name
        for node in builder.nodes
        for name in node.outputs
        if name
        and (
            name not in consumed
            or builder.draw_bool(exposure_probability)
            or name in builder.exposed_names
        )
        and can_be_output(builder.values[name])
    ]
    nodes = find_required_nodes(builder.nodes, outputs)
    if len(nodes) < len(builder.nodes):
        consumed = {name for node in nodes for name in node.referenced_names}
    constants, feeds = (
        {name: x for name, x in arrays.items() if name in consumed}
        for arrays in (builder.constants, builder.feeds)
    )
    if not nodes:
        return None
    runs = _RUNS_WHEN_LARGE if builder.is_large else 1
    graph_case = GraphCase(
        nodes, constants, [feeds], outputs, builder.opset, runs=runs, values=[builder.values]
    )
    axes = frozenset(pair for pair in builder.dynamic_axes if pair[0] in feeds)
    return _declare_axes(graph_case, axes) if axes else graph_case


def _declare_axes(graph_case: GraphCase, axes: frozenset[tuple[str, int]]) -> GraphCase:
    """Return `graph_case` with each (input, axis) in `axes` symbolic too, if ranks stay static."""
    # A Squeeze without `axes` has no static output rank if its input has a symbolic dimension.
    if any(
        node.op == "Squeeze" and len(node.inputs) == 1 and not node.attributes
        for node in graph_case.graph.iterate_nodes()
    ):
        return graph_case
    nodes = [*map(erase_subgraph_dims, graph_case.nodes)]
    return graph_case._replace(nodes=nodes, dynamic_axes=graph_case.dynamic_axes | axes)


def add_dynamic_axes(builder: Builder, graph_case: GraphCase) -> GraphCase:
    """Make the input axes of one size symbolic, and add data sets with other sizes where valid.

    One session then runs at a larger and a smaller size, which exposes a buffer or a plan that it
    keeps from an earlier run.
    """
    (feed,) = graph_case.feeds
    axes = [(name, axis) for name, x in feed.items() for axis in range(x.ndim)]
    if not axes:
        return graph_case
    name, axis = builder.choose(*axes)
    old_size = feed[name].shape[axis]
    dynamic_axes = frozenset(pair for pair in axes if feed[pair[0]].shape[pair[1]] == old_size)
    static_case, has_vendor_node = graph_case, _has_vendor_node(graph_case)
    if not (graph_case := _declare_axes(graph_case, dynamic_axes)).dynamic_axes:
        return graph_case
    new_sizes = [old_size + builder.choose(1, 2, 5, 16), builder.draw_int(1, old_size - 1)]
    for size in builder.random.sample(new_sizes, builder.draw_int(1, 2)):
        new_feed = dict(feed)
        for name, axis in sorted(dynamic_axes):
            new_feed[name] = np.flip(resize_axis(new_feed[name], axis, size), axis).copy()
        if size == old_size or sum(x.size for x in new_feed.values()) > _MAX_RESIZED_ELEMENTS:
            continue
        if has_vendor_node and 1 in (size, old_size):
            continue  # The reference may broadcast an operand that the operator does not.
        with suppress(UndefinedError):
            (values,) = graph_case._replace(feeds=[new_feed]).prune_and_evaluate().values
            require(all(values[y].rank == graph_case.values[0][y].rank for y in graph_case.outputs))
            graph_case = graph_case._replace(
                feeds=[*graph_case.feeds, new_feed], values=[*graph_case.values, values]
            )
    # Shape inference may require a dimension that cannot vary to be static, such as a hidden size.
    if len(graph_case.feeds) == 1 and has_vendor_node:
        return static_case
    return static_case if graph_case.find_checker_error() else graph_case


def _add_input_default(builder: Builder, graph_case: GraphCase) -> GraphCase:
    """Turn a random weight into an input that is fed its value and has another as its default."""
    weight_names = [
        name
        for name, x in graph_case.constants.items()
        if x.dtype == builder.float_dtype and x.ndim
    ]
    if not weight_names:
        return graph_case
    fed_value = graph_case.constants[name := builder.choose(*weight_names)]
    default = draw_array(builder.random, fed_value.shape, fed_value.dtype, "positive")
    graph_case = graph_case._replace(
        constants={**graph_case.constants, name: default},
        feeds=[{**graph_case.feeds[0], name: fed_value}],
    )
    # Shape inference reads the default of an input such as the scales of Resize.
    require(not graph_case.find_checker_error())
    return graph_case
