"""Generates seeded inputs for a model without stored data, designed to expose backend bugs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import onnx
import onnx.inliner

from onnx_matrix.cases.case import (
    REQUIRED_DATA_SET_COUNT,
    InputCoverage,
    Omission,
    OmissionReason,
)
from onnx_matrix.cases.content import BrokenCaseError, check_element_count
from onnx_matrix.cases.models.coverage import measure_ranges
from onnx_matrix.cases.models.dimensions import (
    DeclaredShape,
    Role,
    get_tensor_type,
    list_dimensions,
    read_declared_shape,
)
from onnx_matrix.cases.models.graph_index import GraphIndex
from onnx_matrix.cases.models.input_options import (
    Ranges,
    Shapes,
    resolve_size_bounds,
)
from onnx_matrix.cases.models.input_values import ValueStyle, generate_data_set
from onnx_matrix.cases.models.size_plan import FixedSizes, SizePlan, plan_sizes
from onnx_matrix.cases.models.size_relations import InferredShapes, find_relations, infer_shapes
from onnx_matrix.cases.models.size_solver import Sizes, SizeSolver
from onnx_matrix.cases.models.value_domains import find_max_length, find_value_domains
from onnx_matrix.cases.models.work import estimate_work
from onnx_matrix.protocol import wire
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.system.limits import MAX_RANK

# Larger inputs in an additional data set would cost more memory than the required sets do.
_MAX_ADDITIONAL_ELEMENTS = 1 << 21


class _InputStyle(NamedTuple):
    """One heuristic for choosing the sizes and values of inputs."""

    values: ValueStyle = ValueStyle()
    sizes: FixedSizes = FixedSizes()
    rank: int = 2  # Of each input that declares no shape.


_SIZE_STYLES = [
    _InputStyle(sizes=FixedSizes(has_equal_lengths=True)),
    _InputStyle(sizes=FixedSizes(tokens=1)),
    *(_InputStyle(ValueStyle("blocks"), FixedSizes(height=height), 4) for height in (48, 32)),
    *(_InputStyle(ValueStyle("blocks"), FixedSizes(side=side), 4) for side in (224, 640)),
    *(_InputStyle(ValueStyle("tones"), FixedSizes(last_axis=size)) for size in (512, 16000)),
]
# In the order in which they are tried.
_STYLES = [
    _InputStyle(),
    *(_InputStyle(rank=rank) for rank in (1, 3, 4, 0, 5)),
    *(_InputStyle(ValueStyle(floats)) for floats in ("blocks", "large", "pixels")),
    _InputStyle(ValueStyle(has_small_integers=True)),
    *_SIZE_STYLES,
    *(x._replace(sizes=x.sizes._replace(batch=1)) for x in (_InputStyle(), *_SIZE_STYLES)),
]


class InputCandidate(NamedTuple):
    """One alternative for the generated inputs of a model."""

    input_sets: list[list[Any]]
    description: str
    coverage: InputCoverage


class InputGenerator:
    """Generates the inputs of `model`, with the requested `shapes` and `ranges`."""

    def __init__(self, model: onnx.ModelProto, shapes: Shapes, ranges: Ranges) -> None:
        if model.functions:
            with suppress(RuntimeError, onnx.checker.ValidationError):  # Their opsets may differ.
                model = onnx.inliner.inline_local_functions(model)
        self._model, self._shapes, self._ranges = model, shapes, ranges
        self._inputs, self._index = get_required_inputs(model.graph), GraphIndex(model.graph)
        self._domains = find_value_domains(self._index)
        self._inferred_shapes: dict[tuple[DeclaredShape, ...], InferredShapes] = {}

    def iterate_candidates(self, skips_first: bool = False) -> Iterator[InputCandidate]:
        """Yield the default inputs, unless `skips_first`, and then those for a model that fails."""
        digests = set[bytes]()
        for style in _STYLES:
            if style.rank != 2 and style[:2] == _STYLES[0][:2] and not self._lacks_shapes():
                continue
            if style.sizes.batch and not self._has_dynamic_batch(style.rank):
                continue
            try:
                candidate = self._generate_candidate(style)
            except BrokenCaseError:
                if not digests:
                    raise
                continue
            digest = wire.hash_frame(None, candidate.input_sets).digest()
            if digest not in digests and (digests or not skips_first):
                yield candidate
            digests.add(digest)
            del candidate  # Free its inputs before the next are generated.

    def _lacks_shapes(self) -> bool:
        """Return whether some input has no rank."""
        return self._declare_shapes(0) != self._declare_shapes(1)

    def _has_dynamic_batch(self, default_rank: int) -> bool:
        """Return whether some input has a dynamic batch dimension."""
        dimensions = list_dimensions(self._declare_shapes(default_rank))
        return any(item.role is Role.BATCH for item in dimensions)

    def _generate_candidate(self, style: _InputStyle) -> InputCandidate:
        """Return the data sets of `style`. Raise BrokenCaseError if they exceed a limit."""
        declared = self._declare_shapes(style.rank)
        plan = self._plan_sizes(declared, style.sizes)
        shapes = {seed: _resolve_shapes(declared, sizes) for seed, sizes in plan.sizes.items()}
        for input_shapes in shapes.values():
            _check_limits(input_shapes)
        input_sets = [
            generate_data_set(
                self._inputs, [*items.values()], self._domains, self._ranges, seed, style.values
            )
            for seed, items in shapes.items()
        ]
        kind = "" if style.values.floats == "normal" else f" of {style.values.floats} values"
        summary = "; ".join(
            " ".join(map(str, list(dict.fromkeys(map(str, items.values())))[:3]))
            for items in shapes.values()
        )
        coverage = InputCoverage(
            shapes=declared,
            sizes=tuple(plan.sizes.values()),
            ranges=measure_ranges(self._inputs, input_sets[:REQUIRED_DATA_SET_COUNT]),
            omissions=(*plan.omissions, *self._iterate_omitted_draws()),
        )
        description = f"{len(input_sets)} seeded sets{kind}: {summary}" if self._inputs else ""
        return InputCandidate(input_sets, description, coverage)

    def _declare_shapes(self, default_rank: int) -> dict[str, DeclaredShape]:
        """Return each input's shape by name. One with no rank gets the requested or default one."""
        return {
            value.name: read_declared_shape(
                value,
                len(self._shapes.get(value.name, range(default_rank)))
                * bool(get_tensor_type(value).elem_type),
            )
            for value in self._inputs
        }

    def _plan_sizes(self, declared: dict[str, DeclaredShape], fixed: FixedSizes) -> SizePlan:
        """Return the sizes of each data set, for inputs of the `declared` shapes."""
        if not self._inputs:
            return SizePlan({0: {}}, [])
        if (key := tuple(declared.values())) not in self._inferred_shapes:
            self._inferred_shapes[key] = infer_shapes(self._model, declared)
        inferred = self._inferred_shapes[key]
        dimensions = list_dimensions(declared, is_audio=bool(fixed.last_axis))
        solver = SizeSolver(
            dimensions,
            find_relations(self._model, inferred, dimensions),
            resolve_size_bounds(self._inputs, declared, self._shapes),
            find_max_length(self._index),
        )
        roles = {item.name: item.role for item in solver.dimensions}

        def estimate_set_work(sizes: Sizes) -> float:
            shapes = _resolve_shapes(declared, sizes)
            if sum(map(math.prod, shapes.values())) > _MAX_ADDITIONAL_ELEMENTS:
                return math.inf
            batch, length = (
                max([1, *(sizes[x] for x in sizes if (roles[x] is Role.BATCH) == is_batch)])
                for is_batch in (True, False)
            )
            min_counts = {
                name: math.prod(
                    x if isinstance(x, int) else sizes.get(x or "", 1 if axis else batch)
                    for axis, x in enumerate(shape)
                )
                for name, shape in inferred.items()
            }
            return estimate_work(self._index, shapes, min_counts, batch, length)

        has_tokens = Role.CACHE_LENGTH in roles.values() or any(
            domain.index_range for domain in self._domains.values()
        )
        return plan_sizes(solver, fixed, estimate_set_work, has_tokens)

    def _iterate_omitted_draws(self) -> Iterator[Omission]:
        """Yield an omission for each input that scales a random draw, and is set to 0."""
        for name, domain in self._domains.items():
            if domain.noise_scales and name not in self._ranges:
                indices = sorted(domain.noise_scales) if self._index.shapes[name] else []
                yield Omission(f"{name}{indices or ''} other than 0", OmissionReason.RANDOM)


def _resolve_shapes(declared: dict[str, DeclaredShape], sizes: Sizes) -> dict[str, list[int]]:
    """Return the `declared` shapes with `sizes` in place of the names of dimensions."""
    return {
        name: [sizes[size] if isinstance(size, str) else size for size in shape]
        for name, shape in declared.items()
    }


def _check_limits(shapes: dict[str, list[int]]) -> None:
    """Raise BrokenCaseError if the `shapes` of one data set exceed a limit."""
    if any(len(shape) > MAX_RANK for shape in shapes.values()):
        raise BrokenCaseError(f"an input exceeds the limit of {MAX_RANK} dimensions")
    # numpy also refuses an empty array whose other dimensions are huge.
    check_element_count(sum(math.prod(filter(None, shape)) for shape in shapes.values()))
