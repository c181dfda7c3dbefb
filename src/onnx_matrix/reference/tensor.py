"""A tensor with its exact values and a bound on the error of a correct implementation.

Operators are written with this arithmetic, so each gets its error bound from its formula. In a
simulation, the same formula gives its random error instead.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .conditions import is_bounding, leave_open, require
from .repetition import estimate_repeated_products, estimate_repeated_terms
from .simulation import (
    ARBITRARY_READING,
    FLOAT32_ROUNDOFF,
    MAX_MASKED_SCORE,
    ROUNDING_DEVIATION,
    Array,
    Simulation,
    find_inexact,
    get_simulation,
)

Function = Callable[..., Array]

# The bounds are first-order and assume one evaluation order. This factor covers the other orders.
SAFETY_FACTOR = 3
# The relative error of runtimes' approximations of exp, tanh, erf and similar functions.
_APPROXIMATION_ERROR = 1e-5
# A sequential sum of n terms can accumulate n roundoffs. This caps the relative error for that.
_MAX_ACCUMULATION_ERROR = 2**-10
# The standard deviation of the error of those approximations, in unit roundoffs of float32.
_APPROXIMATION_DEVIATION = 4
_OVERFLOW_REASON = "ONNX does not say whether an integer overflow wraps or saturates."


class Format(NamedTuple):
    """The range and precision of a dtype."""

    name: str
    is_float: bool
    low: float
    high: float
    storage_dtype: Any  # The dtype of `Tensor.data`, in which operators compute.
    unit_roundoff: float = 0  # The relative error of one rounding.
    max_exact_integer: float = 0  # Every integer up to this is representable.
    flush_threshold: float = 0  # Magnitudes below this may be flushed to zero.
    fraction_bits: int = 0  # A value with no more than these is taken to be exact.
    # `unit_roundoff` in a simulation. That of float64 includes the exact run's own rounding.
    simulated_roundoff: float = 0


@functools.cache
def get_format(dtype: Any) -> Format:
    """Return the Format of `dtype`. Raise UndefinedError if it is complex."""
    if dtype.kind == "O":
        return Format("string", False, 0, 0, dtype)
    if dtype.kind == "b":
        return Format("bool", False, 0, 1, dtype)
    if "float" in dtype.name:
        info = ml_dtypes.finfo(dtype)
        max_value, max_exact_integer = float(info.max), 2 / float(info.eps)
        # float64 gets the roundoff of float32, in which ONNX stores every float attribute.
        roundoff, min_normal = max(1 / max_exact_integer, 2**-24), float(info.smallest_normal)
        return Format(
            dtype.name,
            True,
            -max_value,
            max_value,
            np.float64,
            roundoff,
            max_exact_integer,
            min(min_normal, 2**-23),
            min(info.nmant, 23),
            max(1 / max_exact_integer, 2**-51),
        )
    require("int" in dtype.name)
    limits = ml_dtypes.iinfo(dtype)
    storage = dtype if dtype.kind in "iu" else np.int8
    return Format(dtype.name, False, int(limits.min), int(limits.max), storage)


class Tensor:
    """Values of `dtype`, with a bound `error` on the absolute error of every element.

    An exact tensor has a bound too. It counts once an inexact step follows, since an optimiser may
    fold that step into the earlier ones.
    """

    __slots__ = ("_granularity", "_max_abs", "data", "dtype", "error", "format", "is_exact")

    def __init__(self, data: Array, dtype: Any, error: float = 0, is_exact: bool = True) -> None:
        self.data, self.dtype, self.format = data, dtype, get_format(dtype)
        self.error, self.is_exact = error, is_exact
        self._max_abs: float | None = None
        self._granularity: float | None = None

    @staticmethod
    def from_array(array: Array, dtype: Any = None) -> Tensor:
        """Return `array` as an exact tensor, converted to `dtype` if that is specified."""
        array = np.asarray(array, dtype)
        dtype = array.dtype
        return Tensor(array.astype(get_format(dtype).storage_dtype, copy=False), dtype)

    @property
    def array(self) -> Array:
        """The values, rounded to `dtype`, as a contiguous array."""
        return np.asarray(self.data).astype(self.dtype, order="C", copy=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape  # type: ignore[no-any-return]

    @property
    def rank(self) -> int:
        return len(self.data.shape)

    @property
    def tolerance(self) -> float:
        """The absolute difference that a correct implementation may have: 0 if exact."""
        return 0 if self.is_exact else SAFETY_FACTOR * self.error

    @property
    def max_abs(self) -> float:
        """The maximum absolute value, which is NaN if any element is, and 0 for strings."""
        if self._max_abs is None:
            if self.dtype.kind == "O":
                return 0
            self._max_abs = compute_max_abs(
                self.data if self.format.is_float else self.data.astype(float)
            )
        return self._max_abs

    @property
    def granularity(self) -> float:
        """The largest power of two that divides every element, or 0 if they are not exact."""
        if self._granularity is None:
            self._granularity = (
                _compute_granularity(self.data, self.max_abs) if self.is_exact else 0
            )
        return self._granularity

    def with_data(self, data: Array, *others: Tensor) -> Tensor:
        """Return `data` as a tensor with the maximum error of this tensor and `others`.

        For elements that are selected from these tensors, or have no more error than those.
        """
        error, is_exact = self.error, self.is_exact
        for other in others:
            require(other.dtype == self.dtype)
            error, is_exact = max(error, other.error), is_exact and other.is_exact
        return Tensor(data, self.dtype, error, is_exact)

    def as_inexact(self) -> Tensor:
        """Return the tensor marked inexact, for results that other algorithms round differently."""
        require(self.format.is_float)
        return make_rounded_tensor(self.data, self.dtype, self.error)

    def as_type(self, dtype: Any) -> Tensor:
        """Return the tensor as the float `dtype`, a rounding that a runtime may also skip."""
        if dtype == self.dtype:
            return self
        data = self.data.astype(float, copy=False)
        if simulation := get_simulation():
            return simulate_rounding(simulation, data, dtype, self.is_exact)
        return make_rounded_tensor(
            data, dtype, self.error, _compute_granularity(data, self.max_abs) * self.is_exact
        )

    def allow_quantization(self, block_size: int = 128) -> Tensor:
        """Return the tensor, which a runtime may quantize to int8 in blocks of its last axis."""
        if not self.data.size:
            return self
        if not (simulation := get_simulation()):
            # Half a step is the maximum, in any order of evaluation.
            error = self.error + self.max_abs / 254 / SAFETY_FACTOR
            return Tensor(self.data, self.dtype, error, False)
        starts = np.arange(0, self.shape[-1], block_size)
        steps = np.maximum.reduceat(np.abs(self.data), starts, -1) / 127
        steps = steps.repeat(block_size, -1)[..., : self.shape[-1]]
        return Tensor(simulation.add_quantization_error(self.data, steps), self.dtype, 0, False)

    def leave_elements_open(self, is_open: Array, reason: str) -> Tensor:
        """State that ONNX does not specify the elements at `is_open`, and return the tensor.

        Those, and whatever is computed from them, are left out of a comparison.
        """
        if not np.any(is_open):
            return self
        simulation = get_simulation()
        require(simulation)
        assert simulation
        simulation.open_points[reason] = 0
        if simulation.reading != ARBITRARY_READING:
            return self
        arbitrary = simulation.make_generator().standard_normal(self.shape)
        return Tensor(np.where(is_open, arbitrary, self.data), self.dtype, 0, False)

    def coerce_operand(self, other: Tensor | float) -> Tensor:
        """Return `other` as a tensor of this dtype. Raise UndefinedError if it is incompatible."""
        if isinstance(other, Tensor):
            require(other.dtype == self.dtype)
            return other
        if not self.format.is_float:
            require(other == int(other) and self.format.low <= other <= self.format.high)
            return Tensor.from_array(other, self.dtype)
        if simulation := get_simulation():
            # Runtimes compute a constant in float32, even for float64 data.
            dtype = np.dtype(np.float32) if self.dtype == np.float64 else self.dtype
            constant = simulate_rounding(simulation, np.float64(other), dtype, True)
            return Tensor(constant.data, self.dtype, 0, constant.is_exact)
        is_exact = abs(other) <= 256 and (other * 64) % 1 == 0
        error = (
            0 if is_exact else self.format.unit_roundoff * abs(other) + self.format.flush_threshold
        )
        return Tensor(np.float64(other), self.dtype, error, is_exact)

    def reshape(self, *shape: int) -> Tensor:
        return self.with_data(self.data.reshape(shape))

    def transpose(self, *order: int) -> Tensor:
        return self.with_data(self.data.transpose(order))

    def __getitem__(self, index: Any) -> Tensor:
        return self.with_data(self.data[index])

    def __neg__(self) -> Tensor:
        if not self.format.is_float and not is_bounding():
            return self.coerce_operand(0) - self
        require(self.format.is_float or self.max_abs < self.format.high)
        return self.with_data(-self.data)

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._add_or_subtract(np.add, self.coerce_operand(other))

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._add_or_subtract(np.subtract, self.coerce_operand(other))

    def __mul__(self, other: Tensor | float) -> Tensor:
        return sum_products(np.multiply, 1, self, self.coerce_operand(other))

    def __matmul__(self, other: Tensor) -> Tensor:
        return sum_products(_multiply_matrices, self.shape[-1], self, self.coerce_operand(other))

    def __truediv__(self, other: Tensor | float) -> Tensor:
        require(self.format.is_float)
        divisor = self.coerce_operand(other)
        if simulation := get_simulation():
            # A runtime may multiply by the reciprocal.
            is_exact = (
                self.is_exact and divisor.is_exact and not find_inexact(divisor.data, 0).any()
            )
            quotient = self.data / divisor.data
            return simulate_rounding(simulation, quotient, self.dtype, is_exact, 2)
        min_divisor = (
            float(np.abs(divisor.data).min(initial=math.inf)) - SAFETY_FACTOR * divisor.error
        )
        require(
            min_divisor > 0 and 1 / min_divisor < self.format.high and divisor.max_abs < math.inf
        )
        quotient = self.data / divisor.data
        error = (self.error + compute_max_abs(quotient) * divisor.error) / min_divisor
        # A runtime may multiply by the reciprocal, which is exact only for a power of two.
        is_power_of_two = self.is_exact and divisor.granularity == divisor.max_abs > 0
        return make_rounded_tensor(
            quotient,
            self.dtype,
            error,
            self.granularity / divisor.max_abs if is_power_of_two else 0,
            2,
        )

    def sum(self, axes: Any, keepdims: bool = True) -> Tensor:
        term_count = math.prod(self.shape[axis] for axis in axes)
        total = sum_products(
            lambda x: x.sum(tuple(axes), x.dtype, keepdims=keepdims), term_count, self
        )
        simulation = get_simulation()
        if simulation and simulation.is_sample and self.format.is_float and not total.is_exact:
            fraction = estimate_repeated_terms(self.data, axes)
            return _add_repetition_error(simulation, total, term_count, fraction)
        return total

    def mean(self, axes: Any, keepdims: bool = True) -> Tensor:
        return (self.sum(axes, keepdims) / math.prod(self.shape[a] for a in axes)).as_inexact()

    def apply_smooth(self, function: Function, min_magnitude: float = 1) -> Tensor:
        """Apply a smooth `function` to each element, and propagate the error.

        The function's approximation error is relative to its result, or to `min_magnitude` if that
        is larger.
        """
        require(self.format.is_float)
        x, error = self.data, 0.0
        if simulation := get_simulation():
            roundoff = self.format.simulated_roundoff
            deviation = max(
                _APPROXIMATION_DEVIATION * min(roundoff, FLOAT32_ROUNDOFF),
                ROUNDING_DEVIATION * roundoff,
            )
            if min_magnitude:  # The argument is scaled first, as in exp(x) = 2 ** (x / ln(2)).
                x = simulation.add_error(x, ROUNDING_DEVIATION * roundoff)
            absolute = deviation * min_magnitude * (min_magnitude > self.format.flush_threshold)
            y = simulation.add_error(function(x), deviation, absolute)
            return Tensor(y, self.dtype, 0, False)
        y = function(x)
        if radius := self.error:
            deviations = np.abs(
                function(np.add.outer((-SAFETY_FACTOR * radius, SAFETY_FACTOR * radius), x)) - y
            )
            # An exact value may be on the boundary of the function's domain.
            error = float(
                (np.fmax if self.is_exact else np.maximum).reduce(deviations, None, initial=0)
            )
        result = make_rounded_tensor(y, self.dtype, error / SAFETY_FACTOR)
        result.error += max(2 * self.format.unit_roundoff, _APPROXIMATION_ERROR) * max(
            min_magnitude, result.max_abs
        )
        return result

    def apply_discontinuous(self, function: Function) -> Array:
        """Return the step `function` of the data. Raise UndefinedError if error may change it."""
        if is_bounding() and not self.is_exact:
            require(
                np.all(function(self.data - self.tolerance) == function(self.data + self.tolerance))
            )
            require(np.all(function(self.data - self.tolerance) == function(self.data)))
        return function(self.data)

    def _add_or_subtract(self, function: Function, other: Tensor) -> Tensor:
        """Apply `function`, which is np.add or np.subtract, to this tensor and `other`."""
        if simulation := get_simulation():
            data = function(self.data, other.data)
            if self.format.is_float:
                is_exact = self.is_exact and other.is_exact
                total = simulate_rounding(simulation, data, self.dtype, is_exact)
                if simulation.has_fixed_decisions:
                    return total.with_data(np.where(data < MAX_MASKED_SCORE, data, total.data))
                return total
            return _resolve_overflow(data, function(self.data, other.data, dtype=float), self.dtype)
        if self.format.is_float:
            granularity = (
                min(self.granularity, other.granularity) if self.is_exact and other.is_exact else 0
            )
            data, error = function(self.data, other.data), self.error + other.error
            # The terms may be added in another order, before those of one side have cancelled.
            granularity *= (
                error / self.format.unit_roundoff <= granularity * self.format.max_exact_integer
            )
            return make_rounded_tensor(
                data, self.dtype, error, granularity, magnitude=self.max_abs + other.max_abs
            )
        require(self.is_exact and other.is_exact)
        return make_integer_tensor(
            function(self.data.astype(object), other.data.astype(object)), self.dtype
        )


def compute_max_abs(data: Array) -> float:
    """Return the maximum absolute value of `data`: 0 if it is empty, NaN if it has one."""
    magnitudes = np.abs(data)
    # On a small array, `argmax` takes a third of the time of `max`. It too prefers a NaN.
    return float(magnitudes.item(magnitudes.argmax())) if magnitudes.size else 0.0


def make_rounded_tensor(
    data: Array,
    dtype: Any,
    error: float,
    granularity: float = 0,
    rounding_count: float = 1,
    magnitude: Array = 0,
) -> Tensor:
    """Return `data` as a tensor with `error` plus `rounding_count` roundings at `magnitude`.

    It is exact if `dtype` represents every multiple of `granularity` up to `magnitude`, which is at
    least that of `data`. Raise UndefinedError near overflow. A simulation ignores `error` and
    `granularity`, and takes the result to be inexact.
    """
    if simulation := get_simulation():
        relative = ROUNDING_DEVIATION * get_format(dtype).simulated_roundoff * rounding_count**0.5
        return Tensor(simulation.add_error(data, relative, relative * magnitude), dtype, 0, False)
    result = Tensor(data, dtype)
    number_format, max_abs = result.format, result.max_abs
    magnitude = max(max_abs, magnitude)
    require(max_abs <= magnitude <= number_format.high / 2 and error < math.inf)
    result.is_exact = (
        granularity > 1024 * number_format.flush_threshold
        and magnitude <= granularity * number_format.max_exact_integer
    )
    result.error = (
        error
        + rounding_count * number_format.unit_roundoff * magnitude
        + number_format.flush_threshold
    )
    return result


def simulate_rounding(
    simulation: Simulation, data: Array, dtype: Any, has_exact_inputs: bool, count: int = 1
) -> Tensor:
    """Return `data` with the error of `count` roundings where `dtype` cannot hold it."""
    number_format = get_format(dtype)
    bits = number_format.fraction_bits
    is_exact = has_exact_inputs and not find_inexact(data, bits).any()
    if is_exact and not compute_max_abs(data) > number_format.high:
        return Tensor(data, dtype)
    if simulation.is_rounding and count == 1 and dtype.itemsize in (2, 4):
        return Tensor(simulation.round_values(data, dtype), dtype, 0, False)
    relative = ROUNDING_DEVIATION * number_format.simulated_roundoff * math.sqrt(count)
    absolute = number_format.flush_threshold / 4 * (dtype == np.float16)  # Its subnormal numbers.
    # With several roundings, even a result that `dtype` holds may be missed.
    return Tensor(
        simulation.add_error(data, relative, absolute, bits * (count == 1)), dtype, 0, False
    )


def make_integer_tensor(values: Array, dtype: Any) -> Tensor:
    """Return the Python integers `values` as a tensor of `dtype`."""
    values, number_format = np.asarray(values, object), get_format(dtype)
    low, high = number_format.low, number_format.high
    if not low <= values.min(initial=0) <= values.max(initial=0) <= high:
        saturates = leave_open(True, _OVERFLOW_REASON, 2)
        wrapped = (values - low) % (high - low + 1) + low
        values = np.asarray(np.clip(values, low, high) if saturates else wrapped, object)
    return Tensor(values.astype(number_format.storage_dtype), dtype)


def sum_products(function: Function, term_count: float, *factors: Tensor) -> Tensor:
    """Apply `function`, each of whose results sums up to `term_count` products of `factors`."""
    first, number_format = factors[0], factors[0].format
    if simulation := get_simulation():
        return _simulate_products(simulation, function, term_count, factors)
    arrays = [factor.data for factor in factors]
    data, magnitude = function(*arrays), 0.0
    if term_count > 1 or not number_format.is_float:
        magnitude = compute_max_abs(function(*[np.abs(array, dtype=float) for array in arrays]))
    if not number_format.is_float:
        require(
            magnitude < number_format.high * (1 - 1e-12) + 0.5 and all(x.is_exact for x in factors)
        )
        return Tensor(data, first.dtype)
    error, max_product, granularity = 0.0, 1.0, float(all(x.is_exact for x in factors))
    for factor in factors:
        require((max_abs := factor.max_abs) < math.inf)
        error = error * (max_abs + factor.error) + max_product * factor.error
        max_product *= max_abs
        granularity = granularity and granularity * factor.granularity
    rounding_count = max(
        math.sqrt(term_count),
        min(term_count / 4, _MAX_ACCUMULATION_ERROR / number_format.unit_roundoff),
    )
    return make_rounded_tensor(
        data, first.dtype, term_count * error, granularity, rounding_count, magnitude
    )


def _simulate_products(
    simulation: Simulation, function: Function, term_count: float, factors: Sequence[Tensor]
) -> Tensor:
    """Return the result of `sum_products` in `simulation`."""
    (first, *others), dtype = (factor.data for factor in factors), factors[0].dtype
    number_format = factors[0].format
    if not number_format.is_float:
        wide = function(*(np.asarray(data, float) for data in (first, *others)))
        # Only floats get BLAS, and they hold every partial sum of these types.
        if dtype.itemsize < 8 and compute_max_abs(wide) <= number_format.high:
            return Tensor(np.asarray(wide).astype(number_format.storage_dtype), dtype)
        return _resolve_overflow(function(first, *others), wide, dtype)
    has_exact_inputs = all(factor.is_exact for factor in factors)
    if term_count <= 1:
        return simulate_rounding(simulation, function(first, *others), dtype, has_exact_inputs)
    if has_exact_inputs and not any(find_inexact(x.data, 11).any() for x in factors):
        magnitude = compute_max_abs(function(*map(np.abs, (first, *others))))
        granularity = math.prod(factor.granularity for factor in factors)
        if magnitude <= granularity * number_format.max_exact_integer:
            return Tensor(function(first, *others), dtype)
    # Runtimes accumulate the 16-bit types in float32. A sequential sum rounds each partial sum. An
    # error in each term stands for those of terms that cancel, and one in the sum for the others.
    roundoff = number_format.simulated_roundoff
    accumulation = ROUNDING_DEVIATION * min(roundoff, FLOAT32_ROUNDOFF) * math.sqrt(term_count / 3)
    deviation = math.hypot(accumulation, ROUNDING_DEVIATION * roundoff)
    data = function(simulation.add_error(first, deviation), *others)
    total = Tensor(simulation.add_error(data, deviation), dtype, 0, False)
    if not others or not simulation.is_sample:
        return total
    fraction = estimate_repeated_products([first, *others], term_count)
    return _add_repetition_error(simulation, total, term_count, fraction)


def _add_repetition_error(
    simulation: Simulation, total: Tensor, term_count: float, fraction: float
) -> Tensor:
    """Return `total` with the error of a sequential sum, which rounds equal terms equally.

    `fraction` is the probability that two of its `term_count` terms are equal.
    """
    if term_count * fraction <= 1:
        return total
    roundoff = min(total.format.simulated_roundoff, FLOAT32_ROUNDOFF)
    deviation = roundoff * term_count * math.sqrt(fraction) / 5
    return total.with_data(simulation.add_error(total.data, deviation))


def _multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b`, as one product if `b` is a matrix, where numpy would loop over the batch."""
    if a.ndim > 2 and b.ndim == 2 and a.size and not is_bounding():
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


def _resolve_overflow(wrapped: Array, wide: Array, dtype: Any) -> Tensor:
    """Return the integers `wrapped`, which overflowed where they differ from the floats `wide`."""
    has_overflowed, number_format = (
        np.abs(wrapped - wide) > 1e-9 * np.abs(wide) + 0.5,
        get_format(dtype),
    )
    if leave_open(np.any(has_overflowed), _OVERFLOW_REASON, 2):
        low, high = np.array([number_format.low, number_format.high], number_format.storage_dtype)
        wrapped = np.where(has_overflowed, np.where(wide < 0, low, high), wrapped)
    return Tensor(wrapped, dtype)


def concatenate(parts: Iterable[Tensor], axis: int, join: Function = np.concatenate) -> Tensor:
    """Join `parts` along `axis` with the numpy function `join`."""
    first, *others = parts
    return first.with_data(join([part.data for part in (first, *others)], axis), *others)


def to_list(value: Any) -> list[Any]:
    """Return a list attribute or an exact rank-1 tensor as a list, or raise UndefinedError."""
    if not isinstance(value, Tensor):
        return list(value)
    require((value.is_exact or not is_bounding()) and value.rank == 1)
    return list(value.data.tolist())


def to_scalar(value: Any) -> Any:
    """Return an attribute or an exact rank-0 tensor as a Python value, or raise UndefinedError."""
    if not isinstance(value, Tensor):
        return value
    # Exporters write some scalars as vectors of one element, which runtimes accept.
    require(value.is_exact and value.rank == 0 if is_bounding() else value.data.size == 1)
    return value.data.item()


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index. Raise UndefinedError if it is out of range."""
    require(-rank <= axis < rank)
    return axis % rank


def normalize_axes(axes: Any, rank: int) -> list[int]:
    """Return `axes` as non-negative indices. Raise UndefinedError if invalid or repeated."""
    normalized = [normalize_axis(axis, rank) for axis in to_list(axes)]
    require(len(set(normalized)) == len(normalized))
    return normalized


def check_broadcast(operand: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `operand`. Raise UndefinedError unless it broadcasts unidirectionally to `shape`."""
    require(operand.rank <= len(shape))
    require(all(n in (1, m) for n, m in zip(operand.shape[::-1], shape[::-1], strict=False)))
    return operand


def _compute_granularity(data: Array, max_abs: float) -> float:
    """Return the largest power of two that divides all of `data`, which is 1 for zeros.

    `max_abs` is the largest magnitude in `data`. Return 0 if that is extreme, or 2**60 times more.
    """
    if not 1e-30 < max_abs < 1e30:
        return 0 if max_abs else 1
    unit = 2.0 ** (math.frexp(max_abs)[1] - 60)
    scaled = data / unit
    multiples = scaled.astype(np.int64)
    bits = int(np.bitwise_or.reduce(multiples, None))
    return 0 if np.count_nonzero(multiples != scaled) else unit * (bits & -bits)
