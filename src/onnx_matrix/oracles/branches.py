"""Prepares the subgraphs of a model for a probe: inlines a taken branch, and makes names unique."""

import itertools

import onnx
from onnx import helper

from onnx_matrix.cases.graphs import iterate_nodes, iterate_subgraphs, list_graphs


def inline_branch(model: onnx.ModelProto, output: str, condition: bool) -> onnx.ModelProto:
    """Return a copy of `model` with a branch, by `condition`, in place of the If of `output`."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    index = next(index for index, node in enumerate(graph.node) if output in node.output)
    node = graph.node.pop(index)
    branch = helper.get_node_attr_value(node, "then_branch" if condition else "else_branch")
    used_names = {name for x in (node, *iterate_nodes(graph.node)) for name in x.output}
    used_names.update(x.name for x in (*graph.input, *graph.initializer))
    clashes = _get_local_names(branch) & used_names
    _rename_tensors(branch, {name: f"{output}/{name}" for name in clashes})
    identities = (
        helper.make_node("Identity", [info.name], [name])
        for info, name in zip(branch.output, node.output, strict=True)
        if name
    )
    for offset, added in enumerate([*branch.node, *identities]):
        graph.node.insert(index + offset, added)
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)
    return result


def make_names_unique(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model`, or a copy of it if two of its graphs have a tensor of the same name."""
    names = [name for graph in _list_all_graphs(model) for name in _get_local_names(graph)]
    if len(all_names := set(names)) == len(names):
        return model
    result, seen = onnx.ModelProto(), set[str]()
    result.CopyFrom(model)
    for graph in _list_all_graphs(result):
        new_names = {}
        for name in sorted(_get_local_names(graph) & seen):
            candidates = (f"{name}/{number}" for number in itertools.count(2))
            new_names[name] = next(x for x in candidates if x not in all_names)
            all_names.add(new_names[name])
        if new_names:
            _rename_tensors(graph, new_names)
        seen |= _get_local_names(graph)
    return result


def _list_all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Return the graphs of `model`, each before its subgraphs."""
    return list_graphs(model.graph, iterate_nodes(model.graph.node))


def _get_local_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names that `graph` itself defines."""
    names = {name for node in graph.node for name in node.output if name}
    names.update(x.values.name for x in graph.sparse_initializer)
    return names | {x.name for x in (*graph.input, *graph.initializer)}


def _rename_tensors(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    """Apply `new_names` to `graph` and its subgraphs, in place."""
    sparse = (x.values for x in graph.sparse_initializer)
    for item in (*graph.input, *graph.initializer, *sparse, *graph.output, *graph.value_info):
        item.name = new_names.get(item.name, item.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
        for body in iterate_subgraphs(node):
            _rename_tensors(body, new_names)
