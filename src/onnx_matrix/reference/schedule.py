"""Orders the nodes of a graph so that each value is held for a short time."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from .graph import Graph, Node


class Step(NamedTuple):
    """The evaluation of one node."""

    node: Node
    dead_names: list[str]  # The values that no later step needs.
    is_final: bool  # Whether no node reads its outputs.


def schedule_nodes(graph: Graph) -> Iterator[Step]:
    """Yield a step for each node that an output needs.

    A node whose inputs are all initializers or outer values comes just before its first use.
    """
    referenced = [list(dict.fromkeys(node.referenced_names)) for node in graph.nodes]
    producers = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs}
    needed, pending = set[int](), list(graph.outputs)
    while pending:
        if (index := producers.get(pending.pop())) is not None and index not in needed:
            needed.add(index)
            pending += referenced[index]
    constant_names = {*graph.constants, *graph.free_names}
    deferred, order = set[int](), list[int]()

    def add_deferred(names: Collection[str]) -> None:
        """Append the deferred nodes that `names` depend on to `order`."""
        stack, indices = list(names), []
        while stack:
            if (index := producers.get(stack.pop(), -1)) in deferred:
                deferred.remove(index)
                indices.append(index)
                stack += referenced[index]
        order.extend(sorted(indices))

    for index in sorted(needed):
        if constant_names.issuperset(referenced[index]):
            constant_names.update(graph.nodes[index].outputs)
            deferred.add(index)
        else:
            add_deferred(referenced[index])
            order.append(index)
    add_deferred(graph.outputs)
    last_use = {
        name: index for index in order for name in (*graph.nodes[index].outputs, *referenced[index])
    }
    read_names = {name for index in order for name in referenced[index]}
    for index in order:
        names = (*referenced[index], *graph.nodes[index].outputs)
        dead_names = [x for x in names if last_use[x] == index and x not in graph.outputs]
        node = graph.nodes[index]
        if node.qualified_op == "Dropout" and not any(
            name in read_names or name in graph.outputs for name in node.outputs[1:]
        ):
            # Old exporters name the mask, whose values are open, and never read it.
            node = node._replace(outputs=node.outputs[:1])
        yield Step(node, dead_names, read_names.isdisjoint(node.outputs))
