"""Operator generators for ONNX Runtime's domain com.microsoft, with constants as weights."""

from onnx_matrix.generation.contrib import attention, layers, quantized, tensors

# Importing these modules registers their operator generators.
GENERATOR_MODULES = (attention, layers, quantized, tensors)
PATTERNS = (layers.add_biased_skip_normalization, quantized.add_biased_block_product)
