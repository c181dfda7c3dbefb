"""A backend with a seeded behaviour for each case, which prints the case's name at each stage."""

import os
import time
import zlib

from onnx.reference import ReferenceEvaluator

OUTCOME_BY_BEHAVIOUR = {
    **dict.fromkeys(["correct", "correct 2", "correct 3"], "pass"),
    **dict.fromkeys(["refuses", "falls back", "falls back, then crashes"], "unsupported"),
    **dict.fromkeys(["raises in prepare", "raises"], "error"),
    "omits outputs": "mismatch",
    "crashes": "crash",
    "hangs": "timeout",
}


def choose_behaviour(name):
    """Return the behaviour for the case `name`, from the variable SEED. Slow ones are rarer."""
    checksum = zlib.crc32(f"{os.environ['SEED']} {name}".encode())
    behaviour = list(OUTCOME_BY_BEHAVIOUR)[checksum % len(OUTCOME_BY_BEHAVIOUR)]
    is_slow = "crashes" in behaviour or behaviour == "hangs"
    return "correct" if is_slow and checksum % 3 else behaviour


class PreparedModel:
    """A model that runs with the behaviour that is chosen for its graph's name."""

    def __init__(self, model):
        self.model, self.behaviour = model, choose_behaviour(model.graph.name)
        print("preparing", model.graph.name)
        if self.behaviour == "refuses":
            raise NotImplementedError
        if self.behaviour == "raises in prepare":
            raise ValueError

    def placement(self):
        return [("", "Op", False)] if "falls back" in self.behaviour else None

    def run(self, inputs):
        print("running", self.model.graph.name)
        if "crashes" in self.behaviour:
            os.abort()
        if self.behaviour == "raises":
            raise ValueError
        time.sleep(60 * (self.behaviour == "hangs"))
        names = [value.name for value in self.model.graph.input]
        outputs = ReferenceEvaluator(self.model).run(None, dict(zip(names, inputs)))
        return [] if self.behaviour == "omits outputs" else outputs


def prepare(model, device):
    return PreparedModel(model)
