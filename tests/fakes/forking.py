"""A fork-safe adapter that logs its imports, and misbehaves on some cases."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from onnx.reference import ReferenceEvaluator

with open("imports.log", "a") as log:  # noqa: PTH123
    log.write(f"{os.getpid()}\n")
if os.environ.get("START_THREAD"):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
corrupted = []
directory = tempfile.TemporaryDirectory(dir=".")
random.seed(0)


def is_fork_safe(device, **options):
    return True


def describe(device, **options):
    os.listdir(directory.name)  # noqa: PTH208 (No earlier worker has removed it.)
    return {"first_draw": random.random()}


class PreparedModel:
    def __init__(self, model):
        self.name, self.evaluator = model.graph.name, ReferenceEvaluator(model)

    def run(self, inputs):
        if self.name == "test_cos":
            subprocess.Popen(
                [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
            )
            print("last words of test_cos")
            os.abort()
        if self.name == "test_cosh":
            time.sleep(600)
        if self.name == "test_erf":
            os._exit(7)
        if self.name == "test_exp":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        if self.name == "test_log" and not Path("killed").exists():
            Path("killed").touch()  # The signal stands for one from another process, sent once.
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        if self.name == "test_ceil":
            sys.exit(1)
        if self.name == "test_floor":
            raise NotImplementedError("no Floor")
        if self.name == "test_neg":
            corrupted.append(True)
        outputs = self.evaluator.run(None, dict(zip(self.evaluator.input_names, inputs)))
        return [outputs[0] + 1] if corrupted and self.name != "test_neg" else outputs


def prepare(model, device="CPU", **options):
    return PreparedModel(model)
