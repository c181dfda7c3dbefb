"""Generators of the layers of neural networks. Importing this package registers them."""

from onnx_matrix.generation.layers import (
    attention,
    losses,
    normalization,
    recurrent,
    sampling,
    signals,
    windows,
)

GENERATOR_MODULES = (attention, losses, normalization, recurrent, sampling, signals, windows)
