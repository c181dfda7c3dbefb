"""Compare the values of one tensor with the expected ones, and describe their difference."""

import hashlib
import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnx_matrix.cases.content import AllowedValues, Array
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.rule import ErrorRatios, Rule
from onnx_matrix.comparison.tolerance import Distance, is_inexact, measure_distance, widen_tensor
from onnx_matrix.comparison.ulps import measure_ulps
from onnx_matrix.protocol.wire import OpaqueValue, get_type_name
from onnx_matrix.records.result import (
    UNBOUNDED,
    Difference,
    MismatchKind,
    UnverifiedReason,
    WrongElement,
)
from onnx_matrix.records.rounding import MAX_ROUNDING_FRACTION, ROUNDING_FACTOR

SIGNATURE_LENGTH = 16
_DIGEST_ELEMENT_COUNT = 16  # How many wrong elements an answer digest covers.


class ComparisonResult(NamedTuple):
    """The result of comparing one or more values with the expected ones."""

    differences: tuple[Difference, ...] = ()
    unverified_reason: UnverifiedReason | None = None
    tolerance_ratio: float = 0  # The worst error, as a multiple of what the tolerance allows.
    answer_digest: str = ""  # Equal for wrong answers that agree with each other, to three digits.
    abs_error: float | None = None
    l2_error: float | None = None
    ulps: float | None = None  # The worst error of a match, or None if some part was not measured.
    tensors: tuple[ComparedTensors, ...] = ()  # Those that `differences` describe, worst first.

    @property
    def is_match(self) -> bool:
        """Whether something was compared, and all of it was right."""
        return not self.differences and not self.unverified_reason


class ComparisonOptions(NamedTuple):
    """How one value is to be compared."""

    rule: Rule | list[Any] | dict[Any, Any]  # For a sequence or a map, one rule or one per item.
    allowed: AllowedValues = {}
    ties: Array | None = None  # True where rounding may change a decision.
    has_scores: bool = False  # Whether the scores of those decisions are compared too.
    needs_metrics: bool = False  # Whether to measure the errors even if the value passes.
    needs_ulps: bool = True  # Whether to measure a pass in ULPs.
    is_brief: bool = False  # Whether a mismatch needs no description.


@dataclass(frozen=True, eq=False)
class ComparedTensors:
    """References to two tensors that differ, from which an error map can be made later."""

    actual: Array
    expected: Array
    options: ComparisonOptions | None  # None if no rule limits their elements.
    output: str = ""
    part: str = ""
    data_set: int = 0


EXACT_MATCH = ComparisonResult(abs_error=0, l2_error=0, ulps=0)


def compare_values(actual: Array, expected: Array, options: ComparisonOptions) -> ComparisonResult:
    """Compare the elements of two tensors of the same shape, except undefined ones and ties."""
    if expected.dtype != object and (
        actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()
    ):
        return EXACT_MATCH
    errors, unverified_reason = measure_errors(actual, expected, options)
    if options.is_brief and errors.worst > 1:
        return make_mismatch(ComparisonResult())
    ratios, is_noise = errors.elements, isinstance(options.rule, Noise | list | dict)
    needs_distance = options.needs_metrics and object not in (actual.dtype, expected.dtype)
    distance = measure_distance(actual, expected) if needs_distance else None
    comparison = ComparisonResult(
        unverified_reason=unverified_reason,
        tolerance_ratio=min(errors.worst, UNBOUNDED),
        abs_error=min(distance.abs_error, UNBOUNDED) if distance else None,
        l2_error=min(distance.l2_error, UNBOUNDED) if distance else None,
    )
    if comparison.tolerance_ratio <= 1:
        if is_noise or actual.dtype != expected.dtype or not options.needs_ulps:
            return comparison
        return comparison._replace(ulps=measure_ulps(actual, expected, ratios))
    wrong_indices = np.flatnonzero(ratios > 1)
    error_fields = _compute_error_fields(actual, expected, wrong_indices, distance)
    if is_noise:
        error_fields["ulps"] = UNBOUNDED  # The rule's mismatch limit already covers all rounding.
    has_l2_limit = 0 < errors.overall < math.inf
    difference = Difference(
        output="",
        wrong=(MismatchKind.VALUES,),
        want=describe_value(expected),
        count=wrong_indices.size,
        near_count=int(np.count_nonzero(ratios[wrong_indices] <= ROUNDING_FACTOR)),
        row_count=count_rows(wrong_indices, expected) if options.needs_metrics else 0,
        size=expected.size,
        worst=_find_worst_element(actual, expected, ratios) if wrong_indices.size else None,
        excess=round_error(comparison.tolerance_ratio),
        l2_limit=round_error(error_fields["l2_error"] / errors.overall) if has_l2_limit else 0,
        **error_fields,
        **_compute_signature_fields(actual, expected, wrong_indices, ratios),
    )
    sample = [
        (int(index), format_element(actual, index, digits=3))
        for index in wrong_indices[:_DIGEST_ELEMENT_COUNT]
    ]
    digest = compute_answer_digest(f"{difference.want} {difference.count} {sample}")
    return comparison._replace(differences=(difference,), answer_digest=digest if sample else "")


def measure_errors(
    actual: Array, expected: Array, options: ComparisonOptions
) -> tuple[ErrorRatios, UnverifiedReason | None]:
    """Return the errors of `actual`, but for exempt elements, and why a match would be no pass."""
    # Values of different structures have no rule in common.
    rule = Noise() if isinstance(options.rule, list | dict) else options.rule
    errors = rule.measure_errors(actual, expected)
    ratios, unverified_reason = errors.elements, None
    if errors.pass_ratio > 1:
        unverified_reason = UnverifiedReason.NOISE
    elif errors.is_below_noise_floor:
        unverified_reason = UnverifiedReason.BELOW_NOISE_FLOOR
    # The remaining elements are enough for a pass if at most half differ at ties.
    max_tie_count = math.inf if options.has_scores else expected.size / 2
    for is_exempt, max_count, reason in (
        (options.allowed.get("undefined"), 0, UnverifiedReason.UNDEFINED),
        (options.ties, max_tie_count, UnverifiedReason.TIES),
    ):
        if is_exempt is not None and is_exempt.size == ratios.size:
            if np.count_nonzero(ratios[is_exempt.ravel()] > 1) > max_count:
                unverified_reason = reason
            ratios[is_exempt.ravel()] = 0  # In place, so that `errors.worst` excludes them too.
    return errors, unverified_reason


def align_tensors(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Return both tensors in one shape: that of `expected` if sizes agree, or else their overlap.

    The overlap of different ranks is flat.
    """
    if actual.size == expected.size:
        return actual.reshape(expected.shape), expected
    if actual.ndim != expected.ndim:
        actual, expected = actual.reshape(-1), expected.reshape(-1)
    slices = tuple(slice(min(sizes)) for sizes in zip(actual.shape, expected.shape, strict=True))
    return actual[slices], expected[slices]


def count_rows(flat_indices: Array, tensor: Array) -> int:
    """Return how many slices along the first axis of `tensor` have one of `flat_indices`."""
    return np.unique(flat_indices // max(1, math.prod(tensor.shape[1:]))).size


def make_mismatch(
    comparison: ComparisonResult, output: str = "", **fields: Any
) -> ComparisonResult:
    """Return `comparison` with wrong values that no tolerance covers, as `fields` describe them."""
    difference = Difference(
        output=output, wrong=(MismatchKind.VALUES,), excess=UNBOUNDED, ulps=UNBOUNDED, **fields
    )
    return comparison._replace(differences=(difference,), tolerance_ratio=UNBOUNDED)


def describe_value(value: Any) -> str:
    """Return the type and size of `value`, such as "float32[2,3]" or "a sequence of 2"."""
    if isinstance(value, np.ndarray):
        return f"{get_type_name(value.dtype)}[{','.join(map(str, value.shape))}]"
    if isinstance(value, OpaqueValue):
        return value.description
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map of {len(value)}"
    return "no value" if value is None else f"a Python {type(value).__name__}"


def round_error(error: float, digits: int = 3) -> float:
    """Return `error` rounded to `digits` significant digits, and at most UNBOUNDED.

    Infinity and NaN become UNBOUNDED, since a record is JSON, which has neither.
    """
    return float(f"{min(UNBOUNDED, error):.{digits}g}")


def compute_answer_digest(description: str) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of the `description` of a wrong answer."""
    return hashlib.sha256(description.encode(errors="replace")).hexdigest()[:12]


def _find_worst_element(actual: Array, expected: Array, ratios: Array) -> WrongElement:
    """Return the element with the largest of the flat tolerance `ratios`."""
    index, tolerance = int(ratios.argmax()), None
    if np.isfinite(ratios[index]):
        actual_value, expected_value = (
            widen_tensor(tensor.reshape(-1)[index : index + 1]) for tensor in (actual, expected)
        )
        tolerance = round_error(float(np.abs(actual_value - expected_value)[0] / ratios[index]))
    return WrongElement(
        unravel_index(index, expected),
        format_element(actual, index),
        format_element(expected, index),
        tolerance,
        round_error(float(ratios[index])),
    )


def _compute_error_fields(
    actual: Array, expected: Array, wrong_indices: Array, distance: Distance | None
) -> dict[str, Any]:
    """Return the fields `abs_error`, `l2_error` and `ulps` of a Difference.

    `abs_error` and `ulps` cover the flat `wrong_indices`, or all elements if there are none. A ULP
    is that of an element's magnitude plus the tensor's root mean square.
    """
    if object in (actual.dtype, expected.dtype):
        return {"l2_error": 1, "ulps": UNBOUNDED}
    distance = distance or measure_distance(actual, expected)
    actual_values, expected_values = (
        widen_tensor(tensor.reshape(-1)[wrong_indices if wrong_indices.size else slice(None)])
        for tensor in (actual, expected)
    )
    with np.errstate(all="ignore"):
        is_equal = actual_values == expected_values
        errors = np.where(is_equal, 0, np.abs(actual_values - expected_values))
        relative_error = float(np.max(errors / (np.abs(expected_values) + distance.expected_rms)))
    errors[np.isnan(errors)] = np.inf
    has_rounding = is_inexact(expected) and expected.dtype.itemsize > 1
    return {
        "abs_error": round_error(float(errors.max())),
        "l2_error": round_error(distance.l2_error),
        "ulps": round_error(relative_error / float(ml_dtypes.finfo(expected.dtype).eps))
        if has_rounding and relative_error <= MAX_ROUNDING_FRACTION
        else UNBOUNDED,
    }


def _compute_signature_fields(
    actual: Array, expected: Array, wrong_indices: Array, ratios: Array
) -> dict[str, Any]:
    """Return the fields `signature` and `blur` of a Difference, by which records compare failures.

    Each element at the flat `wrong_indices` adds the logarithm of its tolerance ratio, with the
    sign of its error and a weight for its index, to one of the signature's sums. `blur` is the
    signature's tolerance: how much rounding alone could change a sum.
    """
    if not wrong_indices.size:
        return {}
    actual, expected, ratios = (x.reshape(-1)[wrong_indices] for x in (actual, expected, ratios))
    if is_inexact(expected) and actual.dtype != object:
        with np.errstate(all="ignore"):
            errors = widen_tensor(actual) - widen_tensor(expected)
            # Where the tolerance is 0, an error is measured in units of 4 ULPs.
            epsilon = float(ml_dtypes.finfo(expected.dtype).eps)
            units = 4 * epsilon * np.abs(widen_tensor(expected)) + 1e-300
            ratios = np.where(np.isfinite(ratios), ratios, 1 + np.abs(errors) / units)
            ratios = np.nan_to_num(ratios, nan=1e60, posinf=1e50)
        terms = np.log(ratios) * np.where(errors.real + errors.imag < 0, -1, 1)
        term_tolerances = 1 / ratios + 0.003
    else:
        codes = (
            [zlib.crc32(ascii(item).encode()) for item in actual]
            if actual.dtype == object
            else widen_tensor(actual).real
        )
        terms = 2 + np.sin(np.nan_to_num(np.asarray(codes, np.float64)))
        term_tolerances = np.full(terms.size, 1e-3)
    weights = np.sin(wrong_indices.astype(np.float64) ** 2 * 0.7 + 1)
    weights += np.sign(weights) / 2
    buckets = wrong_indices % SIGNATURE_LENGTH
    length = min(SIGNATURE_LENGTH, int(wrong_indices.max()) + 1)
    sums = np.bincount(buckets, terms * weights, length)
    tolerance = 3 * math.sqrt(np.bincount(buckets, term_tolerances**2).max())
    return {"signature": tuple(np.round(sums, 3).tolist()), "blur": round_error(tolerance, 2)}


def format_element(array: Array, flat_index: int | np.integer[Any], digits: int = 0) -> str:
    """Return an element of `array` as text, a float with `digits` significant digits unless 0."""
    element = array.reshape(-1)[flat_index]
    if isinstance(element, str):
        return repr(element[:20_000])  # The runner truncates it further, after redacting secrets.
    is_float = "float" in array.dtype.name
    return f"{float(element):.{digits}g}" if digits and is_float else str(element)


def unravel_index(flat_index: int, array: Array) -> tuple[int, ...]:
    """Return the index along each axis of `array` for `flat_index`, as Python integers."""
    return tuple(map(int, np.unravel_index(flat_index, array.shape)))
