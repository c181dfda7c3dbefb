"""Gives each dynamic dimension a size, near a preferred one, that satisfies all relations."""

import itertools
from collections.abc import Callable, Mapping

from onnx_matrix.cases.models.dimensions import Dimension, Role
from onnx_matrix.cases.models.size_relations import Relation

type Sizes = dict[str, int]  # By the name of a dimension.
# Returns a dimension's preferred size, and the step to the next one if another dimension has it.
type SizePreference = Callable[[Dimension], tuple[int, int]]


class SizeSolver:
    """Solves `relations` for `dimensions`.

    `bounds` has the inclusive range that the user requested for some of them, by name. No length
    exceeds `max_length`, unless it is requested.
    """

    def __init__(
        self,
        dimensions: list[Dimension],
        relations: list[Relation],
        bounds: Mapping[str, tuple[int, int]],
        max_length: int | None,
    ) -> None:
        self.dimensions, self.bounds, self.max_length = dimensions, bounds, max_length
        self._relations = relations
        totals = {item.total for item in relations if len(item.terms) > 1}
        self._totals = self._add_equal_names(totals)
        self._limited_names = self._add_equal_names(
            {item.name for item in dimensions if item.role in (Role.LENGTH, Role.CACHE_LENGTH)}
        )

    def solve(self, get_preference: SizePreference, first_name: str = "") -> Sizes:
        """Return the size of each dimension. `first_name` is chosen right after those requested."""
        sizes = {name: low for name, (low, high) in self.bounds.items() if low == high}
        self._propagate(sizes)
        for dimension in sorted(
            self.dimensions,
            key=lambda item: (
                item.name not in self.bounds,
                item.name != first_name,
                item.name in self._totals,
                item.role is Role.CACHE_LENGTH,
            ),
        ):
            if dimension.name not in sizes:
                sizes[dimension.name] = self._choose_size(dimension, get_preference, sizes)
                self._propagate(sizes)
        return {item.name: sizes[item.name] for item in self.dimensions}

    def list_free_dimensions(self) -> list[Dimension]:
        """Return the dimensions whose sizes can be chosen, and which determine all others."""
        free_dimensions = []

        def record_dimension(dimension: Dimension) -> tuple[int, int]:
            free_dimensions.append(dimension)
            return 2, 1

        self.solve(record_dimension)
        return free_dimensions

    def _choose_size(
        self, dimension: Dimension, get_preference: SizePreference, sizes: Sizes
    ) -> int:
        """Return the size of `dimension`, which the known `sizes` do not determine."""
        bounds = self.bounds.get(dimension.name)
        for other in self.dimensions if dimension.unnamed_axis is not None else ():
            is_peer = other.unnamed_axis == dimension.unnamed_axis and other.name in sizes
            if is_peer and not bounds and not self._is_fixed_by_graph(other.name):
                return sizes[other.name]
        size, step = get_preference(dimension)
        if step:
            used_sizes = {sizes.get(item.name) for item in self.dimensions}
            size = next(n for n in itertools.count(size, step) if n not in used_sizes)
        if bounds:
            low, high = bounds
            return size if low <= size <= high else low + (size - 1) % (high - low + 1)
        return max(1, min([size, *self._list_upper_bounds(dimension.name, sizes)]))

    def _is_fixed_by_graph(self, name: str) -> bool:
        """Return whether the relations alone determine the dimension `name`."""
        sizes: Sizes = {}
        self._propagate(sizes)
        return name in sizes

    def _list_upper_bounds(self, name: str, sizes: Sizes) -> list[int]:
        """Return the sizes above which `name` would exceed a limit, alone or as part of a sum."""
        limits = dict.fromkeys(self._limited_names if self.max_length else (), self.max_length or 0)
        limits |= sizes
        names, upper_bounds = (
            self._add_equal_names({name}),
            [limits[name]] if name in limits else [],
        )
        for total, terms in self._relations:
            count = sum(term in names for term in terms)
            if count and len(terms) > 1 and total in limits:
                others = (
                    x if isinstance(x, int) else sizes.get(x, 1) for x in terms if x not in names
                )
                upper_bounds.append((limits[total] - sum(others)) // count)
        return upper_bounds

    def _add_equal_names(self, names: set[str]) -> set[str]:
        """Return `names`, and the names that the relations make equal to one of them."""
        pairs = [
            {total, terms[0]}
            for total, terms in self._relations
            if len(terms) == 1 and isinstance(terms[0], str)
        ]
        while added := {name for pair in pairs if pair & names for name in pair} - names:
            names = names | added
        return names

    def _propagate(self, sizes: Sizes) -> None:
        """Add to `sizes` each one that follows from them and from a relation."""
        is_changed = True
        while is_changed:
            is_changed = False
            for total, terms in self._relations:
                unknown = [x for x in terms if isinstance(x, str) and x not in sizes]
                known_sum = sum(x if isinstance(x, int) else sizes.get(x, 0) for x in terms)
                if total not in sizes and not unknown:
                    sizes[total] = max(0, known_sum)
                elif total in sizes and len(set(unknown)) == 1:
                    sizes[unknown[0]] = max(0, (sizes[total] - known_sum) // len(unknown))
                else:
                    continue
                is_changed = True
                break  # An earlier relation takes precedence.
