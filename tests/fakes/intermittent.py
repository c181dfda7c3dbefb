"""Backends with a fault on one case in six that is easy to miss or to attribute to another case."""

import os
import zlib
from pathlib import Path

from onnx.reference import ReferenceEvaluator


def is_faulty_case(name):
    """Return whether the case `name` triggers the fault."""
    return zlib.crc32(name.encode()) % 6 == 0


class Correct:
    """Computes correct outputs with onnx's reference evaluator."""

    def __init__(self, model):
        self.model, self.is_faulty = model, is_faulty_case(model.graph.name)

    @classmethod
    def prepare(cls, model, device):
        return cls(model)

    def run(self, inputs):
        names = [value.name for value in self.model.graph.input]
        return ReferenceEvaluator(self.model).run(None, dict(zip(names, inputs)))


class WrongOnce(Correct):
    """Returns no outputs on the first attempt at a faulty case, in any process."""

    def run(self, inputs):
        marker = Path(os.environ["TEST_PROJECT_DIRECTORY"], f"{self.model.graph.name}.marker")
        is_wrong = self.is_faulty and not marker.exists()
        marker.touch()
        return [] if is_wrong else super().run(inputs)


class CrashesInGarbageCollection(Correct):
    """Aborts when a faulty case's model, which is in a reference cycle, is collected."""

    def run(self, inputs):
        self.reference_cycle = self
        # Enough objects to trigger Python's garbage collector during some cases.
        self.allocations = [[] for _ in range(150_000 * (len(self.model.graph.name) % 4 == 0))]
        return super().run(inputs)

    def __del__(self):
        if self.is_faulty:
            os.abort()


class CorruptsNextCase(Correct):
    """Aborts on the case that follows a faulty case in the same process."""

    is_corrupted = False

    def run(self, inputs):
        if CorruptsNextCase.is_corrupted:
            os.abort()
        CorruptsNextCase.is_corrupted = self.is_faulty
        return super().run(inputs)
