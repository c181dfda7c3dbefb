"""The operators of the domain ai.onnx.ml. They work only in a simulation."""

from . import encoders, linear, maps, preprocessing, svm, trees  # noqa: F401 (they fill OPERATORS)
