"""The per-tensor errors that `layers` measures, and their storage for the report."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from onnx_matrix.records.evidence import GraphSummary
from onnx_matrix.records.record import read_versioned_json
from onnx_matrix.records.result import Outcome
from onnx_matrix.system.files import write_atomically
from onnx_matrix.system.text import format_count, format_truncated_list

FORMAT = 1
WRONG_OUTCOMES = (Outcome.MISMATCH, Outcome.FLAKY)
_SUFFIX = ".layers.json"


class Layer(msgspec.Struct):
    """A backend's errors in one tensor. Each is a relative L2 error from the exact value."""

    tensor: str
    node: str
    op: str
    error: float
    inherited: float  # The largest error among the node's inputs.
    own: float  # The error that the node adds, given its actual inputs.
    is_beyond_noise: bool = False  # Whether rounding cannot explain `own`.


class BackendErrors(msgspec.Struct, kw_only=True):
    """The errors of the backend `name` on one data set."""

    name: str
    output_error: float = 0  # With no intermediate tensor exposed.
    has_wrong_outputs: bool = False
    vanishes: bool = False  # Whether the outputs are wrong only while no tensor is exposed.
    first_drifting: str | None = None  # The first tensor whose `error` is beyond the noise.
    failure: str = ""  # Why some tensors were not compared.
    layers: list[Layer] = []

    def find_first(self, has_wrong_outputs: bool) -> Layer | None:
        """Return the first wrong node's layer, or else `first_drifting` if `has_wrong_outputs`."""
        wrong = [layer for layer in self.layers if layer.is_beyond_noise]
        drifting = [layer for layer in self.layers if layer.tensor == self.first_drifting]
        return next(iter(wrong + drifting * has_wrong_outputs), None)


class TensorLoss(msgspec.Struct):
    """A copy's relative L2 errors in one tensor, from the original's exact value."""

    tensor: str
    node: str
    op: str
    exact: float  # Without rounding: the loss from changed weights and from quantization.
    simulated: float  # With the rounding of the copy's types too.
    own: float  # The error that the node adds, given the original's inputs.


class SensitiveNode(msgspec.Struct):
    """A node of the original that must stay float32."""

    tensor: str
    node: str
    op: str
    reason: str  # "overflow", "underflow" or "loss".
    output_error: float | None = None  # For "loss", if only this node is converted.


class CopyLoss(msgspec.Struct, kw_only=True):
    """What the arithmetic of a copy of `original` loses, on any runtime."""

    original: str
    output_error: float  # With each tensor rounded to its declared type.
    remaining_error: float  # The same, if `nodes` are computed as in the original.
    keep_float32: list[str]  # The names of `nodes`.
    nodes: list[SensitiveNode]
    tensors: list[TensorLoss]


class LayerComparison(msgspec.Struct, kw_only=True):
    """The errors of the tensors of one case on `backend`. See docs/reference/diagnosis.md."""

    format: int = FORMAT
    case: str
    backend: str
    against: str
    started: str
    first: str | None
    first_node: str | None
    output_error: float  # With no intermediate tensor exposed.
    vanishes: bool  # Whether the outputs are wrong only while no tensor is exposed.
    not_compared: int  # Node outputs that are constant, unused or not numeric tensors.
    layers: list[Layer]
    outcome: Outcome | None = None  # As in `run`.
    message: str = ""
    data_set: int = 0
    failure: str = ""  # Why the analysis is incomplete.
    delegated: list[str] = []  # The operators that the oracle backend computed for the reference.
    other: BackendErrors | None = None  # Of the `--against` backend.
    loss: CopyLoss | None = None
    graph: GraphSummary | None = None  # The nodes up to `first`.

    @property
    def conclusion(self) -> str:
        """A summary of the outcome, of each side's errors, and of a copy's loss."""
        return " ".join(self.iterate_conclusions())

    def iterate_conclusions(self) -> Iterator[str]:
        """Yield the sentences of `conclusion`."""
        if self.outcome:
            detail = self.message.partition("\n")[0].rstrip(".")
            yield f"The outcome on {self.backend} is {self.outcome}{f': {detail}' * bool(detail)}."
        if self.layers:
            source = f"the exact answer{' of the copy' * bool(self.loss)}"
            source = source if self.outcome else self.against
            yield f"Its outputs differ from {source} by {self.output_error:.2g}."
        if self.first:
            location = f"{self.first}, of the node {self.first_node}"
            yield f"The first tensor beyond the noise is {location}."
            if not any(layer.is_beyond_noise for layer in self.layers):
                yield "That error is inherited: no node adds more than rounding to its inputs."
        if self.vanishes:
            yield "The fault vanishes when tensors are exposed, which switches fusions off."
        if self.failure:
            yield f"The analysis is incomplete: {self.failure.rstrip('.')}."
        elif not self.first and not self.vanishes:
            yield "No tensor is beyond the noise."
        if self.delegated:
            yield f"The oracle backend computed {', '.join(self.delegated)} for the exact answer."
        if self.other:
            yield _describe_other_backend(self.other)
        if self.loss:
            yield from _describe_loss(self.loss)


def _describe_other_backend(errors: BackendErrors) -> str:
    """Return whether the `--against` backend is wrong, and where."""
    if errors.failure and not errors.output_error:
        return f"The oracle backend was not compared: {errors.failure.rstrip('.')}."
    verdict = "are wrong" if errors.has_wrong_outputs else "are within the noise"
    text = (
        f"The outputs of {errors.name} {verdict}: "
        f"they differ from the exact answer by {errors.output_error:.2g}."
    )
    if first := errors.find_first(errors.has_wrong_outputs):
        text += (
            f" Its first tensor beyond the noise is {first.tensor}, of {first.node or first.op}."
        )
    return text + " Its fault vanishes when tensors are exposed." * errors.vanishes


def _describe_loss(loss: CopyLoss) -> Iterator[str]:
    """Yield the copy's loss, and the nodes that cause it."""
    yield f"The copy's own arithmetic differs from the original by {loss.output_error:.2g}."
    for reason in ("overflow", "underflow"):
        if names := [item.node or item.tensor for item in loss.nodes if item.reason == reason]:
            yield f"There is a float16 {reason} in {format_truncated_list(names, 3)}."
    if loss.nodes:
        listing = format_truncated_list([item.node or item.tensor for item in loss.nodes], 3)
        yield (
            f"With {format_count(len(loss.nodes), 'node')} as in the original ({listing}), "
            f"it would differ by {loss.remaining_error:.2g}."
        )


def store_layers(comparison: LayerComparison, output_directory: Path) -> None:
    """Write `comparison`, replacing any earlier one of the same case and backends."""
    digest = hashlib.sha256(
        repr((comparison.case, comparison.backend, comparison.against)).encode()
    ).hexdigest()
    write_atomically(
        output_directory / "layers" / f"{digest[:16]}{_SUFFIX}", msgspec.json.encode(comparison)
    )


def read_layers(output_directory: Path) -> list[LayerComparison]:
    """Return the comparisons in `output_directory`. Raise UsageError if one is unreadable."""
    paths = sorted((output_directory / "layers").glob(f"*{_SUFFIX}"))
    return [read_versioned_json(path, LayerComparison, FORMAT) for path in paths]
