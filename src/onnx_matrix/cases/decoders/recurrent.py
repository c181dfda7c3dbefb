"""Extends the generated inputs of a model with a recurrent state into a sequence of calls."""

import numpy as np
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.content import Array, DescribedInputs
from onnx_matrix.cases.decoders.calls import Call
from onnx_matrix.cases.decoders.state_pairs import find_state_pairs
from onnx_matrix.protocol.call_state import StateLinks
from onnx_matrix.protocol.model_backend import get_required_inputs

_MODE, _STEP_COUNT = "its own state", 8


def find_recurrent_states(graph: onnx.GraphProto) -> dict[int, int]:
    """Return those of `find_state_pairs` whose output is declared like its input.

    A model with no other input or no other output only transforms a tensor that is named so.
    """
    inputs, pairs = get_required_inputs(graph), find_state_pairs(graph, {})
    if len(pairs) in (len(inputs), len(graph.output)):
        return {}
    return {
        index: output_index
        for index, output_index in pairs.items()
        if all(
            not (dim.dim_param and other.dim_param) or dim.dim_param == other.dim_param
            for dim, other in zip(
                inputs[index].type.tensor_type.shape.dim,
                graph.output[output_index].type.tensor_type.shape.dim,
                strict=False,
            )
        )
    }


def add_recurrent_calls(generated: DescribedInputs, states: dict[int, int]) -> DescribedInputs:
    """Return the `generated` data sets, followed by a sequence that starts from zero `states`.

    The sequence has the shapes of the first data set, and its floats in another order in each step.
    """
    if not states or generated.data_sets[0].allowed:  # Allowed values depend on the inputs.
        return generated
    data_sets, description, coverage = generated
    first, steps = data_sets[0], []
    kept = tuple((output_index, index) for index, output_index in states.items())
    for step in range(_STEP_COUNT):
        inputs = [
            np.zeros_like(value) if index in states else _rotate_floats(value, step)
            for index, value in enumerate(first.inputs)
        ]
        links = StateLinks(tuple(states) if step else (), kept)
        steps.append(
            first._replace(inputs=inputs, call=Call(mode=_MODE, links=links, step=step + 1))
        )
    coverage = replace(
        coverage,
        sizes=coverage.sizes + coverage.sizes[:1] * _STEP_COUNT,
        modes=("",) * len(data_sets) + (_MODE,) * _STEP_COUNT,
    )
    description += f"; and {_STEP_COUNT} steps on {_MODE}"
    return DescribedInputs([*data_sets, *steps], description, coverage)


def _rotate_floats(value: Array, step: int) -> Array:
    """Return `value` with its elements moved by an offset for `step`, if it is a float tensor."""
    if not isinstance(value, np.ndarray) or "float" not in value.dtype.name:
        return value
    return np.roll(value, step * max(1, value.size // (_STEP_COUNT + 1)))
