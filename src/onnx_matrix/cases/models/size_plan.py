"""Chooses the sizes of the dynamic dimensions in each generated data set, within a budget."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx_matrix.cases.case import Omission, OmissionReason
from onnx_matrix.cases.models.dimensions import Dimension, Role
from onnx_matrix.cases.models.size_solver import Sizes, SizeSolver

# For all additional data sets of a model, in the unit of `estimate_work`.
WORK_BUDGET = 1e10
# For the smallest long sequence, large batch and large image, even beyond the budget.
_MAX_ESSENTIAL_WORK = 2 * WORK_BUDGET
_MAX_LONG_DIMENSIONS = 3
_SIDE_ROLES = (Role.HEIGHT, Role.WIDTH)
# A dimension is reported as not covered unless it exceeds this size.
_MIN_LARGE_SIZES = {Role.BATCH: 16, Role.LENGTH: 64, Role.HEIGHT: 160, Role.WIDTH: 160}


class FixedSizes(NamedTuple):
    """Sizes that some models require in every data set. 0 leaves a size free."""

    height: int = 0  # Of an image. Text recognisers take only one.
    side: int = 0
    last_axis: int = 0  # Such as a window of audio.
    tokens: int = 0  # Every length but a cache's.
    has_equal_lengths: bool = False
    batch: int = 0


class _Target(NamedTuple):
    """The preferred sizes in one data set."""

    batch: int
    length: int
    side: int
    long_name: str = ""  # If set, only this dimension has `length`, and other lengths are short.
    range_ends: frozenset[Role] | None = None  # The roles whose requested ranges are at the top.


class _Goal(NamedTuple):
    """An additional data set, which takes the first of `alternatives` that is affordable."""

    alternatives: list[_Target]
    share: float  # Of the remaining budget. The last alternative may take all of that.
    is_essential: bool = False


# No size is 1, which broadcasts, and no two dimensions are equal, so swapped axes are detected.
# Sides are multiples of 32, which downsampling networks need.
_REQUIRED_TARGETS = [_Target(2, 7, 64), _Target(3, 12, 96), _Target(4, 21, 128)]
_SHORT_LENGTH = 3
_LONG_LENGTHS = (1025, 513, 257, 129, 65)
_LARGE_IMAGES = [_Target(1, _SHORT_LENGTH, side) for side in (640, 416, 320, 224)]
_LARGE_BATCHES = [
    *(_Target(batch, _SHORT_LENGTH, 64) for batch in (257, 129, 65, 33)),
    *(_Target(17, length, 64) for length in (_SHORT_LENGTH, 2)),
]
# Sizes at, above and below a multiple of the usual tile and vector widths, by decreasing work.
_TILE_TARGETS = [
    [_Target(*sizes) for sizes in alternatives]
    for alternatives in (
        [(32, 128, 64), (16, 64, 64), (8, 32, 64), (1, 64, 96), (1, 32, 96), (1, 16, 96)],
        [(17, 65, 65), (9, 33, 33), (1, 33, 33), (1, 17, 33)],
        [(15, 63, 63), (7, 31, 63), (1, 31, 63), (1, 15, 63)],
    )
]


class SizePlan(NamedTuple):
    """The sizes in each data set, by its seed, and the sizes that the plan leaves out."""

    sizes: dict[int, Sizes]
    omissions: list[Omission]


def plan_sizes(
    solver: SizeSolver, fixed: FixedSizes, estimate_work: Callable[[Sizes], float], has_tokens: bool
) -> SizePlan:
    """Return the required sizes, then those that fit WORK_BUDGET, and last those of 1.

    With `has_tokens`, the model gets a single token too.
    """

    def solve(target: _Target) -> Sizes:
        return solver.solve(
            lambda item: _get_preference(item, target, fixed, solver), target.long_name
        )

    free = [x for x in solver.list_free_dimensions() if not _get_fixed_size(x, fixed)]
    plan = dict(enumerate(map(solve, _list_required_targets(solver))))
    goals, budget = list(_iterate_goals(free)), WORK_BUDGET
    for seed, (alternatives, share, is_essential) in enumerate(goals, len(plan) + 2):
        last_max_work = _MAX_ESSENTIAL_WORK if is_essential else budget
        for target in alternatives:
            work = estimate_work(sizes := solve(target))
            if work <= (last_max_work if target is alternatives[-1] else budget * share):
                if sizes not in plan.values():
                    plan[seed], budget = sizes, budget - work
                break
    smallest = [_Target(1, 7, 64), _Target(1, 1, 64)][: 1 + has_tokens]
    for seed, sizes in enumerate(map(solve, smallest), len(_REQUIRED_TARGETS)):
        if sizes not in plan.values():
            plan[seed] = sizes
    return SizePlan(plan, list(_iterate_omissions(solver, free, plan)))


def _list_required_targets(solver: SizeSolver) -> list[_Target]:
    """Return the targets that a model must accept. They include both ends of each range."""
    first, second, third = _REQUIRED_TARGETS
    roles = {
        item.role for item in solver.dimensions if len(set(solver.bounds.get(item.name, ()))) == 2
    }
    if not roles:
        return _REQUIRED_TARGETS
    # The largest batch and the longest sequence together would multiply the work.
    return [
        first,
        second._replace(range_ends=frozenset([Role.BATCH]), length=_SHORT_LENGTH, side=64),
        third._replace(range_ends=frozenset(roles - {Role.BATCH}), batch=1),
    ]


def _iterate_goals(free: list[Dimension]) -> Iterator[_Goal]:
    """Yield a goal for each additional data set that the `free` dimensions allow."""
    roles = {item.role for item in free}
    lengths = [item.name for item in free if item.role in (Role.LENGTH, Role.CACHE_LENGTH)]
    for name in lengths[:_MAX_LONG_DIMENSIONS]:
        share = 0.6 / min(len(lengths), _MAX_LONG_DIMENSIONS)
        yield _Goal([_Target(1, length, 64, name) for length in _LONG_LENGTHS], share, True)
    if Role.BATCH in roles:
        yield _Goal(_LARGE_BATCHES, 0.4, True)
    if not roles.isdisjoint(_SIDE_ROLES):
        yield _Goal(_LARGE_IMAGES, 0.7, True)
    yield from (_Goal(alternatives, 0.4) for alternatives in _TILE_TARGETS if free)


def _get_fixed_size(dimension: Dimension, fixed: FixedSizes) -> int:
    """Return the size that `dimension` has in every data set, or 0 if it is free."""
    if dimension.role is Role.BATCH:
        return fixed.batch
    if dimension.role is Role.CHANNELS:
        return 3
    if dimension.role in _SIDE_ROLES and (fixed.side or fixed.height):
        return fixed.side or fixed.height * (dimension.role is Role.HEIGHT)
    if dimension.is_last_axis and fixed.last_axis:
        return fixed.last_axis
    return fixed.tokens * (dimension.role is Role.LENGTH)


def _get_preference(
    dimension: Dimension, target: _Target, fixed: FixedSizes, solver: SizeSolver
) -> tuple[int, int]:
    """Return the size that `target` prefers for `dimension`, and the step to a distinct one."""
    if target.range_ends is not None and (bounds := solver.bounds.get(dimension.name)):
        return bounds[dimension.role in target.range_ends], 0
    if size := _get_fixed_size(dimension, fixed):
        return size, 0
    if dimension.role is Role.BATCH:
        return target.batch, 2 * (target.batch > 1)
    if dimension.role in _SIDE_ROLES:
        return target.side, 32
    if dimension.role is Role.CACHE_LENGTH and target.length == 1:
        return _REQUIRED_TARGETS[1].length, 0
    if fixed.has_equal_lengths or target.length == 1 or dimension.name == target.long_name:
        return target.length, 0
    return _SHORT_LENGTH if target.long_name else target.length, 2


def _iterate_omissions(
    solver: SizeSolver, free: list[Dimension], plan: dict[int, Sizes]
) -> Iterator[Omission]:
    """Yield each of the `free` dimensions that stays small in `plan`, or reaches its limit."""
    for name, role, *_ in free:
        largest = max(sizes[name] for sizes in plan.values())
        if name in solver.bounds:
            continue
        longest_sets = [sizes for sizes in plan.values() if sizes[name] == largest]
        if role is Role.LENGTH and any(solver.max_length in x.values() for x in longest_sets):
            yield Omission(f"{name} above {largest}", OmissionReason.POSITION_TABLE)
        elif largest <= _MIN_LARGE_SIZES.get(role, 0):
            yield Omission(f"{name} above {largest}", OmissionReason.BUDGET)
