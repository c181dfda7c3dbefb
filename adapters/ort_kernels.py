"""Lists the kernels of ONNX Runtime's CPU provider, and finds those of an optimized model."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from onnxruntime.capi import _pybind_state

KERNEL_TYPES = "kernel types"
_OPEN_END_VERSION = 2**31 - 1


class Kernel(NamedTuple):
    """One registration of an operator, for a range of versions and some types."""

    kind: str
    name: str
    versions: range
    types: dict[str, list[str]]  # By type constraint, or by the name of a formal parameter.

    def format_type(self, constraint: str, type_name: str) -> str:
        """Return the name of this kernel with `constraint` bound to `type_name`."""
        return f"{self.name}: {constraint}={_shorten_type(type_name)}"


class _Signature(NamedTuple):
    """One version of an operator. A parameter is its type constraint, or else its name."""

    version: int
    inputs: list[str]
    outputs: list[str]
    fixed_types: dict[str, str]  # Of the parameters that allow only one.


def list_kernels() -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each kernel, and of each type of one that has several."""
    kernels = [kernel for group in _load_kernels().values() for kernel in group]
    yield from ((kernel.kind, kernel.name) for kernel in kernels)
    for kernel in kernels:
        for constraint, types in kernel.types.items():
            for type_name in types if len(types) > 1 else ():
                yield KERNEL_TYPES, kernel.format_type(constraint, type_name)


def find_kernels(model: onnx.ModelProto) -> Iterator[tuple[str, str]]:
    """Yield those items of `list_kernels` that the nodes of the optimized `model` use."""
    opsets = {item.domain: item.version for item in model.opset_import}
    return _find_graph_kernels(model.graph, {"": opsets.get("ai.onnx", 1), **opsets}, {})


def _find_graph_kernels(
    graph: onnx.GraphProto, opsets: dict[str, int], outer_types: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield the kernels of `graph` and its subgraphs. One that is ambiguous is omitted.

    A saved model does not declare the tensors that optimizers add, so their types are inferred.
    """
    types = dict(outer_types)
    types.update((item.name, _format_tensor_type(item.data_type)) for item in graph.initializer)
    for info in (*graph.value_info, *graph.input, *graph.output):
        if type_name := _format_type(info.type):
            types[info.name] = type_name
    for node in graph.node:
        domain = "" if node.domain == "ai.onnx" else node.domain
        signature = _find_signature(domain, node.op_type, opsets.get(domain, 1))
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _find_graph_kernels(attribute.g, opsets, types)
            elif attribute.name == "to" and node.op_type == "Cast":
                types[node.output[0]] = _format_tensor_type(attribute.i)
        if not signature:
            continue
        bound = dict(signature.fixed_types)
        outputs = list(zip(_extend(signature.outputs, len(node.output)), node.output))
        for constraint, name in (*zip(signature.inputs, node.input), *outputs):
            if name in types:
                bound.setdefault(constraint, types[name])
        is_complete = all(name in types for name in node.input if name)
        matches = [
            kernel
            for kernel in _load_kernels().get((domain, node.op_type), ())
            if signature.version in kernel.versions
            and all(bound[key] in names for key, names in kernel.types.items() if key in bound)
        ]
        # The runtime takes the first match, if an omitted input leaves several.
        if len(matches) == 1 or (
            matches and is_complete and all(x in types for _, x in outputs if x)
        ):
            kernel = matches[0]
            yield kernel.kind, kernel.name
            for constraint, names in kernel.types.items():
                if len(names) == 1:
                    bound.setdefault(constraint, names[0])
                elif constraint in bound:
                    yield KERNEL_TYPES, kernel.format_type(constraint, bound[constraint])
        for constraint, name in outputs:
            if name and constraint in bound:
                types.setdefault(name, bound[constraint])


def _extend(parameters: list[str], count: int) -> list[str]:
    """Return `parameters` with the last, which is variadic, repeated up to `count`."""
    return parameters + parameters[-1:] * (count - len(parameters))


@functools.cache
def _load_kernels() -> dict[tuple[str, str], list[Kernel]]:
    """Return the kernels of each (domain, operator), in the order of their registration."""
    definitions = defaultdict(list)
    for item in _pybind_state.get_all_opkernel_def():
        if item.provider == "CPUExecutionProvider":
            definitions[item.domain, item.op_name].append(
                (item.version_range, item.type_constraints)
            )
    kernels = defaultdict(list)
    for (domain, op), items in definitions.items():
        for (first, last), types in items:
            siblings = [other for versions, other in items if versions[0] == first]
            # Types are named only where they tell the registrations of one version apart.
            labels = [
                f"{key}={'|'.join(map(_shorten_type, names))}"
                for key, names in sorted(types.items())
                if any(other.get(key) != names for other in siblings)
            ]
            # Without an end, a registration is only for the version at which it starts.
            versions = range(first, (first if last == _OPEN_END_VERSION else last) + 1)
            name = " ".join([f"{op}-{first}", *labels])
            name = f"{domain}.{name}" if domain else name
            kernels[domain, op].append(
                Kernel(f"{domain or 'ai.onnx'} kernels", name, versions, types)
            )
    return dict(kernels)


@functools.cache
def _load_schemas() -> dict[tuple[str, str], list[Any]]:
    """Return the runtime's schemas of each (domain, operator)."""
    schemas = defaultdict(list)
    for schema in _pybind_state.get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)


@functools.cache
def _find_signature(domain: str, op: str, opset: int) -> _Signature | None:
    """Return the signature of the version of `op` that `opset` selects, if there is one."""
    schemas = [
        item for item in _load_schemas().get((domain, op), ()) if item.since_version <= opset
    ]
    if not schemas:
        return None
    schema = max(schemas, key=lambda item: item.since_version)
    constraints = {item.type_param_str for item in schema.type_constraints}
    inputs, outputs = (
        [item.typeStr if item.typeStr in constraints else item.name for item in parameters]
        for parameters in (schema.inputs, schema.outputs)
    )
    fixed_types = {
        key: min(item.types) for key, item in zip(outputs, schema.outputs) if len(item.types) == 1
    }
    return _Signature(schema.since_version, inputs, outputs, fixed_types)


def _format_type(declared: onnx.TypeProto) -> str:
    """Return `declared` as the runtime spells it, such as "seq(tensor(float))", or ""."""
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        return _format_tensor_type(declared.tensor_type.elem_type)
    if kind == "sequence_type":
        return f"seq({_format_type(declared.sequence_type.elem_type)})"
    if kind == "optional_type":
        return f"optional({_format_type(declared.optional_type.elem_type)})"
    if kind == "map_type":
        key = _shorten_type(_format_tensor_type(declared.map_type.key_type))
        return f"map({key},{_format_type(declared.map_type.value_type)})"
    return ""


@functools.cache
def _format_tensor_type(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})" if element_type else ""


def _shorten_type(type_name: str) -> str:
    """Return "float" for "tensor(float)", and any other kind of type unchanged."""
    return type_name[7:-1] if type_name.startswith("tensor(") else type_name
