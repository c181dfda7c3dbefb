"""Defines `CaseData`, the loaded model and data sets of a case."""

import errno
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from onnx_matrix.cases.case import InputCoverage
from onnx_matrix.system.errors import RunError, UsageError
from onnx_matrix.system.limits import MAX_GENERATED_ELEMENTS
from onnx_matrix.system.secrets import Secrets

if TYPE_CHECKING:
    import numpy as np

    from onnx_matrix.cases.decoders.calls import Call

type Array = np.ndarray[Any, np.dtype[Any]]
type Outputs = list[list[Any]]  # A model's output values, for each data set.
_RESOURCE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class BrokenCaseError(UsageError):
    """The case itself is invalid, regardless of the backend."""

    @staticmethod
    def wrap_error(error: Exception, context: str) -> Exception:
        """Return `error`, from reading a case, as a BrokenCaseError that starts with `context`.

        A RunError or an exhausted resource, such as a full disk, is returned unchanged.
        """
        if isinstance(error, RunError | MemoryError) or (
            isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS
        ):
            return error
        cause = Secrets().redact(str(error)).strip() or type(error).__name__
        return BrokenCaseError(f"{context}: {cause}")


def check_element_count(count: int) -> None:
    """Raise BrokenCaseError if `count` elements are too many for one generated data set."""
    if count > MAX_GENERATED_ELEMENTS:
        raise BrokenCaseError(
            f"its inputs exceed the limit of {MAX_GENERATED_ELEMENTS:,} generated elements in "
            "one data set. Give it a smaller --shape, or stored inputs."
        )


class AllowedValues(TypedDict, total=False):
    """The values, other than the stored ones, that the ONNX specification allows in an output."""

    random: bool  # The output is or depends on a random draw. The next keys constrain it.
    choices: list[Array]  # Each element is one of these.
    kept_by: int  # The index of a boolean output that tells which of two choices was taken.
    low: float | Array
    high: float | Array
    uniform: tuple[float, float]  # The bounds of a uniform distribution.
    normal: tuple[float, float]  # The mean and the standard deviation of a normal distribution.
    probability: Array  # Each element's probability of not being 0.
    cumulative: Array  # Each row's cumulative probabilities of the classes.
    is_bernoulli: bool
    unseeded_node: int  # The index of the node that directly draws it, if that has no seed.
    other_draws: dict[str, Any]  # Independent draws that the backend made, keyed by their origin.
    is_derived: bool  # The output is computed from a draw.
    excludes_nan: bool  # No operator after the draw is undefined for any finite input.
    any_size: bool
    is_seeded: bool  # One runtime then repeats its draw, and another makes a different one.
    is_unknown: bool  # Nothing is stored for the output.
    undefined: Array  # True where the specification does not say what the element is.


class DataSet(NamedTuple):
    """The inputs of one call of a model, and its expected outputs if they are known."""

    inputs: list[Any]
    outputs: list[Any] | None
    allowed: dict[int, AllowedValues]  # By the output's index.
    overrides: dict[str, Any] | None = None  # Every input by name, if one replaces an initializer.
    noise: list[Any] | None = None  # For exact `outputs`, from `comparison.outputs.derive_noise`.
    labels: dict[str, Any] | None = None  # The true answers, by the output that they name or "".
    call: Call | None = None  # If it is part of a sequence, such as a decoder's steps.


class DescribedInputs(NamedTuple):
    """A model's data sets, how they were generated if they were, and what they cover."""

    data_sets: list[DataSet]
    description: str
    coverage: InputCoverage


class ModelFile(NamedTuple):
    """A model that the worker reads from disk itself."""

    path: str
    has_external_data: bool


class CaseData(NamedTuple):
    """A case's model, serialized or on disk, and its data sets."""

    model: bytes | ModelFile
    output_names: list[str]
    data_sets: list[DataSet]
    # For generated inputs: yields alternative data sets, with a description, if these are invalid.
    other_inputs: Callable[[], Iterator[DescribedInputs]] | None = None
