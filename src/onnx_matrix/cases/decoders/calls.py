"""Defines `Call`, which makes a data set part of a sequence of calls.

A sequence is a run of consecutive data sets. Each after the first has *fed* inputs, which come from
the same implementation's earlier outputs. In the data set, they are zeros of the right shape.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from onnx_matrix.cases.content import Array, DataSet, Outputs
from onnx_matrix.protocol.call_state import StateLinks
from onnx_matrix.system.text import format_count


class Padding(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The positions of some outputs that are padding, and so may hold anything."""

    outputs: tuple[tuple[int, int, int], ...]  # Each one's index, batch axis and length axis.
    mask: tuple[tuple[bool, ...], ...]  # For each row and position. False is padding.


class Call(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The role of one data set in its sequence."""

    mode: str  # The name of the sequence.
    links: StateLinks = StateLinks()
    step: int = 0  # Counted from 1 among the sequence's steps. It is 0 for a prompt.
    padding: tuple[Padding, ...] = ()

    # The rest describe a decoder's call. Without tokens, `length` is 0.
    batch_size: int = 1
    start: int = 0  # The length of the cache before the call.
    length: int = 0
    logits: int | None = None  # The index of that output.
    is_greedy: bool = False  # Whether each step of the sequence has the exact answer's top token.
    first_token: int | None = None
    has_shared_text: bool = False  # All such calls have the same token at each position.

    @property
    def label(self) -> str:
        """The call's description in a message."""
        if self.step:
            return f"{self.mode}, step {self.step}" + f" at position {self.start}" * self.length
        cache = f"a cache of {self.start}" if self.start else "an empty cache"
        return f"{self.mode}, {format_count(self.length, 'token')} on {cache}"

    def get_mask(self, output_index: int) -> Array | None:
        """Return the mask of the output `output_index`, by row and position, if it has padding."""
        masks = (x.mask for x in self.padding if any(y[0] == output_index for y in x.outputs))
        return next(map(np.array, masks), None)


def get_links(data: DataSet) -> StateLinks:
    return data.call.links if data.call else StateLinks()


def split_sequences(data_sets: Sequence[DataSet]) -> list[range]:
    """Return the indices of each sequence. A data set that stands alone is a sequence of one."""
    starts = [i for i, data in enumerate(data_sets) if not (i and get_links(data).fed_inputs)]
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(data_sets)])))


def get_first_sequence(data_sets: list[DataSet]) -> list[DataSet]:
    return data_sets[: split_sequences(data_sets)[0].stop]


def group_by_depth(data_sets: Sequence[DataSet], indices: Iterable[int]) -> list[list[int]]:
    """Return `indices` and the calls that precede them: each first call, each second, and so on."""
    requested, groups = set(indices), list[list[int]]()
    for sequence in split_sequences(data_sets):
        last = max(requested.intersection(sequence), default=-1)
        for depth, index in enumerate(range(sequence.start, last + 1)):
            groups += [[]] * (depth == len(groups))
            groups[depth].append(index)
    return groups


def isolate_calls(data_sets: Sequence[DataSet], outputs: Outputs) -> list[DataSet]:
    """Return `data_sets` so that each can run alone, with fed inputs taken from `outputs`."""
    isolated, state = [], dict[int, Any]()
    for data, values in zip(data_sets, outputs, strict=True):
        if call := data.call:
            inputs = call.links.fill_inputs(data.inputs, state)
            state = call.links.advance_state(values, state)
            data = data._replace(inputs=inputs, call=replace(call, links=StateLinks()))
        isolated.append(data)
    return isolated


def clear_padding(outputs: list[Any], call: Call | None) -> list[Any]:
    """Return the `outputs` of `call` with zeros in their padding. One of another shape is kept."""
    if not call or not call.padding:
        return outputs
    outputs = list(outputs)
    for padding in call.padding:
        is_padding = ~np.array(padding.mask, bool)
        for index, *axes in padding.outputs:
            value = outputs[index] if index < len(outputs) else None
            if isinstance(value, np.ndarray) and value.ndim > max(axes):
                view = np.moveaxis(cleared := value.copy(), axes, (0, 1))
                if view.shape[:2] == is_padding.shape:
                    view[is_padding], outputs[index] = 0, cleared
    return outputs
