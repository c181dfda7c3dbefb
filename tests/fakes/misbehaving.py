"""Small backends that return wrong outputs, crash or hang, as each one's docstring says.

`case` is a pattern for the official cases that show the fault. `outcome` and `stage` are those of
the expected result, and `message` is a part of its message. benchmarks/verdicts.py prints the
docstrings of `SINGLE_CASE_BACKENDS` as table rows, so the two abstract classes have none.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from onnx.backend.base import Backend, BackendRep
from onnx.reference import ReferenceEvaluator


class PreparedModel(BackendRep):
    """A model that onnx's evaluator runs, and whose outputs `backend` then transforms."""

    def __init__(self, backend, model):
        self.backend, self.model = backend, model

    def run(self, inputs, **_):
        names = [value.name for value in self.model.graph.input]
        outputs = ReferenceEvaluator(self.model).run(None, dict(zip(names, inputs)))
        return self.backend.transform_outputs(inputs, outputs)


class Correct(Backend):
    """computes the right answer"""

    case, outcome, stage, message = "test_abs", "pass", "compare", ""

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return PreparedModel(cls, model)

    @classmethod
    def supports_device(cls, device):
        return device == "CPU"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        """Return the outputs to report, given the `inputs` and the correct `outputs`."""
        return outputs


class OtherLayout(Correct):
    """is right, in big-endian Fortran order"""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [np.asfortranarray(outputs[0]).astype(">f4")]


class Refuses(Correct):
    """raises `BackendIsNotSupposedToImplementIt`"""

    outcome, stage, message = "unsupported", "prepare", "not today"

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        from onnx.backend.test.runner import BackendIsNotSupposedToImplementIt

        raise BackendIsNotSupposedToImplementIt("not today")


class Incompatible(Correct):
    """says that it is not compatible, then answers anyway"""

    outcome, stage, message = "unsupported", "prepare", "is_compatible"

    @classmethod
    def is_compatible(cls, model):
        return False


class PrepareReturnsNone(Correct):
    """returns None from `prepare`"""

    outcome, stage, message = "error", "prepare", "returned None"

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return None


class Mismatches(Correct):
    outcome = "mismatch"


class EmptySequence(Mismatches):
    """returns an empty sequence"""

    case, message = (
        "test_sequence_insert_at_back",
        "actual a sequence of 0, expected a sequence of 4",
    )

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [[]]


class ShortSequence(EmptySequence):
    """drops the end of a sequence"""

    message = "actual a sequence of 3, expected a sequence of 4"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0][:-1]]


class OffByOne(Mismatches):
    """is off by one on integers above 1,000"""

    case, message = "test_quantizelinear_uint16", "must be equal"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0] - (outputs[0] > 1000).astype(outputs[0].dtype)]


class Masks(Mismatches):
    """masks every value"""

    message = "a masked array"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [np.ma.masked_all_like(outputs[0])]


class WiderType(Mismatches):
    """answers in float64"""

    message = "actual float64[3,4,5], expected float32[3,4,5]"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0].astype(np.float64)]


class ExtraAxis(Mismatches):
    """adds an axis that would broadcast"""

    message = "actual float32[1,3,4,5], expected float32[3,4,5]"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0][None]]


class MissingOutput(Mismatches):
    """leaves out an output"""

    case, message = "test_top_k", "actual 1 outputs, expected 2"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return outputs[:1]


class OneNan(Mismatches):
    """has one NaN among right values"""

    message = "1 of 60 values differ\nworst at [1,2,3]: actual nan"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        outputs[0][1, 2, 3] = np.nan
        return outputs


class HugeOutput(Mismatches):
    """returns 400 MB where 240 bytes are due"""

    message = "float32[100000000], too large to fetch"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [np.broadcast_to(np.float32(0), 10**8)]


class Uninitialised(Mismatches):
    """returns uninitialised memory where zeros are due"""

    case, message = "test_constantofshape_int_zeros", "60 of 60 values differ"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        data = ctypes.string_at(libc.malloc(1 << 26), outputs[0].nbytes)
        return [np.frombuffer(data, outputs[0].dtype).reshape(outputs[0].shape)]


class ImpossibleDraw(Mismatches):
    """draws 0.5 from a Bernoulli distribution"""

    case, message = "test_bernoulli", "10 of 10 values cannot be drawn"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [np.full_like(outputs[0], 0.5)]


class OtherDraw(Correct):
    """makes another valid random draw"""

    case, outcome, message = "test_bernoulli", "unverified", "random draw"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [1 - outputs[0]]


class StoredDraw(Correct):
    """happens to return the stored random draw"""

    case, outcome, message = "test_training_dropout_mask", "unverified", "random draw"


class WritesInputs(Correct):
    """is right, then zeroes its inputs"""

    case = "test_softsign(_expanded_ver18)?"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        inputs[0][...] = 0
        return outputs


class PrintsLargeOutput(Correct):
    """prints 200 MB, and is right"""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        for _ in range(200):
            os.write(1, b"\x1b[2J\0<&>" * (1 << 17))
        return outputs


class Raises(Correct):
    """raises an error full of markup and control characters"""

    outcome, stage, message = "error", "run", "ValueError: <b>]]>"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        raise ValueError("<b>]]> \x00\x1b[2J \udc80 &amp;")


class RaisesSystemExit(Correct):
    """calls `sys.exit(0)`"""

    outcome, stage, message = "error", "run", "SystemExit"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        sys.exit(0)


class Crashes(Correct):
    outcome, stage = "crash", "run"


class Exits(Crashes):
    """calls `os._exit(0)`"""

    message = "exited with status 0"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        os._exit(0)


class Segfaults(Crashes):
    """segfaults"""

    message = "SIGSEGV"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        print("final output")
        ctypes.string_at(0)


class Aborts(Crashes):
    """aborts while preparing"""

    stage, message = "prepare", "SIGABRT"

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        os.abort()


class CrashesOnRelease(Crashes):
    """is right, then crashes as its model is freed"""

    message = "SIGABRT"

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return type("AbortsWhenFreed", (PreparedModel,), {"__del__": lambda _: os.abort()})(
            cls, model
        )


class CorruptsChannel(Crashes):
    """writes invalid bytes to every open descriptor"""

    message = "wrote over its channel"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        for descriptor in range(3, 64):
            with contextlib.suppress(OSError):
                os.write(descriptor, b"XXXX" * 16)
        return outputs


class ExhaustsMemory(Crashes):
    """allocates without end"""

    message = "of memory"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        allocations = []
        while len(allocations) < 256:  # 4 GB, in case nothing stops it.
            allocations.append(np.ones(1 << 24, np.uint8))
        time.sleep(3600)


class Hangs(Correct):
    """hangs"""

    outcome, stage, message = "timeout", "run", "no answer within"

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        time.sleep(3600)


class HangsIgnoringSigterm(Hangs):
    """ignores SIGTERM, starts a daemon, and hangs in native code"""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        daemon = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        Path(f"daemon-{daemon.pid}").touch()
        ctypes.PyDLL(None).sleep(3600)


class PrintsForever(Hangs):
    """prints without end"""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        while True:
            os.write(2, b"repeated output\n" * 4096)


SINGLE_CASE_BACKENDS = [item for item in list(globals().values()) if isinstance(item, type)]
SINGLE_CASE_BACKENDS = [
    item for item in SINGLE_CASE_BACKENDS if issubclass(item, Correct) and item.__doc__
]


# The faults below involve start-up or several cases, and have their own tests.


class CorruptsState(Correct):
    """Returns wrong outputs for every case after test_abs in the same process."""

    is_corrupted = False

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        cls.is_wrong = cls.is_corrupted
        cls.is_corrupted |= model.graph.name == "test_abs"
        return PreparedModel(cls, model)

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0] + 1] if cls.is_wrong else outputs


class SlowToStart(Correct):
    """Takes 2 seconds to start."""

    @classmethod
    def describe(cls, device, **options):
        time.sleep(2)
        return {}


class CrashesAtStartup(Correct):
    """Aborts before the first case."""

    @classmethod
    def supports_device(cls, device):
        print("libmagic.so is missing")
        os.abort()


class HangsOnAdd(Correct):
    """Hangs on test_add, as `HangsIgnoringSigterm` does."""

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        return PreparedModel(HangsIgnoringSigterm if model.graph.name == "test_add" else cls, model)


class BlocksOnAdd(Correct):
    """Blocks on test_add until the file `resume` exists."""

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        if model.graph.name == "test_add":
            Path(f"waiting-{os.getpid()}").touch()
            while not Path("resume").exists():
                time.sleep(0.02)
        return PreparedModel(cls, model)


class EchoesOptions(Correct):
    """Refuses each model, with its options and the variable FLAVOUR as the message."""

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        raise NotImplementedError(f"{sorted(options.items())} {os.environ.get('FLAVOUR')}")


class CrashesOnTenPercent(Correct):
    """Segfaults on one case in ten."""

    @classmethod
    def is_crashing_case(cls, name):
        """Return whether the case `name` crashes."""
        return zlib.crc32(name.encode()) % 10 == 0

    @classmethod
    def prepare(cls, model, device="CPU", **options):
        if cls.is_crashing_case(model.graph.name):
            ctypes.string_at(0)
        return PreparedModel(cls, model)


class AddsRandomNoise(Correct):
    """Adds different random noise to the first output on each call."""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0] + np.random.default_rng().random(outputs[0].shape, np.float32)]


class AddsRoundingError(Correct):
    """Scales the first output by 1.000001 if it has rank 2."""

    @classmethod
    def transform_outputs(cls, inputs, outputs):
        return [outputs[0] * np.float32(1.000001) if outputs[0].ndim == 2 else outputs[0]]
