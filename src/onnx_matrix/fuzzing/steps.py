"""Chooses the steps of new graphs and their variations, favouring those that still yield something.

An option is weighted by its novelty, which is the recent rate at which it gave nodes new features,
and by its findings, whose credit decays while it is used without a further one.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_matrix.generation.builder import Builder
from onnx_matrix.generation.composition import Step
from onnx_matrix.generation.graphs import ALL_PATTERNS, OPSETS, WEIGHTED_OPS
from onnx_matrix.generation.registry import OPERATOR_GENERATORS
from onnx_matrix.generation.variations import DTYPE_VARIATIONS, VARIATIONS, Variation
from onnx_matrix.reference.registry import get_schema

type StepKey = str | Step  # An operator's name, or a pattern.
_PATTERN_SHARE = 0.3  # As in a blind search.
_INITIAL_NOVELTY, _NOVELTY_DECAY, _MIN_WEIGHT = 4, 0.85, 0.2
_VARIATION_NOVELTY_DECAY = 0.5  # Each pair of a step and a variation has far fewer uses.
_VARIATION_COUNTS = (0, 0, 1, 1, 1, 1, 2, 2)
# The share of the steps that are drawn for their findings is half its limit at this much credit.
_MAX_FINDING_SHARE, _HALF_SHARE_CREDIT = 0.4, 15
_DUPLICATE_PENALTY = 15
_VARIATION_PRIOR_FINDINGS = 6
_CREDIT_USE_COUNT = 40  # The credit of an early finding is halved after this many further uses.


class Origin(NamedTuple):
    """The step that added a node, and the variations with which it did so."""

    key: StepKey
    variations: tuple[Variation, ...] = ()


@dataclass
class _History:
    """What one step, one variation or one pair of them has yielded."""

    novelty: float = _INITIAL_NOVELTY  # A moving average of the new features of each use.
    use_count: int = 0
    finding_count: float = 0
    duplicate_count: float = 0  # Of its uses in graphs that failed for a cause that was found.
    last_finding_use: int = 0

    @property
    def novelty_weight(self) -> float:
        return _MIN_WEIGHT + math.sqrt(self.novelty)

    @property
    def credit(self) -> float:
        """`finding_count`, reduced by the uses since the last finding."""
        fraction = (self.last_finding_use + _CREDIT_USE_COUNT) / (
            self.use_count + _CREDIT_USE_COUNT
        )
        return self.finding_count * fraction

    @property
    def duplicate_factor(self) -> float:
        """A factor up to 1 that avoids duplicates, each of which hides the rest of its graph."""
        return 1 / (1 + _DUPLICATE_PENALTY * self.duplicate_count / (self.use_count + 2))

    def record_use(self, decay: float) -> None:
        self.use_count += 1
        self.novelty *= decay


@dataclass
class _StepHistory(_History):
    """The history of a step, with that of each variation that applies to it."""

    prior: float = 0
    features: set[Hashable] = field(default_factory=set)
    value_count: int = 0  # Of the values that its uses created, which stands for their cost.
    variations: dict[Variation, _History] = field(default_factory=dict)

    @property
    def mean_cost(self) -> float:
        return 2 + self.value_count / (self.use_count + 1)


class StepChooser:
    """Draws steps, and notes in `origins` which one made each value of the current graph."""

    def __init__(self) -> None:
        self._histories = defaultdict[StepKey, _StepHistory](_StepHistory)
        for pattern in ALL_PATTERNS:
            self._histories[pattern].prior += _PATTERN_SHARE / len(ALL_PATTERNS)
        for op in WEIGHTED_OPS:
            self._histories[op].prior += (1 - _PATTERN_SHARE) / len(WEIGHTED_OPS)
        for key, history in self._histories.items():
            history.variations = {item: _History() for item in _list_variations(key)}
        self._keys = list(self._histories)
        self._variation_histories = {item: _History() for item in VARIATIONS}
        # These take effect only in `update_weights`, whatever the size of a batch.
        self._pending_findings: list[Collection[Origin]] = []
        self._pending_duplicates: list[Collection[Origin]] = []
        self.origins: dict[str, Origin] = {}
        self.update_weights(lambda _: 1)

    def draw_step(self, builder: Builder) -> Step:
        """Return a function that adds an operator or a pattern, with up to two variations."""
        (key,) = builder.random.choices(self._keys, cum_weights=self._cumulative_weights)
        history = self._histories[key]
        history.record_use(_NOVELTY_DECAY)
        origin = Origin(key, self._draw_variations(builder, history))

        def add_step(step_builder: Builder) -> None:
            start, value_count = len(step_builder.nodes), len(step_builder.values)
            try:
                if isinstance(key, str):
                    OPERATOR_GENERATORS[key](step_builder, key)
                else:
                    key(step_builder)
            finally:
                history.value_count += len(step_builder.values) - value_count
            self.origins.update((node.outputs[0], origin) for node in step_builder.nodes[start:])

        def add_varied_step(step_builder: Builder) -> None:
            start, step = len(step_builder.nodes), add_step
            for variation in origin.variations:
                step = functools.partial(_apply_variation, variation, step)
            step(step_builder)
            self.origins.update((node.outputs[0], origin) for node in step_builder.nodes[start:])

        return add_varied_step

    def record_features(
        self, origin: Origin, features: Iterable[Hashable], node_count: int
    ) -> None:
        """Record the `features` of the `node_count` nodes that one use of `origin` has added."""
        history = self._histories[origin.key]
        old_count = len(history.features)
        history.features.update(features)
        # A step with many nodes also costs more.
        novelty = (len(history.features) - old_count) / node_count
        history.novelty += (1 - _NOVELTY_DECAY) * novelty
        for variation in origin.variations:
            history.variations[variation].novelty += (1 - _VARIATION_NOVELTY_DECAY) * novelty

    def record_finding(self, origins: Collection[Origin]) -> None:
        """Record that a finding with a new cause needs a node of each of `origins`."""
        self._pending_findings.append(origins)

    def record_duplicate(self, origins: Collection[Origin]) -> None:
        """Record that a node of one of `origins` made a graph fail for a cause that was found."""
        self._pending_duplicates.append(origins)

    def update_weights(self, get_factor: Callable[[str], float]) -> None:
        """Make `draw_step` follow what was recorded. `get_factor` scales an operator's weight."""
        for origins in self._pending_findings:
            for item in self._iterate_histories(origins):
                item.finding_count += 1 / len(origins)
                item.last_finding_use = item.use_count
        for origins in self._pending_duplicates:
            for item in self._iterate_histories(origins):
                item.duplicate_count += 1 / len(origins)
        self._pending_findings, self._pending_duplicates = [], []
        self._update_step_weights(get_factor)
        histories = self._variation_histories
        use_count = sum(item.use_count for item in histories.values())
        rate = sum(item.finding_count for item in histories.values()) / (use_count + 1)
        # Each has the ratio of a variation's findings to those of an average one, with a prior.
        self._variation_factors = {
            variation: VARIATIONS[variation]
            * (item.finding_count + _VARIATION_PRIOR_FINDINGS)
            / (rate * item.use_count + _VARIATION_PRIOR_FINDINGS)
            for variation, item in histories.items()
        }

    def _iterate_histories(self, origins: Iterable[Origin]) -> Iterator[_History]:
        """Yield the history of each step and variation in `origins`, and of each of their pairs."""
        for key, variations in origins:
            yield (history := self._histories[key])
            for variation in variations:
                yield from (history.variations[variation], self._variation_histories[variation])

    def _update_step_weights(self, get_factor: Callable[[str], float]) -> None:
        """Divide the draws of steps between novelty and findings, each for its cost."""
        histories = self._histories.values()
        factors = [x.duplicate_factor / math.sqrt(x.mean_cost) for x in histories]
        by_novelty = [
            x.prior * x.novelty_weight * y for x, y in zip(histories, factors, strict=True)
        ]
        by_findings = [x.credit * y for x, y in zip(histories, factors, strict=True)]
        credit = sum(x.credit for x in histories)
        share = _MAX_FINDING_SHARE * credit / (credit + _HALF_SHARE_CREDIT)
        scale = share and share / (1 - share) * sum(by_novelty) / sum(by_findings)
        weights = (
            (novelty + scale * findings) * (get_factor(key) if isinstance(key, str) else 1)
            for key, novelty, findings in zip(self._keys, by_novelty, by_findings, strict=True)
        )
        self._cumulative_weights = list(itertools.accumulate(weights))

    def _draw_variations(self, builder: Builder, history: _StepHistory) -> tuple[Variation, ...]:
        """Return distinct variations for the step of `history`, and record their use."""
        if not (count := builder.choose(*_VARIATION_COUNTS)):
            return ()
        weights = [
            self._variation_factors[variation] * item.novelty_weight * item.duplicate_factor
            for variation, item in history.variations.items()
        ]
        drawn = dict.fromkeys(builder.random.choices(list(history.variations), weights, k=count))
        for variation in drawn:
            history.variations[variation].record_use(_VARIATION_NOVELTY_DECAY)
            self._variation_histories[variation].use_count += 1
        return tuple(drawn)


def _apply_variation(variation: Variation, step: Step, builder: Builder) -> None:
    variation(builder, step)


def _list_variations(key: StepKey) -> list[Variation]:
    """Return VARIATIONS, but for those with dtypes that no input of the operator `key` takes."""
    if not isinstance(key, str):
        return list(VARIATIONS)
    schema = next(filter(None, (get_schema(key, opset) for opset in reversed(OPSETS))))
    dtypes = {dtype for formal in schema.inputs for dtype in formal.types}
    return [x for x in VARIATIONS if x not in DTYPE_VARIATIONS or dtypes & {*DTYPE_VARIATIONS[x]}]
