"""Edits to the nodes and arrays of a graph case, at any depth of its subgraphs.

Each returns an unevaluated candidate, which may be invalid.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_matrix.generation.graph_case import (
    GraphCase,
    erase_subgraph_dims,
    find_required_nodes,
    resize_axis,
)
from onnx_matrix.generation.values import INT32, INT64
from onnx_matrix.reference.graph import Graph, Node
from onnx_matrix.reference.registry import OPERATORS, Parameter, Schema, get_schema
from onnx_matrix.reference.simulation import Array

type Axis = tuple[str, int]  # An array's name, and the index of one of its axes.
_ML_OPSETS = (5, 3)  # Each operator of ai.onnx.ml is in one, whichever a model imports.


class NodeSite(NamedTuple):
    """A node at any depth, and a function that returns the case with another in its position."""

    node: Node
    replace: Callable[[Node], GraphCase]


def iterate_node_sites(graph_case: GraphCase) -> Iterator[NodeSite]:
    """Yield each node of `graph_case`, followed by the nodes of its subgraphs."""

    def replace_main_node(index: int, node: Node) -> GraphCase:
        lost_names = set(graph_case.nodes[index].outputs) - set(node.outputs)
        return graph_case._replace(
            nodes=_replace_item(graph_case.nodes, index, node),
            outputs=[name for name in graph_case.outputs if name not in lost_names],
        )

    for index, node in enumerate(graph_case.nodes):
        yield from _iterate_sites(NodeSite(node, functools.partial(replace_main_node, index)))


def _iterate_sites(site: NodeSite) -> Iterator[NodeSite]:
    """Yield `site`, and the sites in the subgraphs of its node."""

    def replace_body_node(key: str, index: int, node: Node) -> GraphCase:
        body = site.node.attributes[key]
        nodes = find_required_nodes(_replace_item(body.nodes, index, node), body.outputs)
        names = {*body.outputs, *(name for item in nodes for name in item.referenced_names)}
        constants = {name: x for name, x in body.constants.items() if name in names}
        body = body._replace(nodes=nodes, constants=constants)
        return site.replace(erase_subgraph_dims(set_attributes(site.node, **{key: body})))

    yield site
    for key, body in site.node.attributes.items():
        for index, node in enumerate(body.nodes if isinstance(body, Graph) else ()):
            replace = functools.partial(replace_body_node, key, index)
            yield from _iterate_sites(NodeSite(node, replace))


def _replace_item(nodes: Sequence[Node], index: int, node: Node) -> list[Node]:
    return [*nodes[:index], node, *nodes[index + 1 :]]


def list_all_nodes(graph_case: GraphCase) -> list[Node]:
    """Return the nodes of `graph_case`, including those of its subgraphs."""
    return list(Graph(graph_case.nodes, {}, {}, {}).iterate_nodes())


def set_attributes(node: Node, /, **attributes: object) -> Node:
    """Return `node` with `attributes`. One that is None is removed."""
    merged = {**node.attributes, **attributes}
    return node._replace(attributes={key: x for key, x in merged.items() if x is not None})


def remove_input(node: Node, index: int, is_variadic: bool = False) -> Node:
    """Return `node` without its input at `index`, which leaves a gap unless it `is_variadic`."""
    inputs = [*node.inputs[:index], *[""] * (not is_variadic), *node.inputs[index + 1 :]]
    while inputs and not inputs[-1]:
        inputs.pop()
    return node._replace(inputs=inputs)


def map_subgraphs(graph_case: GraphCase, function: Callable[[Graph], Graph]) -> GraphCase:
    """Return `graph_case` with `function` applied to each subgraph, the innermost first."""

    def map_node(node: Node) -> Node:
        bodies = {
            key: function(body._replace(nodes=[*map(map_node, body.nodes)]))
            for key, body in node.attributes.items()
            if isinstance(body, Graph)
        }
        return set_attributes(node, **bodies) if bodies else node

    return graph_case._replace(nodes=[*map(map_node, graph_case.nodes)])


def get_all_arrays(graph_case: GraphCase) -> dict[str, Array]:
    """Return the constants at any depth and the first data set's inputs, by name."""
    bodies = (body for node in list_all_nodes(graph_case) for body in node.subgraphs)
    return {name: x for body in bodies for name, x in body.constants.items()} | graph_case.arrays


def get_data_arrays(graph_case: GraphCase) -> dict[str, Array]:
    """Return those of `get_all_arrays` that hold data instead of axes, shapes or indices."""
    index_names = {
        name
        for node in list_all_nodes(graph_case)
        for name, formal in zip(node.inputs, list_formals(node, graph_case.opset), strict=True)
        if formal.types and formal.types <= {INT32, INT64}
    }
    return {name: x for name, x in get_all_arrays(graph_case).items() if name not in index_names}


def transform_arrays(
    graph_case: GraphCase, transforms: Mapping[str, Callable[[Array], Array]]
) -> GraphCase:
    """Return `graph_case` with each function in `transforms` applied to the arrays of its name."""

    def apply_transform(name: str, x: Array) -> Array:
        result = transforms[name](x)
        return np.asarray(result, object if isinstance(result, str) else None)

    def apply_transforms(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {k: apply_transform(k, x) if k in transforms else x for k, x in arrays.items()}

    return map_subgraphs(
        graph_case, lambda body: body._replace(constants=apply_transforms(body.constants))
    )._replace(
        constants=apply_transforms(graph_case.constants),
        feeds=[*map(apply_transforms, graph_case.feeds)],
    )


def reshape_arrays(
    graph_case: GraphCase, transforms: Mapping[str, Callable[[Array], Array]]
) -> GraphCase:
    """Return what `transform_arrays` does, for `transforms` that change shapes."""
    graph_case = transform_arrays(graph_case, transforms)
    return graph_case._replace(nodes=[*map(erase_subgraph_dims, graph_case.nodes)])


def resize_axes(graph_case: GraphCase, sizes: Mapping[Axis, int]) -> GraphCase:
    """Return `graph_case` with each axis in `sizes` cropped or repeated to that size."""

    def resize_array(name: str, x: Array) -> Array:
        for axis in range(x.ndim):
            x = resize_axis(x, axis, sizes[name, axis]) if (name, axis) in sizes else x
        return x

    transforms = {name: functools.partial(resize_array, name) for name, _ in sizes}
    return reshape_arrays(graph_case, transforms)


def list_data_axes(graph_case: GraphCase) -> dict[Axis, int]:
    """Return the size of each axis of the data arrays. There are none with several data sets."""
    arrays = get_data_arrays(graph_case) if len(graph_case.feeds) == 1 else {}
    return {(name, axis): size for name, x in arrays.items() for axis, size in enumerate(x.shape)}


def convert_to_inputs(graph_case: GraphCase, names: Iterable[str]) -> GraphCase:
    """Return `graph_case` with the constants `names` of its main graph as inputs."""
    moved = {name: graph_case.constants[name] for name in names}
    return graph_case._replace(
        constants={name: x for name, x in graph_case.constants.items() if name not in moved},
        feeds=[{**moved, **feed} for feed in graph_case.feeds],
    )


def convert_to_constant(graph_case: GraphCase, name: str) -> GraphCase:
    """Return `graph_case` with the input `name` as a constant, of the first data set's value."""
    return graph_case._replace(
        constants={**graph_case.constants, name: graph_case.feeds[0][name]},
        feeds=[{key: x for key, x in feed.items() if key != name} for feed in graph_case.feeds],
    )


def find_schema(node: Node, opset: int) -> Schema | None:
    """Return the schema of `node`, given the default domain's `opset`, or None if it has none."""
    schemas = (get_schema(node.op, item, node.domain) for item in _ML_OPSETS if node.domain)
    return get_schema(node.qualified_op, opset) or next(filter(None, schemas), None)


def list_optional_attributes(node: Node, opset: int) -> list[str]:
    """Return the attributes of `node` that its schema does not require; all if it has none."""
    schema = find_schema(node, opset)
    return [name for name in node.attributes if not (schema and schema.attributes.get(name))]


def list_formals(node: Node, opset: int) -> list[Parameter]:
    """Return the formal parameter of each input of `node`."""
    schema = find_schema(node, opset)
    formals = schema.inputs if schema else ()
    if not (formals and formals[0].name):  # The schema of a vendor's operator has no names.
        parameters = _read_signature(node.qualified_op)
        pairs = zip(formals, parameters, strict=False)
        formals = tuple(formal._replace(name=x.name) for formal, x in pairs) or parameters
    return [formals[min(index, len(formals) - 1)] for index in range(len(node.inputs))]


@functools.cache
def _read_signature(qualified_op: str) -> tuple[Parameter, ...]:
    """Return the parameters of the reference's function for an operator."""
    function = OPERATORS.get(qualified_op, lambda x: x)
    return tuple(
        Parameter(name, "", frozenset(), item.default is None, False, frozenset())
        for name, item in inspect.signature(function).parameters.items()
    )
