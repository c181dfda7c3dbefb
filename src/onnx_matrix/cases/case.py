"""Defines `Case`: what is needed to select and report a case without loading its model."""

from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec

DEFAULT_RTOL = 1e-3
DEFAULT_ATOL = 1e-7
Bound = Annotated[float, msgspec.Meta(ge=0, le=1e30)]  # A valid tolerance in a user's file.
# The suite of `--cases`. Its ids are paths, and do not start with its name.
MODELS_SUITE = "models"
VENDOR_SUITES = {"contrib": "com.microsoft"}  # The domain that each needs.
FUZZ_SUITE = "fuzz"  # The suite of generated graphs. Expectations name a finding as `fuzz/NAME`.
# The source of a corpus whose cases may change at any time, which only fingerprints detect.
FILES_SOURCE = "files"
MAX_SMALL_MODEL_NODES = 20  # A larger graph is a network rather than a pattern of operators.
# A model must accept the first generated data sets. It may reject the sizes of later ones.
REQUIRED_DATA_SET_COUNT = 3
type RequestedSize = int | tuple[int, int]  # One size, or the inclusive range to sample.


class OperatorUsage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """How the nodes of one operator in a model use it."""

    signatures: tuple[str, ...] = ()  # The types of each node, as in "T=float32 Tind=int64".
    attributes: tuple[str, ...] = ()  # Those that are not at their default, as in "mode=cubic".


class ModelMetadata(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a case exercises. Operators outside the default domain are named `domain.Op`."""

    subject: str = ""  # The operator under test; empty for a full model.
    ops: dict[str, int] = {}  # The version of each operator, as the model's opset resolves it.
    attributes: dict[str, tuple[str, ...]] = {}
    types: tuple[str, ...] = ()
    opset: int = 0
    ir_version: int = 0
    nodes: int = 0
    usages: dict[str, OperatorUsage] = {}  # By operator. Records before 0.10.0 have none.

    def uses_operator(self, op: str) -> bool:
        """Return whether the model contains the operator `op`, or tests it."""
        return op in self.ops or op == self.subject


class OutputOverrides(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The user's comparison settings for one output, under `outputs` in data.json."""

    ignore: bool = False
    rtol: Bound | None = None
    atol: Bound | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    cosine: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    mask: str = ""  # The input that is 0 where this output is padding.


class OutputRule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to compare one output."""

    precision: str = "float32"  # The narrowest float type that computes it.
    is_quantized: bool = False  # Whether a quantization lies on the path to it.
    saturates: bool = False  # Whether it comes from Sigmoid, Softmax or Tanh.
    is_scores: bool = False  # Whether its last axis is classes.
    ordered_by: str = ""  # The indices output of the unsorted TopK that directly produces it.
    is_constant: bool = False  # Whether it is independent of the values of the inputs.
    is_unordered: bool = False  # Whether it comes from a TopK that need not sort.
    unordered_axis: int | None = None  # The axis of that TopK, if it directly produces the output.
    overrides: OutputOverrides = OutputOverrides()
    mask_input: int | None = None  # The index of the input that `overrides.mask` names.


class Allowance(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Marks a case whose tolerance a correct backend may miss, for `reason`.

    If `other` is "declaration", its data contradicts its model. The other fields and values are
    in a data.json that `export` or `reduce` wrote up to 0.6.0. The reference derives such misses.
    """

    reason: str
    include: tuple[str, ...] = ()
    ulps: float = 0
    of_largest: bool = False
    other: Literal[
        "",
        "anything",
        "declaration",
        "distribution",
        "overhang",
        "overflow",
        "whole numbers",
        "shape",
    ] = ""

    @property
    def has_wrong_declaration(self) -> bool:
        """Whether the case's data contradicts the types or shapes that its model declares."""
        return self.other in ("declaration", "anything")


class PackedSource(msgspec.Struct, frozen=True, tag=True, gc=False):
    """The location of a case's model and data in a pack file."""

    file: str
    offset: int
    size: int


class ModelOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The command-line options that apply to the user's models."""

    shapes: dict[str, tuple[RequestedSize, ...]] = {}
    ranges: dict[str, tuple[float, float]] = {}
    inputs: str = ""
    keep_downloads: bool = False
    casts_inputs: bool = False
    has_input_function: bool = False


class FileSource(msgspec.Struct, frozen=True, tag=True, gc=False):
    """The location of one of the user's models. File names are bytes, as they are on disk."""

    path: bytes  # A model, an archive, or an address on the Hugging Face Hub.
    member: bytes = b""  # The model, in an archive that holds several.
    data: tuple[bytes, ...] = ()  # The entries of the model's directory that hold its data.
    size: int = 0
    is_pointer: bool = False  # Whether the model is a Git LFS pointer.
    family: str = ""
    options: ModelOptions = ModelOptions()


class InMemorySource(msgspec.Struct, frozen=True, tag=True):
    """The source of a case whose `CaseData` is already in memory."""

    content: Any


class Cost(StrEnum):
    """A case's estimated time and memory, by which it is scheduled."""

    SMALL = "small"  # Cheap enough that dozens can run in one batch.
    NORMAL = "usual"
    HEAVY = "heavy"  # Likely to take as long as hundreds of operator cases.


class OmissionReason(StrEnum):
    """Why a size or a mode of a model was not tested."""

    BUDGET = "budget"
    POSITION_TABLE = "position table"
    REJECTED = "rejected"  # The float64 reference cannot compute the model on it.
    NOT_RUN = "not run"  # The backend fails on it, and the reference computes no size at all.
    FAILED = "failed"  # The backend fails on it, though it is valid.
    RANDOM = "random"
    SOURCE = "source"  # The source of an export rejects it.
    MODE = "mode"  # A mode that this decoder does not allow. The subject says why.


class Omission(msgspec.Struct, frozen=True, gc=False):
    """A size or a mode that a result does not cover."""

    subject: str
    reason: OmissionReason


class InputCoverage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The inputs on which a model ran. See docs/reference/records.md."""

    shapes: dict[str, tuple[int | str, ...]] = {}  # By input, with names for dynamic dimensions.
    sizes: tuple[dict[str, int], ...] = ()  # Of those dimensions, for each data set.
    ranges: dict[str, tuple[int | float, int | float]] = {}  # Of the values, by input.
    omissions: tuple[Omission, ...] = ()
    modes: tuple[str, ...] = ()  # For each data set, the name of its sequence of calls, or "".

    def list_descriptions(self) -> list[str]:
        """Return the sizes of each data set, as in "batch=2 length=7"."""
        return [" ".join(f"{name}={n}" for name, n in sizes.items()) for sizes in self.sizes]

    def omit_data_sets(self, indices: list[int], reason: OmissionReason) -> InputCoverage:
        """Return the coverage without the data sets at `indices`, which become omissions."""
        descriptions = self.list_descriptions()
        omissions = (Omission(descriptions[index], reason) for index in indices)
        return msgspec.structs.replace(
            self,
            sizes=tuple(sizes for index, sizes in enumerate(self.sizes) if index not in indices),
            modes=tuple(mode for index, mode in enumerate(self.modes) if index not in indices),
            omissions=(*self.omissions, *(item for item in omissions if item.subject)),
        )


class ModelNotes(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The details that the model report shows for one of the user's models."""

    family: str = ""
    size: int = 0
    checker: str = ""  # The ONNX checker's error message, if any.
    generated: str = ""  # How its inputs were generated, if they were.
    kept: str = ""  # The directory that holds those inputs, if it failed on them.
    coverage: InputCoverage | None = None


def get_short_name(case_id: str, suite: str) -> str:
    """Return `case_id` without the prefix of `suite`. The id of a user's model has none."""
    return case_id if suite == MODELS_SUITE else case_id.removeprefix(f"{suite}/")


class Case(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A test case: its identity, how to run and compare it, and the source of its data."""

    id: str
    suite: str
    metadata: ModelMetadata = ModelMetadata()
    rtol: float = DEFAULT_RTOL
    atol: float = DEFAULT_ATOL
    has_derived_tolerance: bool = False  # Whether simulated rounding replaces rtol and atol.
    precision: str = ""  # If data.json has one. The derived tolerance is then at least its own.
    outputs: dict[str, OutputRule] = {}  # By name. Other outputs use the fields above.
    allowance: Allowance | None = None
    fingerprint: str = ""  # Changes when the model, the data or the tolerance does.
    # For each file of an open model, its `get_file_version` before the fingerprint was computed.
    file_versions: dict[bytes, tuple[int, ...]] = {}
    source: PackedSource | FileSource | InMemorySource | None = None
    notes: ModelNotes | None = None
    error_message: str = ""  # Why the case cannot be run, if it is invalid.

    cost: Cost = Cost.NORMAL
    runs: int = 1  # More than one is for a large case, which then also gets several threads.
    is_repeated: bool = False  # Whether it is called several times even if `runs` is 1.
    needs_oracle: bool = False  # Its stored outputs are untrusted, so a baseline runs too.
    needs_metrics: bool = False  # Its times and errors are reported even when it passes.
    requires_verification: bool = False  # A release cannot be qualified unless it was compared.
    has_generated_inputs: bool = False  # They may be invalid for the model, and cause an error.
    has_input_ranges: bool = False  # Whether its owner has limited their values.
    shaped_names: tuple[str, ...] = ()  # The inputs and dimensions whose sizes its owner has set.
    has_valid_inputs: bool = False  # Whether the reference computes those on which it failed.

    @property
    def name(self) -> str:
        """The id without its suite prefix."""
        return get_short_name(self.id, self.suite)

    @property
    def has_output_overrides(self) -> bool:
        """Whether its data.json says how some output is to be compared."""
        return any(rule.overrides != OutputOverrides() for rule in self.outputs.values())

    def get_assumed_precision(self, output_name: str) -> str:
        """Return the precision whose errors an output is assumed to have if none are simulated."""
        rule = self.outputs.get(output_name, OutputRule())
        return self.precision or ("quantized" if rule.is_quantized else rule.precision)

    def count_runs(self, data_set_count: int) -> int:
        """Return the number of calls for each data set. Retained state shows from the second."""
        return 2 + (data_set_count == 1) if self.is_repeated and self.runs == 1 else self.runs

    @property
    def settings(self) -> dict[str, Any]:
        """The content of a data.json that reproduces its tolerances, allowance and run count."""
        tolerances = {} if self.has_derived_tolerance else {"rtol": self.rtol, "atol": self.atol}
        overrides = {
            name: rule.overrides
            for name, rule in self.outputs.items()
            if rule.overrides != OutputOverrides()
        }
        extras = {
            "precision": self.precision,
            "outputs": overrides,
            "allowance": self.allowance,
            "runs": self.runs > 1 and self.runs,
        }
        return dict(
            msgspec.to_builtins(tolerances | {key: value for key, value in extras.items() if value})
        )


class Corpus(msgspec.Struct, frozen=True):
    """The cases of one suite. Corpora with the same source hold the same cases."""

    source: str
    cases: list[Case]
