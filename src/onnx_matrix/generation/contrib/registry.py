"""Registration of the generators for com.microsoft."""

from collections.abc import Callable

from onnx_matrix.generation.registry import OperatorGenerator, register_generator

PREFIX = "com.microsoft."


def register_contrib(op_names: str) -> Callable[[OperatorGenerator], OperatorGenerator]:
    """Return `register_generator` for `op_names`, which lack their domain."""
    return register_generator(" ".join(PREFIX + name for name in op_names.split()))
