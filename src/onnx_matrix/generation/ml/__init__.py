"""Operator generators for the domain ai.onnx.ml, in the forms that converters write."""

from onnx_matrix.generation.ml import features, linear, trees

# Importing these modules registers their operator generators.
GENERATOR_MODULES = (features, linear, trees)
PIPELINES = (features.add_encoder_chain,)
