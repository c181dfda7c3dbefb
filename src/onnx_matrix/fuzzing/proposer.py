"""Chooses each next graph: a new one, a mutant from the corpus, or one from a user's model."""

import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from random import Random

from onnx_matrix.fuzzing.corpus import Corpus, Entry
from onnx_matrix.fuzzing.mutation import mutate_graph_case
from onnx_matrix.fuzzing.proposal import (
    BOUNDING_EVALUATOR,
    Proposal,
    get_opset_kernel,
    list_kernels,
)
from onnx_matrix.fuzzing.seeds import Seed
from onnx_matrix.fuzzing.steps import Origin, StepChooser
from onnx_matrix.generation.builder import Kernel
from onnx_matrix.generation.graphs import find_opsets, generate_graph_case
from onnx_matrix.reduction.evaluators import Evaluator

# New graphs find the most at first, so the share of mutants is half its limit only after this many.
_MAX_MUTANT_FRACTION, _RAMP_LENGTH = 0.5, 20_000
_RAMP_LENGTH_WITH_SEEDS = 500
_MUTANTS_PER_TURN, _MAX_SKIPPED_TURNS = 4, 20
# A seed with more elements than this takes its turn so rarely that it costs no more on average.
_MAX_ELEMENTS_PER_TURN = 20_000
_SIMULATION_COST_FACTOR = 4


class Proposer:
    """Proposes graphs that have one of any `ops`, and only any `allowed_ops`.

    With `seeds`, every graph descends from one of those. While `corpus` is empty, as it stays in a
    blind search, no other graph is mutated. `steps` guides new graphs, unless operators are named.
    """

    def __init__(
        self,
        random: Random,
        corpus: Corpus,
        steps: StepChooser | None,
        unsupported: Container[Kernel],
        ops: Sequence[str],
        allowed_ops: Collection[str] | None,
        seeds: Sequence[Seed],
    ) -> None:
        self._random, self._corpus, self._unsupported = random, corpus, unsupported
        self._ops, self._allowed_ops, self._opsets = ops, allowed_ops, find_opsets(ops)
        self._steps = None if ops or allowed_ops else steps
        self._count, self._has_seeds = 0, bool(seeds)
        self._turns = self._iterate_turns(random.sample(seeds, len(seeds)))
        self._turn: Iterator[Proposal | None] = iter(())

    def propose_graph(self) -> Proposal | None:
        """Return the next graph, or None if this attempt gives none."""
        self._count += 1
        ramp_length = _RAMP_LENGTH_WITH_SEEDS if self._has_seeds else _RAMP_LENGTH
        mutant_fraction = _MAX_MUTANT_FRACTION * self._count / (self._count + ramp_length)
        if self._corpus and self._random.random() < mutant_fraction:
            proposal = self._mutate_entry(*self._corpus.draw_entry())
        elif not self._has_seeds:
            return self._generate_graph()
        else:
            proposal = self._continue_turn()
        return proposal if proposal and self._is_eligible(proposal) else None

    def _generate_graph(self) -> Proposal | None:
        """Return a new random graph."""
        opset = self._random.choice(self._opsets)
        if (opset_kernel := get_opset_kernel(opset)) in self._unsupported:
            return None
        ops = self._ops or list(self._allowed_ops or ())
        origins: dict[str, Origin] = {}
        if self._steps:
            self._steps.origins = origins
        choose_step = self._steps.draw_step if self._steps else None
        generated = generate_graph_case(self._random, opset, self._unsupported, ops, choose_step)
        return generated and Proposal(generated[0], [opset_kernel, *generated[1]], steps=origins)

    def _mutate_entry(
        self, target: str, entry: Entry, evaluator: Evaluator = BOUNDING_EVALUATOR
    ) -> Proposal | None:
        """Return a mutant of `entry`, whose graph `evaluator` has evaluated."""
        graph_case = entry.graph_case
        draw_donor = self._corpus.draw_donor if self._corpus else lambda: graph_case
        exact_evaluator = None if evaluator is BOUNDING_EVALUATOR else evaluator
        mutant = mutate_graph_case(
            self._random, graph_case, entry.focus, self._unsupported, draw_donor, exact_evaluator
        )
        if not mutant:
            return None
        graph_case, names = mutant
        return Proposal(graph_case, list_kernels(graph_case), evaluator, target, entry.model, names)

    def _continue_turn(self) -> Proposal | None:
        """Return the next graph of the current seed, or else of the next one that has any."""
        for _ in range(_MAX_SKIPPED_TURNS):
            for proposal in self._turn:
                return proposal
            self._turn = next(self._turns)
        return None

    def _iterate_turns(self, seeds: list[Seed]) -> Iterator[Iterator[Proposal | None]]:
        """Yield the turns of `seeds` forever. The first pass adds a cropped copy of each."""
        started: set[int] = set()

        def add_cropped(seed: Seed) -> Iterator[Proposal | None]:
            if cropped := seed.crop_axes():
                seeds.append(cropped)
                yield from self._take_turn(cropped, len(seeds) - 1, started)

        for pass_index in itertools.count():
            for index, seed in enumerate(seeds[:]):
                if not pass_index:
                    yield add_cropped(seed)
                yield self._take_turn(seed, index, started)

    def _take_turn(self, seed: Seed, index: int, started: set[int]) -> Iterator[Proposal | None]:
        """Yield `seed` itself unless its `index` is in `started`, and then some of its mutants."""
        is_due = self._random.random() * seed.element_count < _MAX_ELEMENTS_PER_TURN
        if not is_due or not (evaluated := seed.evaluate_graph()):
            return
        graph_case, evaluator = evaluated
        if index not in started:
            started.add(index)
            yield Proposal(graph_case, list_kernels(graph_case), evaluator, model=seed.model)
        cost_factor = 1 if evaluator is BOUNDING_EVALUATOR else _SIMULATION_COST_FACTOR
        for _ in range(_MUTANTS_PER_TURN // cost_factor):
            yield self._mutate_entry("", Entry(graph_case, (), seed.model), evaluator)

    def _is_eligible(self, proposal: Proposal) -> bool:
        """Return whether `proposal` has a requested operator, and the backend may support it."""
        graph_case = proposal.graph_case
        if self._ops and not any(node.qualified_op in self._ops for node in graph_case.nodes):
            return False
        if self._allowed_ops is not None and not all(
            node.qualified_op in self._allowed_ops for node in graph_case.graph.iterate_nodes()
        ):
            return False
        return not any(kernel in self._unsupported for kernel in proposal.kernels)
