"""Every version of every operator that a model of opset 7 or later can use.

An official case is ported to each older version, with its expected values, if nothing that it
relies on was defined later. unofficial.py has the operators that this cannot cover.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import unofficial
from kit import Case, evaluate, is_valid_model, iterate_official_cases, make_model
from onnx import helper
from onnx_matrix_worker.protocol.operators import list_operator_versions

_CASES_PER_VERSION = 3
# Names of corner cases, which the specification defines only from some version on.
_CORNER_CASES = re.compile(
    r"(?i)neg(?!$|_example)|empty|ceil(?!$|_example)|small_|large|(?<!non)zero(?!_?point)"
    r"|nan(?!$)|inf(?!$)|overflow|special|scalar|boundary|greater_than|bool|float8|e[458]m|int[24]"
    r"|float4|dilations_same|_ge_|tie|gap|poison|signed|mixed_sign|extreme|range$"
    r"|out_of|rank|trunc"
)
# Their official cases keep an old opset, and their later versions only add types.
_FORWARD_PORTED_OPERATORS = ("If", "Loop", "Scan")
# The version from which a value of an attribute, or a kind of case, has its current meaning.
_SINCE_VERSIONS = {
    ("Pad", "wrap"): 19,
    **{(op, "axis"): 13 for op in ("QuantizeLinear", "DequantizeLinear")},
    **{
        (op, word): since
        for op in ("ScatterElements", "ScatterND")
        for word, since in {"max": 18, "min": 18, "mean": 29}.items()
    },
    **{(op, "bcast"): 8 for op in ("Max", "Min", "Sum", "Mean")},
    ("Resize", ""): 11,
    ("Resize", "symmetric"): 19,
    ("Resize", "downsample_scales"): 19,
    ("RoiAlign", ""): 16,
    ("GridSample", "volumetric"): 20,
    ("HammingWindow", ""): 29,
    ("Dropout", "mask"): 12,
    ("Scan", ""): 9,
    ("LpNormalization", "l2normalization_axis_0"): 22,
    ("Split", "uneven"): 18,
    ("Mod", "fmod_0"): 28,
    ("DFT", "rfft"): 20,
    ("Attention", "causal"): 25,
    ("ConvTranspose", "autopad"): 11,
    ("ConvTranspose", "output_shape"): 11,
    ("ConvTranspose", "kernel_shape"): 11,
    ("Conv", "autopad"): 11,
    ("QLinearMatMul", "float16"): 21,
}
_ATTRIBUTE_NAMES = {("Pad", "constant_value"): "value", ("TopK", "K"): "k"}
_OLD_MODES = {("GridSample", 16): {b"linear": b"bilinear", b"cubic": b"bicubic"}}


def cases() -> Iterator[Case]:
    by_op = defaultdict(list)
    for case in iterate_official_cases():
        node = case.model.graph.node[0]
        by_op[node.domain, node.op_type].append(case)
    for domain, op, version in list_operator_versions():
        candidates = [_port_case(case, domain, op, version) for case in by_op[domain, op]]
        ported = [case for case in candidates if case]
        # From both ends and the middle of the list, since adjacent cases are similar.
        indices = (
            np.unique(np.linspace(0, len(ported) - 1, _CASES_PER_VERSION).astype(int))
            if ported
            else ()
        )
        yield from (ported[index] for index in indices)
    yield from unofficial.generate_cases()


def _port_case(case: Case, domain: str, op: str, version: int) -> Case | None:
    """Return `case` ported to `version` of `op`, or None if that version cannot express it."""
    model, opset = copy.deepcopy(case.model), version if domain else max(version, 7)
    node, (inputs, outputs) = model.graph.node[0], case.data_sets[0]
    original_opset = next(item.version for item in model.opset_import if item.domain == domain)
    original_schema, target_schema = (
        onnx.defs.get_schema(op, each_opset, domain) for each_opset in (original_opset, opset)
    )
    if original_schema.since_version < version and op not in _FORWARD_PORTED_OPERATORS:
        return None
    if original_schema.since_version > version:
        is_later = (
            since > version
            for (name, keyword), since in _SINCE_VERSIONS.items()
            if name == op and keyword in case.name
        )
        if _CORNER_CASES.search(case.name) or any(is_later):
            return None
        values = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
        if not _rewrite_node(node, original_schema, target_schema, values):
            return None
        for value in [value for value in model.graph.input if value.name not in node.input]:
            model.graph.input.remove(value)
        inputs = [values[value.name] for value in model.graph.input]
    model = make_model(model.graph, opset, domain)
    if not is_valid_model(model):
        return None
    if op in ("Softmax", "LogSoftmax", "Hardmax") and version < 13:
        outputs = evaluate(model, inputs)
    return Case(f"{op}_{version}_{case.name}", model, [(inputs, outputs)], case.settings)


def _rewrite_node(
    node: onnx.NodeProto,
    original_schema: onnx.defs.OpSchema,
    target_schema: onnx.defs.OpSchema,
    values: dict[str, Any],
) -> bool:
    """Rewrite `node` in place for the older `target_schema`, and return whether that is possible.

    Inputs that the older version takes as attributes are read from `values`.
    """
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    for name, declared in original_schema.attributes.items():
        default = _get_default(declared)
        if name not in target_schema.attributes:
            if name != "num_outputs" and attributes.get(name, default) != default:
                return False
            attributes.pop(name, None)
        elif default is not None and default != _get_default(target_schema.attributes[name]):
            attributes.setdefault(name, default)
    if "mode" in attributes:
        renamed = _OLD_MODES.get((target_schema.name, target_schema.since_version), {})
        attributes["mode"] = renamed.get(attributes["mode"], attributes["mode"])
    remaining_inputs = list(node.input[: target_schema.max_input])
    for formal, name in zip(
        original_schema.inputs[target_schema.max_input :],
        node.input[target_schema.max_input :],
        strict=False,
    ):
        key = _ATTRIBUTE_NAMES.get((target_schema.name, formal.name), formal.name)
        if name and key not in target_schema.attributes:
            return False
        if name:
            attribute_type = str(target_schema.attributes[key].type)
            is_list = attribute_type.endswith("S")
            attributes[key] = values[name].tolist() if is_list else values[name].item()
            if attribute_type.endswith("FLOAT"):
                attributes[key] = float(attributes[key])
    # Negative axes came with opset 11.
    axes = np.concatenate([np.ravel(attributes.get(key, [])) for key in ("axis", "axes")])
    if (target_schema.since_version < 11 and (axes < 0).any()) or [] in attributes.values():
        return False
    del node.input[:], node.attribute[:]
    node.input.extend(remaining_inputs)
    node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    return True


def _get_default(attribute: Any) -> Any:
    """Return the default value of the schema's `attribute`, or None if it has none."""
    value = attribute.default_value
    return helper.get_attribute_value(value) if value.type else None
