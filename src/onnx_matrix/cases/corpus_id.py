"""Hashes a generated case for its corpus id, ignoring the last bits of floats.

Those bits differ between processors. A project's case is exact but for its expected outputs, whose
every element counts. A built-in case has computed inputs and weights too, so its floats are only
summarized, which is enough since it changes only with onnx-matrix.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_matrix.cases.case import DEFAULT_RTOL, Case
from onnx_matrix.cases.content import Array, CaseData
from onnx_matrix.cases.graphs import iterate_all_nodes
from onnx_matrix.cases.model_files import iterate_tensors
from onnx_matrix.cases.usages import get_element_type_name
from onnx_matrix.protocol import wire
from onnx_matrix.system.files import compute_file_digest

_SIGNIFICANT_DIGITS = 3
# The weight of each position in a chunk. The multiples of an irrational number keep the means of
# round values away from rounding ties. Each weight is below 1, so that a mean cannot overflow.
_WEIGHTS = 0.2 + 0.75 * (np.arange(1, 65522) * ((math.sqrt(5) - 1) / 2) % 1)


def hash_project_case(case: Case, content: CaseData | None) -> bytes:
    """Return a digest of `case`, which only a change to an output within its tolerance keeps."""
    parts: list[Any] = [case.name, case.settings]
    if content:
        model = content.model
        parts.append(model if isinstance(model, bytes) else compute_file_digest(Path(model.path)))
        for data in content.data_sets:
            parts += [data.overrides or data.inputs, _quantize_floats(data.outputs, case)]
    return wire.hash_frame(None, parts).digest()


@np.errstate(all="ignore")
def _quantize_floats(value: Any, case: Case) -> Any:
    """Return `value` with each float as a whole number of steps of the tolerance of `case`."""
    if isinstance(value, list):
        return [_quantize_floats(item, case) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    # The limits of a whole model or of one output may be tighter than the default tolerance.
    is_default_rule = not case.has_derived_tolerance and not case.outputs
    rtol, atol = (min(case.rtol, DEFAULT_RTOL), case.atol) if is_default_rule else (1e-6, 0)
    if not rtol:
        return value
    # The offset keeps round values away from the edge of a step.
    magnitudes = np.arcsinh(value.astype(np.float64) * rtol / (atol or 1e-150))
    steps = np.floor(magnitudes / rtol + 0.37)
    return [
        value.dtype.name,
        np.isnan(steps),
        np.where(np.isinf(steps), value, np.nan_to_num(steps)),
    ]


def hash_built_in_case(case: Case, content: CaseData | None) -> bytes:
    """Return a digest of the name, settings, model and data of `case`.

    `content` is None for an invalid case.
    """
    parts = [case.name, _summarize_value(case.settings)]
    if content:
        parts.append(_summarize_model(content))
        parts += [
            [
                _summarize_value(data_set.overrides or data_set.inputs),
                _summarize_value(data_set.outputs, noise_floor=case.atol),
            ]
            for data_set in content.data_sets
        ]
    return wire.hash_frame(None, parts).digest()


def _summarize_model(content: CaseData) -> list[Any]:
    """Return the serialized model without its float values, and a summary of those values."""
    source = content.model
    model = onnx.ModelProto.FromString(
        source if isinstance(source, bytes) else Path(source.path).read_bytes()
    )
    summaries = []
    for tensor in iterate_tensors(model):
        if (
            _is_inexact(get_element_type_name(tensor.data_type))
            and tensor.data_location != tensor.EXTERNAL
        ):
            summaries.append(_summarize_value(onnx.numpy_helper.to_array(tensor)))
            for field in ("raw_data", "float_data", "double_data", "int32_data"):
                tensor.ClearField(field)
    for attribute in (
        attribute for node in iterate_all_nodes(model) for attribute in node.attribute
    ):
        if attribute.type in (attribute.FLOAT, attribute.FLOATS):
            summaries.append(_summarize_value([attribute.f, np.array(attribute.floats)]))
            attribute.ClearField("f")
            attribute.ClearField("floats")
    return [model.SerializeToString(deterministic=True), summaries]


def _summarize_value(value: Any, noise_floor: float = 0) -> Any:
    """Return `value` with each float and float tensor replaced by its type, shape and summary."""
    if isinstance(value, list):
        return [_summarize_value(item, noise_floor) for item in value]
    if isinstance(value, dict):
        return {key: _summarize_value(item, noise_floor) for key, item in value.items()}
    if isinstance(value, float | np.ndarray):
        array = np.asarray(value)
        if _is_inexact(type_name := wire.get_type_name(array.dtype)):
            return [type_name, array.shape, _summarize_floats(array, noise_floor)]
    return value


@np.errstate(all="ignore")
def _summarize_floats(array: Array, noise_floor: float) -> list[Any]:
    """Return where `array` is NaN or infinite, and the mean magnitudes of its finite values.

    Positive and negative values have separate position-weighted means, so nothing cancels.
    Both are rounded at the same decimal digit, since the sign of a value near 0 may be noise.
    They are 0 if neither exceeds `noise_floor`.
    """
    values = array.ravel().view(array.real.dtype)  # A complex value becomes two floats.
    positive_mean = negative_mean = 0.0
    non_finite = []
    for start in range(0, values.size, _WEIGHTS.size):
        chunk = values[start : start + _WEIGHTS.size].astype(np.float64)
        if not (is_finite := np.isfinite(chunk)).all():
            non_finite.append([start, np.isnan(chunk), chunk == np.inf, chunk == -np.inf])
            chunk[~is_finite] = 0
        chunk *= _WEIGHTS[: chunk.size] / values.size
        positive_mean += float(np.maximum(chunk, 0).sum())
        negative_mean -= float(np.minimum(chunk, 0).sum())
    if (larger_mean := max(positive_mean, negative_mean)) <= noise_floor:
        return [non_finite, 0.0, 0.0]
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(larger_mean))
    return [non_finite, round(positive_mean, decimals), round(negative_mean, decimals)]


def _is_inexact(type_name: str) -> bool:
    """Return whether `type_name` is a floating-point or complex element type."""
    return "float" in type_name or "complex" in type_name
