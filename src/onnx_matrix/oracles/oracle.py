"""The interface of an oracle: the source of one case's expected outputs."""

from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import NamedTuple, Protocol

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, Outputs
from onnx_matrix.comparison.tensors import ComparisonResult
from onnx_matrix.records.result import Difference, OutputError, SideError


class OracleComparison(NamedTuple):
    """What an oracle says of the subject's outputs."""

    deciding: ComparisonResult  # The comparison that decides the outcome.
    drift: ComparisonResult | None = None  # The comparison with an oracle backend's outputs.
    name: str = ""  # Of what computed the expected outputs, or failed to.
    is_used: bool = False  # Whether computed outputs took part in `deciding`.
    detail: str = ""  # Why they are missing, which are degenerate, or what ONNX leaves open.
    output_errors: tuple[OutputError, ...] = ()  # Of a changed model against its original.
    size_ratio: float | None = None  # Of a changed model's files to its original's.
    cause: str = ""  # Whether a changed model or the runtime is at fault, and how.

    # If the reference has decided, this returns the content with the exact outputs and their noise.
    exact_content: Callable[[], CaseData] | None = None
    reference_error: str = ""  # Why it has not.
    sides: tuple[SideError, ...] = ()
    delegated_ops: tuple[str, ...] = ()
    stored_error: Difference | None = None  # Of stored outputs, if only they are wrong.


class Segments(NamedTuple):
    """The segments of a quantized model, each computed from the backend's own inputs to it."""

    content: CaseData  # The cut tensors follow the model's own outputs.
    outputs: Outputs  # What the backend computed for those.
    comparison: ComparisonResult  # Of those two.
    data_set_indices: list[int]  # Into the data sets of the whole model.
    ends: list[str]  # The last tensor of each segment, in the order in which they are computed.
    describe_segment: Callable[[str], str]  # Takes one of `ends`.
    has_open_point: bool  # Whether ONNX does not specify some value in the model.
    may_be_padding: bool  # Whether each difference may be at a position that a `mask` excludes.


class ProbeResult(NamedTuple):
    """What a backend's outputs for a probe show."""

    # Whether, on each data set, the model itself has the outputs of this probe or of an earlier one
    # that is right, or exact ones. Only then is it verified.
    is_reproduced: bool
    segments: Segments | None  # None if they are all right.


class Probe(NamedTuple):
    """A copy of a quantized model that also outputs the tensors between its segments."""

    content: CaseData
    check_outputs: Callable[[Outputs], ProbeResult]  # Takes the backend's outputs for `content`.


class Oracle(Protocol):
    """The expected outputs of one open case. `runner.tasks.make_task` chooses among oracles."""

    case: Case  # What the subject must run, since an oracle may choose other generated inputs.
    content: CaseData
    has_run_inputs: bool = False  # Whether another backend accepted the inputs.
    has_run_model: bool = False  # Whether another implementation accepted this very model.
    # They depend on a random draw, but were equal in each run.
    steady_output_names: Set[str] = frozenset()
    other_outputs: Outputs | None = None  # What another backend computed for this very model.

    def compare(self, outputs: Outputs) -> OracleComparison:
        """Compare the subject's `outputs` for each data set of `content` with the expected ones."""

    def has_signal(self, content: CaseData) -> bool:
        """Return whether the generated inputs in `content` may be able to show a fault."""
        return True

    def replace_inputs(self, case: Case, content: CaseData) -> Oracle:
        """Return the oracle for generated inputs that the subject chose, as no backend ran any."""
        return self

    def explain_failure(self) -> str:
        """Return why the model is at fault for the subject's error in a run, or ""."""
        return ""

    def iterate_probes(
        self, outputs: Outputs, get_directory: Callable[[], Path]
    ) -> Iterator[Iterator[Probe]]:
        """Yield the probes of each batch of data sets in `outputs`, in `get_directory()`."""
        return iter(())
