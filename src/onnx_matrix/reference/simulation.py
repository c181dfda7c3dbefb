"""One run of a model in float64: the exact run, or a sample with each rounding simulated.

`Tensor` arithmetic has two modes. By default it bounds the error, and raises UndefinedError where
no bound holds, which suits generated graphs. While a `Simulation` is active it keeps no bound. It
computes any valid model, and in a sample it adds random errors of the size that rounding causes.
"""

import functools
import math
import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

Array = Any  # An ndarray, or the scalar that numpy returns instead of a rank-0 array.

SAMPLE_COUNT = 8  # A further sample has the role of its index modulo this, and draws of its own.
# Each multiple of this selects the usual reading of every open point, and other random draws.
READING_PERIOD = math.lcm(*range(1, 9))
ARBITRARY_READING = -READING_PERIOD  # It also has arbitrary values in the elements that are open.
FLOAT32_ROUNDOFF = 2.0**-24
# The standard deviation of one rounding to nearest, relative to the value, in unit roundoffs.
ROUNDING_DEVIATION = 0.42
# Runtimes fuse a quantization with what precedes it, in fixed point or with a table. That moves a
# value by up to this fraction of a step, and so rounds some values to the adjacent step.
_REQUANTIZATION_STEPS = 1 / 8
_TIE_STEPS = 2.0**-10  # A value this near the middle of two steps is a tie.
TABLE_LENGTH = 65_521  # A prime, so that the repeating noise does not align with a tensor's rows.
_PHASE_STRIDE = 40_503  # So that successive quantizations get independent offsets.
# Fibonacci hashing, to 15 bits.
_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(64 - 15)
_FLOAT64_FRACTION_BITS = 52
_MIN_NORMAL_FLOAT32 = 2.0**-126
# A sum this far below 0 has a mask in it. Rounding absorbs the other term, unless a runtime adds in
# a wider type. That is a decision, as a tie is. Beyond the second limit, float64 absorbs it too.
MAX_MASKED_SCORE, _MIN_MASKED_SCORE = -5e3, -(2.0**60)
_MAX_SCORE_ERROR = 1 / 16  # A softmax is nearly linear in errors below this.
_ACTIVE: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
get_simulation = _ACTIVE.get


class Simulation:
    """The state of the run `sample_index`, or of the exact run if that is None.

    `reading` selects among the results that ONNX allows where it leaves a choice, and seeds the
    random operators. Reading 0 is the usual one.
    """

    saturates = True  # False shows what a quantized model would compute with unlimited ranges.

    def __init__(
        self, sample_index: int | None = None, reading: int = 0, has_fixed_decisions: bool = False
    ) -> None:
        self.sample_index, self.reading = sample_index, reading
        self.is_sample = sample_index is not None
        self.has_fixed_decisions = has_fixed_decisions  # Whether it takes those of its exact run.
        # Random errors miss what rounding does systematically: it absorbs a small term, underflows,
        # and errs in one direction while it adds one term repeatedly. So two samples really round.
        self.is_rounding = (sample_index or 0) % 4 == 3
        # For each point that ONNX leaves open and the run has met, its number of readings. That
        # is 1 if any result is allowed, and 0 if only some elements are open.
        self.open_points: dict[str, int] = {}
        # The interpreter resets the next four for each node.
        self.has_rounded = False  # Whether a sample could differ from the exact run.
        self.has_quantized = False  # Whether it could differ by quantization steps.
        self.has_masked_row = False  # Whether a mask may have absorbed a whole row of scores.
        self.node_cache: dict[Any, Any] = {}  # It is shared by all runs of the node.
        self._dither_count = 0
        self.random = random.Random(f"{sample_index} {reading}")

    def activate(self) -> _Activation:
        """Make `Tensor` arithmetic part of this run, and silence numpy's floating-point errors."""
        return _Activation(self)

    def make_generator(self) -> np.random.Generator:
        """Return the source of a random operator's draws, which differ in each run."""
        self.has_rounded = True
        return np.random.default_rng(self.random.getrandbits(64))

    def add_error(
        self, data: Array, relative: float, absolute: Array = 0, exact_bits: int = 0
    ) -> Array:
        """Return `data`, in a sample with normal errors of `relative` * |data| and `absolute`.

        Both are standard deviations. With `exact_bits`, values that have at most that many fraction
        bits get no error, unless `absolute` is an array.
        """
        self.has_rounded = True
        if self.sample_index is None:
            return data
        if getattr(absolute, "ndim", 0):
            return self.add_error(data, relative) + absolute * self._draw_normal(np.shape(data))
        data = np.asarray(data, float, order="C")
        result, offset = np.empty(data.shape), self.random.randrange(TABLE_LENGTH - 1)
        source, flat = data.ravel(), result.ravel()
        for start in range(0, flat.size, TABLE_LENGTH):
            end = start + TABLE_LENGTH
            values, chunk = source[start:end], flat[start:end]
            np.multiply(self._draw_rounding(values, offset), relative, out=chunk)
            is_inexact = find_inexact(values, exact_bits) if exact_bits else True
            if exact_bits:
                chunk *= is_inexact
            chunk += 1.0
            chunk *= values
            if absolute:
                chunk += self._draw_rounding(chunk, offset + 1) * (is_inexact * absolute)
        return result

    def round_values(self, data: Array, dtype: Any) -> Array:
        """Return `data` rounded to `dtype`. The last sample flushes float32's subnormal numbers."""
        self.has_rounded = True
        rounded = np.asarray(data).astype(dtype).astype(float)
        if (self.sample_index or 0) % SAMPLE_COUNT == SAMPLE_COUNT - 1:
            rounded[np.abs(rounded) < _MIN_NORMAL_FLOAT32] *= 0
        return rounded

    def add_quantization_error(self, data: Array, step: Array) -> Array:
        """Return `data`, in a sample with the error of an optional quantization to `step`."""
        self.has_quantized = True
        return self.add_error(data, 0, np.atleast_1d(step / math.sqrt(12)) * (data != 0))

    def add_table_gain(self, probabilities: Array) -> Array:
        """Return `probabilities`, in a sample with the gain of a quantized Softmax's lookup table.

        Such kernels are accurate to one of the 255 steps of their output.
        """
        self.has_rounded = True
        if self.sample_index is None:
            return probabilities
        fraction = self.sample_index % SAMPLE_COUNT / (SAMPLE_COUNT - 1)
        return probabilities * (1 + (2 * fraction - 1) / 254)

    def detect_masked_rows(self, maximums: Array, roundoff: float) -> None:
        """Set `has_masked_row` if the rounding of one of the `maximums` scrambles its softmax."""
        limit = min(MAX_MASKED_SCORE, -_MAX_SCORE_ERROR / roundoff)
        self.has_masked_row |= bool(((maximums > _MIN_MASKED_SCORE) & (maximums < limit)).any())

    def dither_steps(self, steps: Array, is_requantized: bool) -> Array:
        """Return `steps`, about to be rounded to integers, in a sample moved as a runtime may.

        `is_requantized` is false if only the division by the scale has made them inexact.
        """
        self.has_rounded = True
        self.has_quantized |= is_requantized
        if (index := self.sample_index) is None:
            return steps
        # Over the samples, each element gets each of the evenly spaced offsets once.
        self._dither_count += 1
        start, size = self._dither_count * _PHASE_STRIDE % TABLE_LENGTH, max(1, np.size(steps))
        table = _make_phase_table()[start : start + min(size, TABLE_LENGTH)]
        phases = np.resize(table, np.shape(steps))
        offsets = (2 * ((phases + index) % SAMPLE_COUNT) + 1) / SAMPLE_COUNT - 1
        if not is_requantized:
            return steps * (1 + 16 * FLOAT32_ROUNDOFF * offsets)
        # A runtime may round every tie in the same direction.
        is_tie = np.abs(np.abs(steps - np.rint(steps)) - 0.5) < _TIE_STEPS
        return steps + _REQUANTIZATION_STEPS * np.where(is_tie, 1 - 2 * (index % 2), offsets)

    def _draw_rounding(self, values: Array, offset: int) -> Array:
        """Return a standard normal number for each of `values`, which are a part of one result.

        One kernel rounds equal values equally, so their errors add up in a later sum. Its tail or
        another thread may not. In half of the samples, a value and `offset` decide the number.
        """
        if not (self.sample_index or 0) & 2:
            return self._draw_normal(values.shape)
        hashes = values.view(np.uint64) * _HASH_MULTIPLIER
        hashes >>= _HASH_SHIFT
        return _make_normal_table()[offset:].take(hashes.view(np.int64))

    def _draw_normal(self, shape: tuple[int, ...]) -> Array:
        """Return standard normal values from a table, which is far faster than a generator."""
        start, size = self.random.randrange(TABLE_LENGTH), math.prod(shape)
        values = _make_normal_table()[start : start + min(size, TABLE_LENGTH)]
        return values.reshape(shape) if size <= TABLE_LENGTH else np.resize(values, shape)


class _Activation:
    """The context in which a simulation is active. A generator would cost as much as a node."""

    __slots__ = ("_error_state", "_simulation", "_token")

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._error_state = simulation, np.errstate(all="ignore")

    def __enter__(self) -> None:
        self._token = _ACTIVE.set(self._simulation)
        self._error_state.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._error_state.__exit__(*exception)
        _ACTIVE.reset(self._token)


def find_inexact(data: Array, fraction_bits: int) -> Array:
    """Return where the float64 `data` has more than `fraction_bits` bits after the leading one."""
    mask = np.uint64((1 << (_FLOAT64_FRACTION_BITS - fraction_bits)) - 1)
    return (np.asarray(data, float).view(np.uint64) & mask) != 0


def compute_once[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed once for all runs of a node that share `arguments`.

    It is for preparing weights, and simulates no rounding. Pass the node's own input tensors, and
    numbers.
    """
    if not (simulation := get_simulation()):
        return function(*arguments)
    key = (function, *arguments)
    if key not in simulation.node_cache:
        exact_run = Simulation(reading=simulation.reading)
        exact_run.open_points = simulation.open_points
        with exact_run.activate():
            simulation.node_cache[key] = function(*arguments)
    return simulation.node_cache[key]  # type: ignore[no-any-return]


@functools.cache
def _make_normal_table() -> Array:
    """Return two periods of standard normal values."""
    return np.tile(np.random.default_rng(0).standard_normal(TABLE_LENGTH), 2)


@functools.cache
def _make_phase_table() -> Array:
    """Return two periods of random integers below SAMPLE_COUNT."""
    return np.tile(
        np.random.default_rng(0).integers(SAMPLE_COUNT, size=TABLE_LENGTH, dtype=np.int8), 2
    )
