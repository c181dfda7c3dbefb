"""Defines `Result`, the outcome of one case on one backend, and the types of its fields."""

from enum import StrEnum

import msgspec

from onnx_matrix.cases.case import Case, ModelMetadata, ModelNotes, get_short_name
from onnx_matrix.records.evidence import ErrorMap, GraphSummary
from onnx_matrix.records.scores import SampleErrors, Score


class Outcome(StrEnum):
    """The classification of a result. docs/verdicts.md defines each value."""

    PASS = "pass"
    MISMATCH = "mismatch"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    FLAKY = "flaky"
    UNVERIFIED = "unverified"
    INVALID = "invalid"
    SKIPPED = "skipped"


# The outcomes that are accepted for a case with no expectation. `unverified` comes from the
# comparison and `skipped` from the backend's configuration, and neither shows a fault.
NON_FAILING_OUTCOMES = frozenset({Outcome.PASS, Outcome.UNVERIFIED, Outcome.SKIPPED})
FATAL_OUTCOMES = frozenset({Outcome.CRASH, Outcome.TIMEOUT})  # They end the worker process.
# The backend neither rejected the case as unsupported nor returned correct outputs.
FAULT_OUTCOMES = frozenset({Outcome.MISMATCH, Outcome.ERROR, *FATAL_OUTCOMES})


class Stage(StrEnum):
    """The step of a case at which its outcome was determined."""

    LOAD = "load"
    PREPARE = "prepare"
    RUN = "run"
    COMPARE = "compare"


class UnverifiedReason(StrEnum):
    """Why a case is `unverified`."""

    NOT_COMPUTED = "not computed"
    NO_EXPECTED_OUTPUT = "no expected output"
    RANDOM = "random"
    COMPLEMENT = "complement"  # Bernoulli drew 1 with probability 1 - p, like its function body.
    UNDEFINED = "undefined"
    NO_SIGNAL = "no signal"  # The expected output is degenerate, and cannot reveal a fault.
    NOISE = "noise"  # The error exceeds the tolerance, but rounding may explain it.
    TIES = "ties"
    BELOW_NOISE_FLOOR = "faint"  # The expected values are themselves no larger than rounding.
    ALLOWANCE = "allowance"  # A mismatch that even a correct backend may have.
    CONTRADICTED = "contradicted"  # It matches stored outputs that are not the exact answer.
    SEGMENTS_FAILED = "segments failed"  # The backend cannot run the model when it is cut.
    NOT_REPRODUCED = "not reproduced"  # Its outputs change once its segments are visible.
    ORACLE_REFUSED = "oracle refused"
    ORACLE_FAILED = "oracle failed"
    BRANCH = "branch"  # No input took one side of a branch in the source of an export.
    UNTRANSFORMED = "untransformed"  # The model fails without the backend's transform too.
    STEPPING = "stepping"  # A decoder's exact answer differs between steps and one prompt.


class MismatchKind(StrEnum):
    """The property in which an output differs from the expected one."""

    STRUCTURE = "structure"  # The number of outputs, a sequence's length, or a map's keys.
    TYPE = "type"
    SHAPE = "shape"
    VALUES = "values"


REFERENCE_NAME = "float64"  # The name of the reference, as an oracle.
SOURCE_PREFIX = "the source "  # It starts the name of an export's source model.
STORED_NAME = "stored"
# Represents an infinite error, since JSON has no infinity.
UNBOUNDED = 1e30


class WrongElement(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One mismatching element: its actual value (`got`) and its expected value (`want`)."""

    index: tuple[int, ...]
    got: str
    want: str = ""  # Empty for a random draw, which has no single expected value.
    allowed: float | None = None  # The tolerance, or None if the values must be equal.
    excess: float = 0  # The tolerance ratio: the error divided by the tolerance.


class Difference(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How one output differs from the expected one. See docs/reference/records.md."""

    output: str
    wrong: tuple[MismatchKind, ...]
    data_set: int = 0
    call: str = ""  # The mode and the step of that data set, if it is part of a sequence.
    part: str = ""  # The element of a sequence or a map, as in "[2]".
    got: str = ""
    want: str = ""

    count: int = 0
    near_count: int = 0  # How many of `count` are within ROUNDING_FACTOR times the tolerance.
    row_count: int = 0  # Of a model: the slices along the first axis that have any of `count`.
    size: int = 0
    is_partial: bool = False  # Whether only the overlap of two shapes could be compared.
    worst: WrongElement | None = None
    excess: float = 0
    abs_error: float = 0
    l2_error: float = 0
    l2_limit: float = 0
    ulps: float = 0
    signature: tuple[float, ...] = ()
    blur: float = 0

    @property
    def has_only_wrong_values(self) -> bool:
        """Whether the structure, the type and the shape are as expected."""
        return self.wrong == (MismatchKind.VALUES,)

    @property
    def has_correct_values(self) -> bool:
        """Whether every value was compared and is correct."""
        return bool(self.size) and not self.is_partial and MismatchKind.VALUES not in self.wrong

    @property
    def has_only_wrong_floats(self) -> bool:
        """Whether only the values differ, and they are of a floating-point type."""
        return self.has_only_wrong_values and "float" in self.want


class Ratio(msgspec.Struct, frozen=True, gc=False):
    """An estimated ratio, with its 99% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3g}x ({self.low:.3g} to {self.high:.3g})"


class Timing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A model's times in seconds and memory in bytes. See docs/reference/records.md."""

    threads: int
    calls: int
    load: float
    first_call: float
    median: float
    p95: float
    peak_memory: int
    leak: int = 0
    beside: str = ""
    slowdown: Ratio | None = None
    memory_growth: Ratio | None = None
    # For a decoder, whose timed call is a prompt and its steps.
    prompt_tokens: int = 0
    first_token: float = 0
    tokens_per_second: float = 0


class OutputError(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The error of one output of a transformed model, relative to the original model's."""

    name: str
    l2_error: float
    abs_error: float
    rows: int = 0  # For class scores, the number of rows whose top class was compared.
    agreeing: int = 0  # The number of those rows whose top class is the same.
    # The two parts of `l2_error`, on either side of the transformed model's exact answer.
    runtime_l2_error: float | None = None
    copy_l2_error: float | None = None


class SideError(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How far the outputs of `name`, a backend or "stored", are from the exact answer."""

    name: str
    l2_error: float
    is_wrong: bool = False  # Whether that is beyond the mismatch limit.


class TokenSeries(msgspec.Struct, frozen=True, gc=False):
    """The KL divergence at each position of one mode, as the largest of the batch."""

    mode: str
    positions: tuple[int, ...]
    kl: tuple[float, ...]


class Divergence(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How far a decoder's next-token distributions are off. See docs/reference/records.md."""

    tokens: int
    kl: Ratio
    max_kl: float
    top1: Ratio
    greedy_tokens: int = 0
    greedy_difference: int | None = None
    stepping_kl: float | None = None
    series: tuple[TokenSeries, ...] = ()


class Metrics(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Times and errors of a full model. Each error is the maximum over outputs and data sets."""

    prepare_seconds: float = 0
    run_seconds: float = 0
    abs_error: float | None = None
    l2_error: float | None = None
    limit: str = ""  # The source of the error limits.
    drift: float | None = None  # The relative L2 distance from the oracle backend's outputs.
    agrees: bool | None = None  # Whether it is within the tolerance of those outputs.
    others: tuple[SideError, ...] = ()  # Of the stored outputs and the oracle backend.
    delegated: tuple[str, ...] = ()  # The operators that the oracle backend computed for float64.
    outputs: tuple[OutputError, ...] = ()
    size_ratio: float | None = None  # The model's file size divided by the original's.
    scores: tuple[Score, ...] = ()
    samples: tuple[SampleErrors, ...] = ()
    divergence: Divergence | None = None


class Result(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One line of a record. See docs/reference/records.md."""

    case: str
    outcome: Outcome
    stage: Stage
    message: str
    seconds: float

    signal: str = ""
    output: str = ""
    crashes: tuple[str, ...] = ()  # The distinct signatures of its attempts; see `records.crashes`.
    attempts: tuple[Outcome, ...] = ()
    after: str = ""  # The preceding case in its worker, if it fails only after that case.
    fallback: tuple[str, ...] = ()
    runs: int = 1
    threads: int = 0  # Set for a case that ran more than once.
    is_race: bool = False
    wrong_runs: int = 0  # Set for a race.
    is_changed: bool = False  # Whether the backend's transform changed the model.

    differences: tuple[Difference, ...] = ()  # At the case's own tolerance.
    doubt: UnverifiedReason | None = None
    excess: float = 0
    ulps: float | None = None  # The worst error of a pass; see `comparison.ulps`.
    answer: str = ""
    pin: str = ""  # Identifies a wrong answer or an error; see `records.pins`.
    relaxed: str = ""
    relaxed_limits: tuple[float, float] | None = None  # The `limits` of that entry.
    against: str = ""
    segment: str = ""  # The first segment of a quantized model that is wrong.
    measures: Metrics | None = None
    timing: Timing | None = None
    graph: GraphSummary | None = None  # Of a failure.
    error_maps: tuple[ErrorMap, ...] = ()  # Of a wrong output, and of a wrong segment.

    surprise: bool = False
    expected: tuple[Outcome, ...] = ()
    reason: str = ""
    untriaged: bool = False
    unpinned: bool = False  # Whether its expectation would accept other failures too.

    suite: str = ""
    fingerprint: str = ""
    facts: ModelMetadata = ModelMetadata()
    notes: ModelNotes | None = None
    needs_proof: bool = False
    run: int = 0  # 0 is the record's own run, and 1 the first in its header's `earlier`.
    reused: str = ""  # When it was computed, if it comes from the cache.

    @property
    def name(self) -> str:
        """The case id without its suite prefix."""
        return get_short_name(self.case, self.suite)

    @property
    def partial_case(self) -> Case:
        """A `Case` with only the id, suite and metadata, which suffice to find its expectation."""
        return Case(id=self.case, suite=self.suite, metadata=self.facts)

    @property
    def has_correct_values(self) -> bool:
        """Whether only types or shapes mismatch, and every value was compared and is correct."""
        return bool(self.differences) and all(x.has_correct_values for x in self.differences)

    @property
    def wrong_value_count(self) -> int:
        return sum(item.count for item in self.differences)

    @property
    def max_l2_error(self) -> float:
        """The largest relative L2 error of any mismatching output, or 0 if there is none."""
        return max((item.l2_error for item in self.differences), default=0)

    @property
    def error_sort_key(self) -> tuple[float, float]:
        """A key that sorts results by L2 error, and then by tolerance ratio."""
        return self.max_l2_error, self.excess

    @property
    def is_uncompared(self) -> bool:
        """Whether the backend computed outputs that could be neither verified nor refuted."""
        is_unverified = self.outcome is Outcome.UNVERIFIED and self.stage is Stage.COMPARE
        return is_unverified and not self.differences

    @property
    def raw_outcome(self) -> Outcome:
        """The outcome at the case's own tolerance, which no expectation file can change."""
        if self.relaxed and self.outcome in NON_FAILING_OUTCOMES:
            return (
                Outcome.UNVERIFIED if self.doubt is UnverifiedReason.ALLOWANCE else Outcome.MISMATCH
            )
        return self.outcome

    @property
    def has_wrong_stored_outputs(self) -> bool:
        """Whether the backend gave the exact answer, which the case's stored outputs are not."""
        return self.outcome is Outcome.INVALID and self.doubt is UnverifiedReason.CONTRADICTED

    @property
    def has_failed_score(self) -> bool:
        """Whether it misses a limit on an accuracy, a recall or a metric."""
        return bool(self.measures and any(score.failure for score in self.measures.scores))

    @property
    def has_oracle_override(self) -> bool:
        """Whether `--against` replaced the expected values of a suite."""
        return bool(self.against) and not self.needs_proof

    @property
    def attempt_outcomes(self) -> frozenset[Outcome]:
        """The distinct outcomes of all attempts."""
        return frozenset(self.attempts or [self.outcome])
