"""Node patterns that optimisers rewrite, with random variations that make a rewrite invalid."""

from onnx_matrix.generation.patterns import decompositions, eliminations, fusions, quantization
from onnx_matrix.generation.quantized import add_qdq_operator

# Each takes a Builder. A repeat weights a pattern; the order determines what a seed generates.
PATTERNS = (
    *[add_qdq_operator] * 7,
    eliminations.add_no_op,
    eliminations.add_arithmetic_chain,
    eliminations.add_clamp_chain,
    quantization.add_requantization,
    eliminations.add_cast_chain,
    *[eliminations.add_transpose_pair] * 2,
    *[fusions.add_matmul_fusion] * 3,
    *[fusions.add_conv_fusion] * 2,
    fusions.add_pad_fusion,
    *[decompositions.add_decomposed_normalization] * 2,
    fusions.add_skip_layer_normalization,
    *[decompositions.add_decomposed_gelu] * 2,
    decompositions.add_gated_activation,
    decompositions.add_softmax_fusion,
    eliminations.add_negated_where,
    eliminations.add_similar_nodes,
    eliminations.add_reshape_chain,
    *[decompositions.add_decomposed_split] * 2,
    decompositions.add_gather_of_range,
    decompositions.add_decomposed_space_to_depth,
    quantization.add_quantized_masking,
    quantization.add_dynamically_quantized_layer,
)
