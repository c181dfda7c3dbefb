"""Compute the pin of a wrong answer. `records/pins.py` defines the format."""

import hashlib
import math
from collections.abc import Container
from typing import Any

import ml_dtypes
import numpy as np

from onnx_matrix.cases.case import Case, OutputRule
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.degenerate_outputs import list_nonempty_tensors
from onnx_matrix.comparison.noise_estimation import get_assumed_deviation
from onnx_matrix.comparison.outputs import choose_tolerance
from onnx_matrix.comparison.rule import Array
from onnx_matrix.comparison.tensors import describe_value
from onnx_matrix.comparison.tolerance import (
    CHUNK_SIZE,
    MASK_MAGNITUDE,
    Tolerance,
    compute_rms,
    is_inexact,
    widen_tensor,
)
from onnx_matrix.comparison.values import convert_map_values
from onnx_matrix.records.pins import SUM_TOLERANCE, compute_digest, format_pin, get_form

_SUM_COUNT = 4
# Two processors' outputs may differ by this root mean square, relative to the values: by the limit
# for a float32 model, or by this many units in the last place of a 16-bit float.
_MIN_ROUNDING, _ROUNDING_ULPS = 1e-4, 8


def compute_answer_pin(
    outputs: Outputs, case: Case, content: CaseData, wrong_names: Container[str]
) -> str:
    """Return the pin of `outputs`, the backend's outputs for each data set of `content`.

    It covers every output, right or wrong, except for values that are undefined or ignored. If a
    random output is among `wrong_names`, the answer changes from run to run, so the pin has only
    its form.
    """
    builder, has_wrong_draw = _PinBuilder(), False
    for values, data_set in zip(convert_map_values(outputs), content.data_sets, strict=True):
        builder.forms.append(describe_value(values))
        for index, value in enumerate(values):
            name = "".join(content.output_names[index : index + 1])
            allowed = data_set.allowed.get(index, {})
            is_valid_draw = allowed.get("random") and name not in wrong_names
            if case.outputs.get(name, OutputRule()).overrides.ignore or (
                is_valid_draw and allowed.get("any_size")
            ):
                continue
            undefined = allowed.get("undefined")
            if undefined is not None and getattr(value, "shape", None) == undefined.shape:
                value = value[~undefined]
            expected = data_set.outputs[index : index + 1] if data_set.outputs else []
            rule = None if allowed.get("random") else _choose_pin_tolerance(case, name)
            builder.add_value(value, rule, _compute_magnitude(expected))
            has_wrong_draw |= bool(allowed.get("random")) and not is_valid_draw
    pin = builder.build_pin()
    return get_form(pin) if has_wrong_draw else pin


def _choose_pin_tolerance(case: Case, name: str) -> Tolerance:
    """Return by how much two processors' values of the output `name` may differ."""
    if tolerance := choose_tolerance(case, name):
        return Tolerance(0, tolerance.atol)
    return Tolerance(2 * get_assumed_deviation(case.get_assumed_precision(name)), 0)


def _compute_magnitude(value: Any) -> float:
    """Return the root mean square of the floats in `value`, without masks and non-finite ones."""
    tensors = list_nonempty_tensors(value)
    parts = [
        widen_tensor(item.reshape(-1)).view(np.float64) for item in tensors if is_inexact(item)
    ]
    values = np.concatenate([np.empty(0), *parts])
    unmasked = values[np.abs(values) < MASK_MAGNITUDE]
    return compute_rms(unmasked) if unmasked.size else MASK_MAGNITUDE


class _PinBuilder:
    """Accumulates a pin: the forms, a hash of the exact values, and weighted sums of floats."""

    def __init__(self) -> None:
        self.forms: list[str] = []
        self._exact_values = hashlib.sha256()
        self._sums = np.zeros(_SUM_COUNT)
        self._tensor_count = self._weight_count = 0

    def add_value(self, value: Any, rule: Tolerance | None, expected_magnitude: float) -> None:
        """Add a tensor, a sequence or a map. Without a `rule`, only its form counts."""
        self.forms.append(describe_value(value))
        if isinstance(value, dict):
            keys = sorted(value, key=ascii)
            self.forms.append(ascii(keys))
            value = [value[key] for key in keys]
        if isinstance(value, list):
            for item in value:
                self.add_value(item, rule, expected_magnitude)
        elif rule is not None:
            self._add_tensor(np.asarray(value).reshape(-1), rule, expected_magnitude)

    def build_pin(self) -> str:
        """Return the pin of the values added so far."""
        form = compute_digest(ascii(self.forms).encode())
        sums = self._sums / math.sqrt(self._tensor_count) if self._tensor_count else ()
        digest = self._exact_values.hexdigest()[:8]
        return format_pin(form, digest, (round(SUM_TOLERANCE * total) for total in sums))

    def _add_tensor(self, tensor: Array, rule: Tolerance, expected_magnitude: float) -> None:
        """Add the flat `tensor`: finite floats of 16 bits or more to the sums, the rest exactly."""
        if tensor.dtype.kind in "OU":
            self._exact_values.update(ascii(tensor.tolist()).encode())
        elif tensor.dtype.kind in "biu":
            self._exact_values.update(tensor.astype("<i8").tobytes())
        elif tensor.size:
            values = widen_tensor(tensor).view(np.float64)
            is_rounded = is_inexact(tensor) and tensor.dtype.itemsize > 1
            exact = np.where(np.isfinite(values), 0, values) if is_rounded else values
            # NaN has many bit patterns, and zero has two.
            exact = np.nan_to_num(exact, nan=math.pi) + 0.0
            self._exact_values.update(exact.astype("<f8").tobytes())
            if is_rounded:
                eps = float(ml_dtypes.finfo(tensor.dtype).eps)
                self._add_floats(
                    np.where(np.isfinite(values), values, 0), eps, rule, expected_magnitude
                )

    def _add_floats(
        self, values: Array, eps: float, rule: Tolerance, expected_magnitude: float
    ) -> None:
        """Add finite `values` to the sums, in units of the rounding that processors differ by."""
        rounding, atol = max(_MIN_ROUNDING, _ROUNDING_ULPS * eps, rule.rtol), rule.atol
        # A few large wrong values must not set the scale, which would hide changes in the others.
        unmasked = np.abs(values[np.abs(values) < MASK_MAGNITUDE])
        median = float(np.median(unmasked)) if unmasked.size else MASK_MAGNITUDE
        actual_magnitude = _compute_magnitude(values)
        magnitude = max(median, min(actual_magnitude, expected_magnitude or actual_magnitude))
        scale = max(magnitude, atol / rounding, 1e-100)
        # asinh makes an error relative to the value where that is large, and else to the scale.
        terms = np.arcsinh(np.clip(values, -1e200, 1e200) / scale) / math.sqrt(values.size)
        terms = np.append(terms, math.log(scale))
        for start in range(0, terms.size, CHUNK_SIZE):
            chunk = terms[start : start + CHUNK_SIZE]
            weights = self._generate_weights(chunk.size)
            self._sums += (weights * chunk[:, None]).sum(axis=0) / rounding
        self._tensor_count += 1

    def _generate_weights(self, row_count: int) -> Array:
        """Return the next rows of a fixed sequence of weights, of either sign and about 1 in size.

        This is SplitMix64, since numpy does not promise that its generators keep their streams.
        """
        start, self._weight_count = self._weight_count, self._weight_count + row_count * _SUM_COUNT
        bits = np.arange(start + 1, self._weight_count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> shift)) * factor
        uniform = (bits >> 11) * 2.0**-52 - 1
        return np.asarray(uniform + np.copysign(0.5, uniform)).reshape(row_count, _SUM_COUNT)
