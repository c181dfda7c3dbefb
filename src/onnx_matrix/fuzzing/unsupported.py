"""Learns which kernels and opsets a backend refuses, so that few graphs are wasted on them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from random import Random
from typing import Any

from onnx_matrix.generation.builder import Kernel
from onnx_matrix.records.result import Outcome, Result, UnverifiedReason
from onnx_matrix.reduction.symptoms import OUTCOMES_WITH_MESSAGES
from onnx_matrix.reference.registry import VENDOR_SCHEMAS

_OTHER_VERSION_PROBABILITY = 0.15


def find_excluded_operators(vendor_domains: Collection[str]) -> set[str]:
    """Return the operators that can be generated of each vendor that is not in `vendor_domains`."""
    return {op for op in VENDOR_SCHEMAS if op.rpartition(".")[0] not in vendor_domains}


class UnsupportedKernels:
    """A probabilistic set of the kernels and opsets that a backend lacks, learnt from results."""

    def __init__(
        self,
        random: Random,
        allowed_ops: Collection[str] | None,
        vendor_domains: Collection[str] = (),
    ) -> None:
        self._excluded_ops = find_excluded_operators(vendor_domains)
        self._allowed_ops = None if allowed_ops is None else {"opset", *allowed_ops}
        self._random, self._supported = random, set[Kernel]()
        self._rejection_scores: defaultdict[Kernel, float] = defaultdict(float)
        # Pairs of an operator and its input types, which some version supports or none so far.
        self._supported_types, self._rejected_types = set[tuple[str, str]](), set[tuple[str, str]]()

    def __contains__(self, kernel: Any) -> bool:
        """Return whether to avoid `kernel`, with a probability that rises with its rejections."""
        if kernel[0] in self._excluded_ops:
            return True
        if self._allowed_ops is not None and kernel[0] not in self._allowed_ops:
            return True
        # The cause may have been an attribute or another node, so each is occasionally retried.
        if (score := self._rejection_scores.get(kernel, 0)) >= 1:
            return self._random.random() > 0.1 / score**2
        # A type that one version of an operator lacks is usually missing in the others too.
        is_suspect = kernel[::2] in self._rejected_types and kernel not in self._supported
        return is_suspect and self._random.random() > _OTHER_VERSION_PROBABILITY

    def record_result(self, kernels: Sequence[Kernel], result: Result) -> None:
        """Mark the `kernels` of a graph as supported, or divide its rejection among them."""
        if result.outcome in (Outcome.PASS, Outcome.MISMATCH):
            self._supported.update(kernels)
            self._supported_types.update(kernel[::2] for kernel in kernels)
            self._rejected_types -= {kernel[::2] for kernel in kernels}
            for kernel in kernels:
                self._rejection_scores.pop(kernel, None)
        elif (
            result.outcome in OUTCOMES_WITH_MESSAGES
            or result.doubt is UnverifiedReason.UNTRANSFORMED
        ):
            unknown = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._supported]
            words = set(re.findall(r"\w+", result.message))
            candidates = [x for x in unknown if x[0].rpartition(".")[2] in words] or unknown
            weight = 1 if result.outcome is not Outcome.ERROR else 0.3
            for kernel in candidates:
                self._rejection_scores[kernel] += weight / len(candidates)
                if self._rejection_scores[kernel] >= 1 and kernel[::2] not in self._supported_types:
                    self._rejected_types.add(kernel[::2])
