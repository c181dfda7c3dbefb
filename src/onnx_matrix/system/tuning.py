"""Performance settings for a process that only runs onnx-matrix, or `pytest suites`."""

import atexit
import gc
import os
import signal


def configure_process() -> None:
    """Reduce garbage collection, and limit numpy's BLAS to one thread, in this process."""
    # If a parent has left it ignored, the exit status of a crashed worker would be lost.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # At the default threshold, garbage collection slows down the imports and the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # The threads of numpy's BLAS would spin on the cores that the workers need in order to start.
    # putenv does not change os.environ, so no backend inherits this.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
