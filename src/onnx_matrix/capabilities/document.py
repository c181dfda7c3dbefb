"""The result of `support`, which is also its JSON. See docs/reference/support.md."""

from enum import StrEnum

import msgspec

from onnx_matrix.records.result import Outcome

FORMAT = 1


class Status(StrEnum):
    """What the cases of one operator version and one signature show."""

    SUPPORTED = "supported"  # Some passed, and none failed.
    PARTIAL = "partial"  # Some passed, and others were refused, skipped or raised an error.
    FAULTY = "faulty"  # Some gave a wrong answer, crashed or timed out.
    UNVERIFIED = "unverified"  # Some ran, but none was shown to be right.
    UNSUPPORTED = "unsupported"  # All were refused or raised an error.


class GapKind(StrEnum):
    """The kinds of thing that a backend may lack, the most general first."""

    OPSET = "opset"
    IR_VERSION = "IR version"
    OPERATOR = "operator"
    FUNCTIONS = "functions"  # A model's local functions.
    VERSION = "version"  # One version of an operator.
    TYPE = "type"
    ATTRIBUTE = "attribute"
    OTHER = "other"  # Only the backend's message identifies it.


class Evidence(StrEnum):
    """Why a gap is taken to be a cause of rejections. No case that has it has ever run."""

    MESSAGE = "message"  # The backend's message names it.
    ISOLATED = "isolated"  # A case was rejected that has nothing else that never ran.
    INFERRED = "inferred"  # Unexplained rejections share it, or their message may mean more.
    UNTESTED = "untested"  # An operator whose every case has another gap.


class Limitation(msgspec.Struct, frozen=True):
    """The cases of an entry that did not pass, for one reason."""

    outcome: Outcome
    text: str
    cases: tuple[str, ...]


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """The status of one operator with one signature, in a range of opsets."""

    operator: str
    opsets: tuple[int, int]  # The lowest and the highest that were tested.
    tested_opsets: tuple[int, ...]
    types: dict[str, str]  # By type parameter. The key is "" if the record has no parameters.
    status: Status
    case_count: int
    pass_count: int
    max_ulps: float | None  # Among the passes.
    limitations: tuple[Limitation, ...]


class Gap(msgspec.Struct, frozen=True, kw_only=True):
    """Something that the backend lacks, and the cases and models that need it."""

    name: str
    kind: GapKind
    operator: str
    evidence: Evidence
    message: str  # An excerpt of what the backend said for `example`.
    example: str
    outcome: Outcome  # Of `example`.
    unlocked_cases: tuple[str, ...]  # They need no other gap.
    unlocked_models: tuple[str, ...]
    blocked_case_count: int  # Including those that need other gaps too.
    blocked_model_count: int


class BlockedModel(msgspec.Struct, frozen=True):
    """One of the user's models that the backend rejects, and the name of each gap that it needs."""

    model: str
    gaps: tuple[str, ...]


class InvalidCase(msgspec.Struct, frozen=True):
    """A case or a model that shows nothing of the backend, and an excerpt of the reason."""

    case: str
    message: str


class Support(msgspec.Struct, frozen=True, kw_only=True):
    """What one build of a backend supports, and what it lacks."""

    format: int = FORMAT
    backend: str
    version: str
    device: str
    started: str
    corpus: dict[str, str]
    incomplete: str
    case_count: int
    model_count: int
    skipped_count: int
    stale_count: int  # The results that were carried over from another build, and are not used.
    entries: tuple[Entry, ...]
    indirect_operators: tuple[str, ...]  # They have no entry, but occur in graphs that pass.
    gaps: tuple[Gap, ...]  # In rank order.
    version_gaps: tuple[Gap, ...]  # Whole opsets and IR versions.
    blocked_models: tuple[BlockedModel, ...]
    # Those that could not be loaded or are `invalid` otherwise. The counts above omit them.
    invalid_models: tuple[InvalidCase, ...] = ()
    invalid_cases: tuple[InvalidCase, ...] = ()
