"""A tree ensemble as arrays, evaluated for all rows and trees at once."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..conditions import leave_open, require
from ..simulation import ROUNDING_DEVIATION, Array, find_inexact
from ..tensor import Tensor, get_format
from .operands import FLOAT32, iterate_batches, to_matrix

# In the order of TreeEnsemble's enumeration.
MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
MEMBER_MODE = MODES.index("BRANCH_MEMBER")
# For each mode, whether it is true of a feature below, at and above the threshold.
_OUTCOMES = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool
)


class Aggregate(NamedTuple):
    """The combined votes for each row and target."""

    values: Array
    deviations: Array  # The standard deviation of a runtime's rounding error.
    has_votes: Array


@dataclass(eq=False)
class Forest:
    """Branches and votes. A reference to a node is a branch's index, or ~ of a leaf's index."""

    roots: Array
    # The next five have an element for each branch.
    features: Array
    modes: Array
    thresholds: Array
    is_missing_true: Array
    children: Array  # The references for false and for true.
    # The votes of leaf i are from `vote_offsets[i]` up to `vote_offsets[i + 1]`.
    vote_offsets: Array
    targets: Array
    weights: Array
    target_count: int
    members: Array = ()  # The sorted `make_pair_keys` of each set's branch index and values.

    def __post_init__(self) -> None:
        columns = (self.features, self.modes, self.thresholds, self.is_missing_true)
        require(all(column.shape == (len(self.children),) for column in columns))
        require(self.targets.shape == self.weights.shape == (self.vote_offsets[-1],))
        require(np.all((self.targets >= 0) & (self.targets < self.target_count)))
        require(np.all((self.modes >= 0) & (self.modes < len(MODES)) & (self.features >= 0)))

    def get_accumulator_dtype(self, input_dtype: Any) -> Any:
        """Return the dtype in which runtimes may sum the votes."""
        return input_dtype if input_dtype == self.weights.dtype == np.float64 else FLOAT32

    def aggregate_votes(self, x: Tensor, function: str) -> Aggregate:
        """Return the "SUM", "MIN" or "MAX" of the votes for each row of `x`."""
        x = to_matrix(x)
        require(self.features.max(initial=-1) < x.shape[1])
        accumulator_dtype = self.get_accumulator_dtype(x.dtype)
        row_size = len(self.roots) * int(np.diff(self.vote_offsets).max(initial=1))
        parts = []
        for rows in iterate_batches(x.shape[0], row_size):
            leaves = self._find_leaves(x[rows].array.astype(float))
            if not x.format.is_float and find_inexact(x.data[rows], 23).any():
                rounded_leaves = self._find_leaves(x.data[rows].astype(FLOAT32))
                reason = "ONNX does not say whether a tree rounds an integer feature to float32."
                if leave_open((leaves != rounded_leaves).any(), reason, 2) == 0:
                    leaves = rounded_leaves
            parts.append(self._combine_votes(leaves, function, accumulator_dtype))
        return Aggregate(*map(np.concatenate, zip(*parts, strict=True)))

    def _find_leaves(self, x: Array) -> Array:
        """Return the index of the leaf that each row of `x` reaches in each tree."""
        tree_count = len(self.roots)
        references = np.tile(self.roots, len(x))
        active, depth = np.flatnonzero(references >= 0), 0
        while active.size:
            depth += 1
            require(depth <= len(self.modes))  # Otherwise the branches form a cycle.
            branches = references[active]
            values = x[active // tree_count, self.features[branches]]
            references[active] = children = self.children[
                branches, self._test_branches(branches, values).view(np.uint8)
            ]
            active = active[children >= 0]
        return ~references.reshape(len(x), tree_count)

    def _test_branches(self, branches: Array, values: Array) -> Array:
        """Return whether each of `branches` is true of its feature in `values`."""
        modes, thresholds = self.modes[branches], self.thresholds[branches]
        outcomes = _OUTCOMES[modes, (values >= thresholds).view(np.uint8) + (values > thresholds)]
        if (is_unordered := np.isnan(thresholds)).any():
            outcomes[is_unordered] = modes[is_unordered] == MODES.index("BRANCH_NEQ")
        if len(self.members):
            is_set = modes == MEMBER_MODE
            keys = make_pair_keys(branches[is_set], values[is_set])
            outcomes[is_set] = (
                self.members.take(self.members.searchsorted(keys), mode="clip") == keys
            )
        is_missing = np.isnan(values)
        outcomes[is_missing] = self.is_missing_true[branches[is_missing]]
        return outcomes

    def _combine_votes(self, leaves: Array, function: str, accumulator_dtype: Any) -> Aggregate:
        """Return the `function` of the votes of each row of `leaves`."""
        shape = (len(leaves), self.target_count)
        starts = self.vote_offsets[leaves]
        counts = self.vote_offsets[leaves + 1] - starts
        shifts = starts.ravel() - (counts.cumsum() - counts.ravel())
        votes = shifts.repeat(counts.ravel()) + np.arange(counts.sum())
        cells = (np.arange(shape[0]) * shape[1]).repeat(counts.sum(1)) + self.targets[votes]
        weights = self.weights[votes].astype(float)

        def sum_cells(terms: Array) -> Array:
            """Return for each row and target the sum of `terms`, of which each vote has one."""
            return np.bincount(cells, terms, shape[0] * shape[1]).reshape(shape).astype(float)

        has_votes = sum_cells(None) > 0
        if function != "SUM":
            extrema = np.full(shape, np.nan)
            (np.fmin if function == "MIN" else np.fmax).at(extrema.reshape(-1), cells, weights)
            return Aggregate(np.where(has_votes, extrema, 0), np.zeros(shape), has_votes)
        sums, term_counts = sum_cells(weights), sum_cells(weights != 0)
        number_format = get_format(accumulator_dtype)
        # No order of summation rounds if each term is a multiple of the largest possible sum's ulp.
        exponents = np.frexp(sum_cells(np.abs(weights)))[1].ravel()
        multiples = np.ldexp(weights * number_format.max_exact_integer, -exponents[cells])
        is_rounded = (sum_cells(multiples != np.rint(multiples)) > 0) & (term_counts > 1)
        # Each partial sum is rounded, and in the same direction for each of a run of equal terms.
        partial_sums = np.sqrt((np.square(sums) + sum_cells(np.square(weights))) / 2)
        deviations = number_format.simulated_roundoff * np.hypot(
            ROUNDING_DEVIATION * np.sqrt(term_counts) * partial_sums,
            sum_cells(self._is_weight_repeated[votes]) / 8 * sums,
        )
        return Aggregate(sums, np.where(is_rounded & np.isfinite(sums), deviations, 0), has_votes)

    @functools.cached_property
    def _is_weight_repeated(self) -> Array:
        """Whether each vote's weight is frequent, like that of a random forest's pure leaves."""
        _, indices, counts = np.unique(self.weights, return_inverse=True, return_counts=True)
        is_frequent = counts[indices] > max(1, len(self.roots) / self.target_count / 4)
        return is_frequent & (self.weights != 0)


def make_pair_keys(first: Array, second: Array) -> Array:
    """Return each pair of `first` and `second` as a complex number, which sorts like the pair."""
    keys = first.astype(complex)
    keys.imag = second
    return keys
