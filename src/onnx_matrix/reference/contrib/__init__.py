"""The operators of the domain com.microsoft that published models use.

They have no ONNX schema. In a simulation, each function's signature is the only check of a node's
attributes, and a generated graph must also match `signatures`. The specification is onnxruntime's
docs/ContribOperators.md.
"""

from . import (  # noqa: F401 (importing them fills OPERATORS)
    attention,
    block_quantized,
    fused,
    gated,
    integer_products,
    normalization,
    qlinear,
    signatures,
    tensors,
)
