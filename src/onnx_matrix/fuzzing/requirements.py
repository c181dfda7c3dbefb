"""What a shrunk failure needs, and whether two failures need the same."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from onnx_matrix.fuzzing.naming import Diagnosis, get_family, list_mentioned_ops, list_needed_ops
from onnx_matrix.fuzzing.traits import THREE_DIMENSIONS, Ablation, Trait, TraitKind
from onnx_matrix.records.result import Outcome
from onnx_matrix.reduction.lossy import LossyRewrite

# Each of these may select other code in a runtime, so two failures must agree on all of them.
_DECISIVE_KINDS = (TraitKind.ATTRIBUTE, TraitKind.INPUT, TraitKind.TYPE, TraitKind.VALUES)


class Requirements(NamedTuple):
    """The part of a `Diagnosis` by which failures are matched. It holds no graph."""

    optimizer: str
    lossy: LossyRewrite
    is_error: bool
    ops: list[str]  # Those that it needs.
    families: dict[str, str]
    mentioned_ops: list[str]  # Those that its message names.
    ablation: Ablation

    @classmethod
    def from_diagnosis(cls, diagnosis: Diagnosis) -> Self:
        return cls(
            diagnosis.optimizer,
            diagnosis.bisection.lossy,
            diagnosis.result.outcome is Outcome.ERROR,
            list_needed_ops(diagnosis.graph_case),
            diagnosis.families,
            list_mentioned_ops(diagnosis.result),
            diagnosis.ablation,
        )

    def get_required_ops(self) -> set[str]:
        """Return the operators or families that another case must have to share the cause."""
        return set() if self.is_error and self.optimizer else self._generalize_ops(self.ops)

    def get_required_traits(self, may_be_masked: bool = False) -> set[Trait]:
        """Return the traits that another failure must have to share the cause.

        With `may_be_masked`, a variant that still fails proves nothing: a new bug may fail it.
        """
        ablation = self.ablation
        if self.is_error:  # The message stands for the others.
            return {x for x in ablation.needed if x.kind in (*_DECISIVE_KINDS, TraitKind.SHAPE)}
        undecided = ablation.present if may_be_masked else ablation.untested
        return {
            *ablation.needed,
            *(x for x in undecided if x.kind in _DECISIVE_KINDS),
            # Runtimes have other kernels for three spatial axes, which may have another bug.
            *(x for x in ablation.present if x.label == THREE_DIMENSIONS),
        }

    def has_same_cause(self, known: Requirements) -> bool:
        """Return whether this failure and `known` need the same optimiser, operators and traits."""
        if ops := self.get_required_ops():
            has_same_ops = ops in (
                known._generalize_ops(known.ops),
                self._generalize_ops(known.ops),
            )
        else:  # One optimiser has a rule for each kind of operator, and all give the same message.
            families, known_families = ({*map(get_family, x.mentioned_ops)} for x in (self, known))
            has_same_ops = families == known_families
        # To mask a trait that `known` needs, a new bug would have to need all its other ones too.
        causes = {x for x in known.ablation.needed if x.kind in _DECISIVE_KINDS}
        may_be_masked = not (causes and includes_traits(self.ablation.needed, causes))
        return (
            (self.optimizer, self.lossy) == (known.optimizer, known.lossy)
            and has_same_ops
            and includes_traits(known.ablation.present, self.get_required_traits())
            and includes_traits(self.ablation.present, known.get_required_traits(may_be_masked))
        )

    def _generalize_ops(self, ops: Iterable[str]) -> set[str]:
        """Return `ops`, each replaced by its family if this failure is the whole family's."""
        return {self.families.get(op, op) for op in ops}


def includes_traits(present: Iterable[Trait], required: Iterable[Trait]) -> bool:
    """Return whether each of `required` is `present`, on any operator of the same family."""
    keys = {(x.label, get_family(x.op)) for x in present}
    return all((x.label, get_family(x.op)) in keys for x in required)
