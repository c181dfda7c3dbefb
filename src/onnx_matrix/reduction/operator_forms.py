"""Smaller forms of a node whose attributes are tied to the shapes of its inputs."""

import functools
from collections.abc import Iterator

import numpy as np

from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reduction.editing import (
    NodeSite,
    get_all_arrays,
    get_data_arrays,
    list_formals,
    remove_input,
    reshape_arrays,
    resize_axes,
    set_attributes,
)
from onnx_matrix.reference.tensor import Tensor

_RECURRENT_OPS = ("RNN", "GRU", "LSTM")
_RECURRENT_WEIGHTS = ("W", "R", "B", "P")
_ACTIVATION_ATTRIBUTES = ("activations", "activation_alpha", "activation_beta")
# Each of these divides the size of some axes of the node's inputs.
_SIZE_ATTRIBUTES = ("hidden_size", "group", "num_groups", "num_heads", "N", "K")
_AXIS_INSERTING_OPS = ("Unsqueeze", "OneHot")  # Their axes are those of the output.
_WINDOW_OPS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
_SPATIAL_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "output_padding", "output_shape")


def iterate_forms_without(graph_case: GraphCase, site: NodeSite, name: str) -> Iterator[GraphCase]:
    """Yield candidates without the attribute `name`, with the input shapes that then apply."""
    node, removed = site.node, site.replace(set_attributes(site.node, **{name: None}))
    yield removed
    if name == "direction":
        yield from _keep_one_direction(graph_case, site, None)
    elif name == "coordinate_transformation_mode" and node.op == "Resize":  # With its region.
        yield site.replace(remove_input(set_attributes(node, **{name: None}), 1))
    elif name == "layout" and node.op in _RECURRENT_OPS:
        names = [x for x, y in _get_formal_names(graph_case, site) if y not in _RECURRENT_WEIGHTS]
        yield reshape_arrays(
            removed, dict.fromkeys(names, lambda x: x.swapaxes(0, 1) if x.ndim == 3 else x)
        )
    elif name == "group":  # Of a convolution: the first group has the first channels.
        arrays, count = get_all_arrays(graph_case), node.attributes[name]
        yield resize_axes(
            removed,
            {
                (x, axis): arrays[x].shape[axis] // count
                for x in node.inputs
                if x in arrays and arrays[x].size > 1
                for axis in [int(x == node.inputs[0])]
            },
        )


def iterate_smaller_forms(graph_case: GraphCase, site: NodeSite) -> Iterator[GraphCase]:
    """Yield candidates with one direction, one spatial axis fewer, or a smaller size attribute."""
    yield from _keep_one_direction(graph_case, site, "reverse")
    yield from remove_spatial_axis(graph_case, site)
    arrays = get_data_arrays(graph_case)
    for name in _SIZE_ATTRIBUTES:
        if (old_size := site.node.attributes.get(name, 1)) > 1:
            multiples = {
                (x, axis): size // old_size
                for x in site.node.inputs
                for axis, size in enumerate(arrays[x].shape if x in arrays else ())
                if size and not size % old_size
            }
            for size in dict.fromkeys([1, old_size // 2]):
                resized = site.replace(set_attributes(site.node, **{name: size}))
                yield resize_axes(resized, {axis: size * x for axis, x in multiples.items()})


def remove_spatial_axis(graph_case: GraphCase, site: NodeSite) -> Iterator[GraphCase]:
    """Yield candidates in which a convolution or a pool of over two spatial axes lacks one."""
    node, arrays = site.node, get_data_arrays(graph_case)
    if not (node.op in _WINDOW_OPS or node.op.endswith("Pool")) or node.inputs[0] not in arrays:
        return
    rank = arrays[node.inputs[0]].ndim
    names = [x for x in node.inputs if x in arrays and arrays[x].ndim == rank and arrays[x].size]
    for axis in range(rank - 2) if rank > 4 else ():
        attributes = {
            key: [x for index, x in enumerate(values) if index % (rank - 2) != axis]
            for key, values in node.attributes.items()
            if key in (*_SPATIAL_ATTRIBUTES, "pads")
        }
        yield reshape_arrays(
            site.replace(set_attributes(node, **attributes)),
            dict.fromkeys(names, functools.partial(np.take, indices=0, axis=2 + axis)),
        )


def normalize_axes(graph_case: GraphCase, site: NodeSite) -> GraphCase | None:
    """Return an equivalent case without negative `axis` or `axes` attributes at `site`.

    Return None if the node has none, or if the rank to which they refer is unknown.
    """
    node = site.node
    names = node.outputs if node.op in _AXIS_INSERTING_OPS else node.inputs
    if type(x := graph_case.values[0].get("".join(names[:1]))) is not Tensor or not x.rank:
        return None
    attributes = {
        key: np.where(axes < 0, axes + x.rank, axes).tolist()
        for key in ("axis", "axes")
        if ((axes := np.asarray(node.attributes.get(key, 0))) < 0).any()
    }
    return site.replace(set_attributes(node, **attributes)) if attributes else None


def _keep_one_direction(
    graph_case: GraphCase, site: NodeSite, direction: str | None
) -> Iterator[GraphCase]:
    """Yield a bidirectional recurrent node with only its first weights, in `direction`."""
    attributes = site.node.attributes
    if attributes.get("direction") == "bidirectional":
        halves = {
            key: attributes[key][: (len(attributes[key]) + 1) // 2]
            for key in _ACTIVATION_ATTRIBUTES
            if key in attributes
        }
        sizes = {
            (name, 0 if formal in _RECURRENT_WEIGHTS else attributes.get("layout", 0)): 1
            for name, formal in _get_formal_names(graph_case, site)
            if formal in _RECURRENT_WEIGHTS or formal.startswith("initial_")
        }
        node = set_attributes(site.node, direction=direction, **halves)
        yield resize_axes(site.replace(node), sizes)


def _get_formal_names(graph_case: GraphCase, site: NodeSite) -> list[tuple[str, str]]:
    """Return the name of each input of the node at `site`, with that of its formal parameter."""
    formals = list_formals(site.node, graph_case.opset)
    return [(x, formal.name) for x, formal in zip(site.node.inputs, formals, strict=True) if x]
