"""Converts a call for a copy of a model, whose inputs and outputs may have another order."""

from collections.abc import Sequence

import onnx
from msgspec.structs import replace

from onnx_matrix.cases.decoders.calls import Call, Padding
from onnx_matrix.protocol.call_state import StateLinks
from onnx_matrix.protocol.model_backend import get_required_inputs


def convert_call(call: Call, source: onnx.GraphProto, target: onnx.GraphProto) -> Call:
    """Return `call`, which is for `source`, with the indices that its values have in `target`."""
    inputs = _map_indices(get_required_inputs(source), get_required_inputs(target))
    outputs = _map_indices(source.output, target.output)
    kept = [(x, y) for x, y in call.links.kept_outputs if x in outputs and y in inputs]
    fed = [index for index in call.links.fed_inputs if index in inputs]
    return replace(
        call,
        links=StateLinks(
            tuple(inputs[index] for index in fed), tuple((outputs[x], inputs[y]) for x, y in kept)
        ),
        padding=tuple(
            Padding(
                tuple((outputs[x], y, z) for x, y, z in item.outputs if x in outputs), item.mask
            )
            for item in call.padding
        ),
        logits=None if call.logits is None else outputs.get(call.logits),
    )


def _map_indices(
    sources: Sequence[onnx.ValueInfoProto], targets: Sequence[onnx.ValueInfoProto]
) -> dict[int, int]:
    """Return the index in `targets` of each of `sources` that is there, by its own index."""
    indices = {value.name: index for index, value in enumerate(targets)}
    return {i: indices[value.name] for i, value in enumerate(sources) if value.name in indices}
