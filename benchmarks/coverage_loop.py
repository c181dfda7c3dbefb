"""Measures which optimisers and kernels of ONNX Runtime a list of model files reaches.

Usage: coverage_loop.py REQUEST.json, with the keys "models" and "optimisers". It shares no code
with the adapter's hooks: each node's version and types come from the runtime itself, which saves
them in its own format. It prints a JSON object.
"""

import json
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import onnxruntime.tools.ort_format_model  # It puts the next package on sys.path.
from onnxruntime.capi import _pybind_state
from ort_flatbuffers_py import fbs

KERNELS = _pybind_state.get_all_opkernel_def()
SCHEMAS = {(x.domain, x.name, x.since_version): x for x in _pybind_state.get_all_operator_schema()}
REGISTRATIONS = defaultdict(list)
for kernel_index, item in enumerate(KERNELS):
    REGISTRATIONS[item.domain, item.op_name].append(kernel_index)


def read_flags(path: str, disabled: set[str], saved_path: str = "") -> list[tuple[str, str]]:
    """Load the model at `path`, and return the name and the "modified" flag of each pass."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 1, 1
    options.optimized_model_filepath = saved_path
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        ort.InferenceSession(path, options, disabled_optimizers=disabled)
        log.seek(0)
        return re.findall(r"GraphTransformer (\w+) modified: (\d)", log.read())


def has_applied_rule(flags: list[tuple[str, str]]) -> bool:
    return any("RuleBased" in name and flag == "1" for name, flag in flags)


def format_type(info: Any) -> str:
    """Return the TypeInfo `info` as a kernel's type constraint spells it."""
    kinds = [None, fbs.TensorTypeAndShape, fbs.SequenceType, fbs.MapType]
    module: Any = kinds[info.ValueType()]
    value = getattr(module, module.__name__.rpartition(".")[2])()
    value.Init(info.Value().Bytes, info.Value().Pos)
    get_name = onnx.TensorProto.DataType.Name
    if module is fbs.SequenceType:
        return f"seq({format_type(value.ElemType())})"
    if module is fbs.MapType:
        return f"map({get_name(value.KeyType()).lower()},{format_type(value.ValueType())})"
    return f"tensor({get_name(value.ElemType()).lower()})"


def find_kernel_indices(graph: Any) -> Iterator[int]:
    """Yield the index in KERNELS of each node of `graph` and its subgraphs."""
    arguments = {x.Name(): x for x in map(graph.NodeArgs, range(graph.NodeArgsLength()))}
    for node in map(graph.Nodes, range(graph.NodesLength())):
        for attribute in map(node.Attributes, range(node.AttributesLength())):
            yield from find_kernel_indices(attribute.G()) if attribute.G() else ()
        domain, op, version = node.Domain().decode(), node.OpType().decode(), node.SinceVersion()
        schema, types = SCHEMAS[domain, op, version], dict[str, str]()
        for formal, name in (
            *zip(schema.inputs, map(node.Inputs, range(node.InputsLength())), strict=False),
            *zip(schema.outputs, map(node.Outputs, range(node.OutputsLength())), strict=False),
        ):
            for key in (formal.typeStr, formal.name) if name else ():
                types.setdefault(key, format_type(arguments[name].Type()))
        for index in REGISTRATIONS[domain, op]:
            (first, last), allowed = KERNELS[index].version_range, KERNELS[index].type_constraints
            if (first == version or first <= version <= last < 2**31 - 1) and all(
                types[key] in names for key, names in allowed.items() if key in types
            ):
                yield index
                break


def main(request_path: str) -> None:
    """Print the optimisers that were triggered, and the kernels reached and in all by domain."""
    request = json.loads(Path(request_path).read_text())
    saved_path, rules = f"{request_path}.ort", set(request["optimisers"])
    optimisers, indices, loaded_count = set[str](), set[int](), 0
    for path in request["models"]:
        with suppress(Exception):  # The format has no optional type, for one.
            flags = read_flags(path, set(), saved_path)
            rules -= {name for name, _ in flags}  # Only rules are never logged.
            optimisers.update(name for name, flag in flags if flag == "1")
            session = fbs.InferenceSession.InferenceSession.GetRootAs(Path(saved_path).read_bytes())
            indices.update(find_kernel_indices(session.Model().Graph()))
            loaded_count += 1
            for rule in rules - optimisers if has_applied_rule(flags) else ():
                if has_applied_rule(read_flags(path, rules - {rule})):
                    optimisers.add(rule)
    result = {
        "loaded": loaded_count,
        "optimisers": sorted(optimisers.intersection(request["optimisers"])),
        "reached": Counter(KERNELS[index].domain or "ai.onnx" for index in indices),
        "total": Counter(kernel.domain or "ai.onnx" for kernel in KERNELS),
    }
    print(json.dumps(result))


main(sys.argv[1])
