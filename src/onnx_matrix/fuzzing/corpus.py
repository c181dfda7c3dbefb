"""The graphs that reached something new, and the choice of which to mutate next."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from onnx_matrix.generation.graph_case import GraphCase

_MAX_ENTRIES_PER_TARGET = 24
_OPTIMIZER_WEIGHT = 6  # A rewrite has conditions on several nodes, and so more ways to be wrong.
_DIFFERENCE_WEIGHT = 30


class Entry(NamedTuple):
    """A graph to mutate, and the outputs of those of its nodes that reached something new."""

    graph_case: GraphCase
    focus: Sequence[str]
    model: str = ""  # The user's model that it descends from, if any.


@dataclass
class Target:
    """An operator or an optimiser, with the graphs that exercise it."""

    is_optimizer: bool
    entries: list[Entry] = field(default_factory=list)
    features: set[Hashable] = field(default_factory=set)
    draw_count: int = 0
    reward: int = 0  # For its mutants that reached something new.
    # Of its graphs that also ran on the baseline, and of those that were treated differently.
    compared_count: int = 0
    different_count: int = 0

    @property
    def priority(self) -> float:
        """Its share of the budget: high if little was tried, or if that was productive."""
        productivity = (self.reward + 4) / (self.draw_count + 8)
        weight = _OPTIMIZER_WEIGHT if self.is_optimizer else 1
        return weight * productivity * self.difference_factor

    @property
    def difference_factor(self) -> float:
        """A factor from 1 up, which grows with how often the baseline treats it differently."""
        return 1 + _DIFFERENCE_WEIGHT * (self.different_count / (self.compared_count + 2)) ** 2


class Corpus:
    """Targets by name. Its choices depend only on `random` and on the calls so far."""

    def __init__(self, random: Random) -> None:
        self._random, self._targets = random, dict[str, Target]()
        self._names: list[str] = []
        self._cumulative_priorities: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._names)

    def add_features(self, name: str, features: Iterable[Hashable], is_optimizer: bool) -> bool:
        """Add `features` to the target `name`, and return whether one of them is new."""
        if not (target := self._targets.get(name)):
            target = self._targets[name] = Target(is_optimizer)
        count = len(target.features)
        target.features.update(features)
        return len(target.features) > count

    def add_entry(self, name: str, entry: Entry) -> None:
        """Add `entry` to the target `name`. If that is full, it replaces a random one."""
        entries = self._targets[name].entries
        if len(entries) < _MAX_ENTRIES_PER_TARGET:
            entries.append(entry)
        else:
            entries[self._random.randrange(len(entries))] = entry

    def reward_novelty(self, name: str) -> None:
        """Record that a mutant of the target `name` has reached something new."""
        self._targets[name].reward += 1

    def is_optimizer(self, name: str) -> bool:
        """Return whether `name` is the target of an optimiser."""
        return name in self._targets and self._targets[name].is_optimizer

    def get_difference_factor(self, name: str) -> float:
        """Return the `difference_factor` of the target `name`, or 1 if it does not exist."""
        return self._targets[name].difference_factor if name in self._targets else 1

    def record_comparison(self, name: str, is_different: bool) -> None:
        """Record whether the baseline treats a graph of the target `name` differently."""
        if target := self._targets.get(name):
            target.compared_count += 1
            target.different_count += is_different

    def update_priorities(self) -> None:
        """Make `draw_entry` follow everything that has been recorded."""
        self._names = [name for name, target in self._targets.items() if target.entries]
        priorities = (self._targets[name].priority for name in self._names)
        self._cumulative_priorities = list(itertools.accumulate(priorities))

    def draw_entry(self) -> tuple[str, Entry]:
        """Return the name of a target, by its priority, and one of its entries."""
        (name,) = self._random.choices(self._names, cum_weights=self._cumulative_priorities)
        self._targets[name].draw_count += 1
        return name, self._random.choice(self._targets[name].entries)

    def draw_donor(self) -> GraphCase:
        """Return a graph of any target."""
        entries = self._targets[self._random.choice(self._names)].entries
        return self._random.choice(entries).graph_case
